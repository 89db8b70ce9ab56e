package gateway

import (
	"container/list"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/egress"
)

const (
	// maxNames bounds one sandbox's table, at about 2 MiB for the longest names.
	maxNames = 4096
	// maxNameFile is well above the largest file that a table writes.
	maxNameFile = 8 << 20
	// repairDelay spaces the attempts to rewrite a file on a disk that fails.
	repairDelay = time.Second
)

var syntheticRange = netip.MustParsePrefix("198.18.0.0/15")

// nameTable gives each name a synthetic address. When it is full it forgets the
// name unused for longest. Addresses are handed out in a cycle far longer than
// the table, so a forgotten one is refused and does not lead to another host.
//
// Its file is a log of lines:
//
//	add ADDR NAME
//	drop ADDR
//	last ADDR      (where the cycle stands; an add says so too)
//
// The log is replaced by a short one when it has grown long or is damaged.
type nameTable struct {
	limit  int
	onFail func(error) // told of failed writes

	mu       sync.Mutex
	recent   list.List // of binding, the least recently used first
	byName   map[string]*list.Element
	byAddr   map[netip.Addr]*list.Element
	last     netip.Addr
	file     string // empty until use
	lines    int    // in the file
	stale    bool   // the file is damaged or lacks something
	failedAt time.Time
}

type binding struct {
	addr netip.Addr
	name string
}

func newNameTable(limit int, onFail func(error)) *nameTable {
	return &nameTable{
		limit:  limit,
		onFail: onFail,
		byName: map[string]*list.Element{},
		byAddr: map[netip.Addr]*list.Element{},
		// A random start makes a clash unlikely between the addresses that a
		// restored guest holds and those given out before its file is loaded.
		last: netip.AddrFrom4([4]byte{198, 18 + rand.N[byte](2), byte(rand.N(256)), 0}),
	}
}

// name returns the name that addr stands for.
func (t *nameTable) name(addr netip.Addr) (string, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, ok := t.byAddr[addr]
	if !ok {
		return "", false
	}
	t.recent.MoveToBack(e)
	return e.Value.(binding).name, true
}

// addr returns the address of a valid name, giving it one if need be.
func (t *nameTable) addr(name string) netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e, ok := t.byName[name]; ok {
		t.recent.MoveToBack(e)
		return e.Value.(binding).addr
	}
	addr := nextSynthetic(t.last)
	for t.byAddr[addr] != nil {
		addr = nextSynthetic(addr)
	}
	var record string
	if dropped := t.addLocked(binding{addr, name}); dropped.IsValid() {
		record = fmt.Sprintf("drop %s\n", dropped)
	}
	t.last = addr
	t.appendLocked(record + fmt.Sprintf("add %s %s\n", addr, name))
	return addr
}

// nextSynthetic skips .0 and .255, which some programs take for no host.
func nextSynthetic(addr netip.Addr) netip.Addr {
	for {
		if addr = addr.Next(); !syntheticRange.Contains(addr) {
			addr = syntheticRange.Addr()
		}
		if end := addr.As4()[3]; end != 0 && end != 255 {
			return addr
		}
	}
}

// addLocked returns the address that it dropped to make room, if any.
func (t *nameTable) addLocked(b binding) (dropped netip.Addr) {
	t.dropLocked(b.addr)
	if t.recent.Len() >= t.limit {
		dropped = t.recent.Front().Value.(binding).addr
		t.dropLocked(dropped)
	}
	e := t.recent.PushBack(b)
	t.byAddr[b.addr], t.byName[b.name] = e, e
	return dropped
}

func (t *nameTable) dropLocked(addr netip.Addr) {
	e, ok := t.byAddr[addr]
	if !ok {
		return
	}
	delete(t.byAddr, addr)
	// After a merge, a name can have two addresses.
	if name := t.recent.Remove(e).(binding).name; t.byName[name] == e {
		delete(t.byName, name)
	}
}

// use merges file into the table and logs to it from now on. Where both have an
// address, the file wins.
func (t *nameTable) use(file string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	text, err := readNameFile(file)
	if err != nil {
		return fmt.Errorf("load DNS names: %w", err)
	}
	t.file, t.lines, t.stale = file, 0, false
	if t.recent.Len() > 0 {
		if text == "" { // as when a pooled sandbox is claimed, which must not wait for a sync
			t.appendLocked(t.dumpLocked())
			return nil
		}
		t.stale = true
	}
	for line := range strings.Lines(text) {
		t.lines++
		if !t.replayLocked(line) {
			t.stale = true
		}
	}
	t.flushLocked()
	return nil
}

func readNameFile(file string) (string, error) {
	f, err := os.Open(file)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxNameFile))
	return string(text), err
}

// replayLocked applies a line of the file, unless it is torn or damaged.
func (t *nameTable) replayLocked(line string) bool {
	fields := strings.Fields(line)
	if len(fields) < 2 || !strings.HasSuffix(line, "\n") {
		return false
	}
	addr, err := netip.ParseAddr(fields[1])
	switch {
	case err != nil || !syntheticRange.Contains(addr):
		return false
	case fields[0] == "add" && len(fields) == 3 && egress.ValidName(fields[2]):
		t.addLocked(binding{addr, strings.Clone(fields[2])}) // not to pin the whole file in memory
		t.last = addr
	case fields[0] == "drop" && len(fields) == 2:
		t.dropLocked(addr)
	case fields[0] == "last" && len(fields) == 2:
		t.last = addr
	default:
		return false
	}
	return true
}

func (t *nameTable) appendLocked(record string) {
	if t.file == "" {
		return
	}
	if t.lines += strings.Count(record, "\n"); t.stale || t.lines > 4*t.limit {
		t.stale = true
		if time.Since(t.failedAt) >= repairDelay {
			t.flushLocked()
		}
		return
	}
	f, err := os.OpenFile(t.file, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err == nil {
		_, err = f.WriteString(record)
		err = errors.Join(err, f.Close())
	}
	t.noteLocked(err)
}

// flush makes up for failed writes, if the disk now allows.
func (t *nameTable) flush() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.flushLocked()
}

func (t *nameTable) flushLocked() {
	if !t.stale {
		return
	}
	t.lines = t.recent.Len() + 1
	t.noteLocked(durable.WriteFile(t.file, []byte(t.dumpLocked()), 0o600))
}

// dumpLocked returns the shortest log that rebuilds the table.
func (t *nameTable) dumpLocked() string {
	var text strings.Builder
	for e := t.recent.Front(); e != nil; e = e.Next() {
		b := e.Value.(binding)
		fmt.Fprintf(&text, "add %s %s\n", b.addr, b.name)
	}
	fmt.Fprintf(&text, "last %s\n", t.last)
	return text.String()
}

func (t *nameTable) noteLocked(err error) {
	if t.stale = err != nil; t.stale {
		t.failedAt = time.Now()
		t.onFail(err)
	}
}
