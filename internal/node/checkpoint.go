package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/engine"
	"github.com/torpor-sandbox/torpor/internal/failpoint"
	"github.com/torpor-sandbox/torpor/internal/hostinfo"
)

// memory is the content of memoryFile.
type memory struct {
	Format int    `json:"format"`
	Engine string `json:"engine"`
	// Build is the hash of the only build that can restore it.
	Build       string          `json:"build"`
	CPUFeatures string          `json:"cpu_features"`
	Image       string          `json:"image"`
	Config      json.RawMessage `json:"config"`
	Files       []memoryPart    `json:"files"`
	// Roots is as in instanceRecord.
	Roots string `json:"roots,omitempty"`
}

type memoryPart struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
	// CRC is the file's CRC-32C, which keeps up with the page cache.
	CRC uint32 `json:"crc32c"`
	// Sum, a diskSum, takes the place of CRC for a file that a restore maps.
	// Modified is that file's time, in nanoseconds.
	Sum      string `json:"sum,omitempty"`
	Modified int64  `json:"modified,omitempty"`
}

// size is the bytes that a restore reads into memory.
func (m memory) size() (total int64) {
	for _, part := range m.Files {
		if part.Sum == "" {
			total += part.Size
		}
	}
	return total
}

var (
	castagnoli     = crc32.MakeTable(crc32.Castagnoli)
	cpuFeatures    = sync.OnceValue(func() string { _, features := hostinfo.CPU(); return features })
	checksumBuffer = sync.Pool{New: func() any { return new([256 << 10]byte) }}
)

func checksum(path string) (memoryPart, error) {
	f, err := os.Open(path)
	if err != nil {
		return memoryPart{}, err
	}
	defer f.Close()
	buffer := checksumBuffer.Get().(*[256 << 10]byte)
	defer checksumBuffer.Put(buffer)
	sum := crc32.New(castagnoli)
	size, err := io.CopyBuffer(sum, struct{ io.Reader }{f}, buffer[:])
	return memoryPart{Name: filepath.Base(path), Size: size, CRC: sum.Sum32()}, err
}

func (f files) memory() (memory, error) {
	var m memory
	return m, durable.ReadJSON(f.path(memoryFile), &m)
}

// errNoMemory wraps the reasons for which a checkpoint will never load.
type errNoMemory struct{ reason string }

func (e errNoMemory) Error() string { return e.reason }

func noMemory(format string, args ...any) error { return errNoMemory{fmt.Sprintf(format, args...)} }

// soundMemory checks the checkpoint in dir, short of reading a mapped file that
// nothing has touched. The error is an errNoMemory unless the failure may pass.
func (n *Node) soundMemory(dir files) (memory, error) {
	return n.checkMemory(dir, false, n.usableBuild)
}

// checkMemory is soundMemory, and with everyByte reads the mapped files too.
func (n *Node) checkMemory(dir files, everyByte bool, usableBuild func(string) bool) (memory, error) {
	m, err := dir.memory()
	_, unreadable := errors.AsType[*fs.PathError](err)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return m, noMemory("the sandbox stopped without a checkpoint")
	case unreadable && !errors.Is(err, unix.EIO):
		return m, err
	case err != nil || len(m.Files) == 0:
		return m, noMemory("the checkpoint's %s is damaged", memoryFile)
	case m.Format > format:
		return m, noMemory("the checkpoint was made by a newer Torpor")
	case !usableBuild(m.Build):
		return m, noMemory("the checkpoint needs engine build %s, which is missing or damaged", m.Build)
	}
	for _, want := range m.Files {
		got, err := n.sums.check(dir.path(want.Name), want, everyByte)
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.EIO) {
			return m, err
		}
		if err != nil || got != want {
			return m, noMemory("the checkpoint's %s is damaged", want.Name)
		}
	}
	return m, nil
}

// save writes the memory of a frozen guest into dir. It is no checkpoint until sealed.
func (n *Node) save(ctx context.Context, inst *instance, dir files) (engine.Checkpoint, error) {
	// The file's pages are charged to the guest until they reach the disk.
	defer inst.boost(true)()
	if err := failpoint.Hit("write"); err != nil {
		return engine.Checkpoint{}, err
	}
	saved, err := inst.guest.Checkpoint(ctx, string(dir))
	failpoint.Step("saved")
	return saved, err
}

// prepare does, before a guest is frozen, what would lengthen the freeze.
func (n *Node) prepare(ctx context.Context, inst *instance) {
	if guest, ok := inst.incremental(); ok {
		if err := guest.Prepare(ctx); err != nil {
			n.log.Warn("merging a guest's earlier checkpoints; its next one is whole", "sandbox", inst.Sandbox, "error", err)
			guest.Distrust()
		}
	}
}

// seal makes saved memory a checkpoint. With flush set it is also made durable,
// and only after flush has done the same for the disk of that instant.
func (n *Node) seal(dir files, inst *instance, saved engine.Checkpoint, flush func() error) error {
	m := memory{
		Format: format, Engine: inst.Shape.Engine, Build: inst.Build, CPUFeatures: cpuFeatures(), Image: inst.Shape.Image, Roots: inst.Roots,
	}
	_, err := n.record(dir, m, saved, flush)
	if guest, ok := inst.incremental(); ok && err != nil {
		guest.Distrust()
	}
	return err
}

// record is seal for m's checkpoint with the files of saved.
func (n *Node) record(dir files, m memory, saved engine.Checkpoint, flush func() error) (memory, error) {
	names := slices.Concat(saved.Files, saved.Mapped)
	m.Config, m.Files = saved.Config, make([]memoryPart, len(names))
	var group errgroup.Group
	for i, name := range names {
		sum := checksum
		if i >= len(saved.Files) {
			sum = n.sums.of
		}
		group.Go(func() (err error) {
			m.Files[i], err = sum(dir.path(name))
			return err
		})
		if flush != nil {
			group.Go(func() error { return durable.Sync(dir.path(name)) })
		}
	}
	if flush != nil {
		group.Go(flush)
	}
	if err := group.Wait(); err != nil {
		return m, err
	}
	failpoint.Step("seal")
	if flush != nil {
		return m, durable.WriteJSON(dir.path(memoryFile), m)
	}
	data, err := json.Marshal(m)
	if err != nil {
		return m, err
	}
	// One that is there may be linked to another directory's.
	_ = os.Remove(dir.path(memoryFile))
	return m, os.WriteFile(dir.path(memoryFile), data, 0o600)
}

// spend durably retires the checkpoint. It comes before any change to the disk,
// so that old memory never meets a newer disk. If it fails, nothing has changed.
func (f files) spend() error {
	failpoint.Step("spend")
	if err := os.Rename(f.path(memoryFile), f.path(spentFile)); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if err := durable.Sync(string(f)); err != nil {
		return errors.Join(err, f.unspend())
	}
	failpoint.Step("spent")
	return nil
}

// unspend takes back a spend after which the guest provably never ran. It need
// not be durable: losing it costs the memory and nothing else.
func (f files) unspend() error {
	return os.Rename(f.path(spentFile), f.path(memoryFile))
}

// dropMemory removes a spent or unsealed checkpoint. An engine that is still
// reading it has it open.
func (f files) dropMemory() error {
	return removeAllBut(string(f), recordFile, diskFile, namesFile)
}

// linkMemory gives another directory this one's checkpoint, if it has one. The
// files are shared, since none is ever written again. Whoever restores it finds
// any damage.
func (f files) linkMemory(to files) error {
	if !f.has(memoryFile) {
		return nil
	}
	entries, err := os.ReadDir(string(f))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); name != recordFile && name != diskFile && name != namesFile {
			if err := os.Link(f.path(name), to.path(name)); err != nil {
				return err
			}
		}
	}
	return nil
}
