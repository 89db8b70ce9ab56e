package crash

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/disk"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

// A kind of fault either kills something at any step, or fails the steps that it names.
type kind struct {
	name                  string
	server, engine, power bool
	fails                 []string
	errno                 syscall.Errno
	// lasts keeps it failing until the operation has ended.
	lasts bool
}

var kinds = []kind{
	{name: "server killed", server: true},
	{name: "server killed", server: true},
	{name: "engine killed", engine: true},
	{name: "both killed", server: true, engine: true},
	{name: "power lost", server: true, engine: true, power: true},
	{name: "disk full", fails: []string{"write", "sync", "db"}, errno: syscall.ENOSPC, lasts: true},
	{name: "sync failed", fails: []string{"sync", "db"}, errno: syscall.EIO},
	{name: "store out", fails: []string{"store"}, errno: syscall.ECONNREFUSED, lasts: true},
}

func (k kind) appliesTo(label string) bool { return k.fails == nil || slices.Contains(k.fails, label) }

// An injector is asked by the server at each labelled step.
type injector struct {
	socket string

	mu sync.Mutex
	// seen is the steps since arm. The fault strikes at the one that takes
	// countdown below zero, or if delay is set, that long after it.
	seen      []string
	kind      kind
	countdown int
	delay     time.Duration
	strike    func()
	struck    string
	pending   sync.WaitGroup
}

func newInjector(t *testing.T) *injector {
	in := &injector{socket: filepath.Join(t.TempDir(), "s")}
	listener, err := net.Listen("unix", in.socket)
	ts.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				var label string
				_, _ = fmt.Fscanln(conn, &label)
				fmt.Fprintln(conn, int(in.verdict(label)))
			}()
		}
	}()
	return in
}

func (in *injector) verdict(label string) syscall.Errno {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.seen = append(in.seen, label)
	if in.strike == nil || !in.kind.appliesTo(label) {
		return 0
	}
	if in.struck != "" && !in.kind.lasts {
		return 0
	}
	if in.countdown--; in.countdown >= 0 {
		return 0
	}
	if in.struck == "" {
		in.struck = fmt.Sprintf("%s (step %d)", label, len(in.seen))
		if strike, delay := in.strike, in.delay; delay == 0 {
			strike()
		} else {
			in.pending.Go(func() { time.Sleep(delay); strike() })
		}
	}
	return in.kind.errno
}

func (in *injector) arm(k kind, countdown int, delay time.Duration, strike func()) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.seen, in.struck = nil, ""
	in.kind, in.countdown, in.delay, in.strike = k, countdown, delay, strike
}

// disarm returns the steps seen, and the one at which the fault struck, if it did.
func (in *injector) disarm() (seen []string, struck string) {
	in.mu.Lock()
	seen, struck, in.strike = in.seen, in.struck, nil
	in.mu.Unlock()
	in.pending.Wait()
	return seen, struck
}

// cutPower makes a file system drop all that it has not synced, and fail from then on.
func cutPower(dir string) error {
	const shutdown, withoutFlush = 0x8004587d, 2 // The same for ext4 and XFS.
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	return unix.IoctlSetPointerInt(int(f.Fd()), shutdown, withoutFlush)
}

// thawDisks frees the disks whose writes a dead server held, as a reboot would. They
// are known by their file system's device, since a dead guest's have lost their paths.
func thawDisks(t *testing.T, fileSystem uint64) {
	for device, file := range ts.LoopDevices("") {
		if !strings.Contains(file, "disk.img") || backingDevice(device) != fileSystem {
			continue
		}
		dir := t.TempDir()
		_ = disk.Isolated(func() error {
			if err := unix.Mount(device, dir, "ext4", 0, ""); err != nil {
				return err
			}
			f, err := os.Open(dir)
			if err != nil {
				return err
			}
			defer f.Close()
			return unix.IoctlSetInt(int(f.Fd()), 0xc0045878, 0)
		})
	}
}

func backingDevice(loop string) uint64 {
	f, err := os.Open(loop)
	if err != nil {
		return 0
	}
	defer f.Close()
	info, err := unix.IoctlLoopGetStatus64(int(f.Fd()))
	if err != nil {
		return 0
	}
	return info.Device
}
