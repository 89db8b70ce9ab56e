// Package microvm runs each guest on a Linux kernel of its own, under one of two
// monitors: Firecracker or QEMU. Both boot the same kernel, agent and drives.
package microvm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/torpor-sandbox/torpor/internal/disk"
	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/engine"
	"github.com/torpor-sandbox/torpor/internal/fault"
	"github.com/torpor-sandbox/torpor/internal/gateway"
	"github.com/torpor-sandbox/torpor/internal/kernel"
)

// The engines' names.
const (
	FirecrackerName = "firecracker"
	QEMUName        = "qemu"
)

// A Monitor is the program that runs a machine. Its methods are called on a
// machine one at a time.
type Monitor interface {
	name() string
	features() engine.Features
	// addTo puts the monitor's part of a build into dir.
	addTo(ctx context.Context, dir string) error
	// spawn starts the monitor in its jail. It runs on a throwaway thread that has
	// the machine's mount and network namespaces.
	spawn(m *machine, j *jail) error
	// boot runs a spawned machine from its kernel. load restores it instead, and
	// leaves it paused.
	boot(ctx context.Context, m *machine) error
	load(ctx context.Context, m *machine) error
	setPaused(ctx context.Context, m *machine, paused bool) error
	// save writes a paused machine's state, and its memory as a new layer, to files
	// that the monitor may write. With whole the layer must need no other.
	save(ctx context.Context, m *machine, state, layer string, whole bool) (saved, error)
}

// saved describes a layer that a monitor has written.
type saved struct {
	// keep is how many of the machine's earlier layers lie under it.
	keep int
	// pages are those that the layer holds. Nil means those that are not holes.
	pages pageSet
}

// Engine implements engine.Engine and engine.Layered.
type Engine struct {
	Monitor Monitor
	// Kernel returns the kernel to boot. It may take minutes.
	Kernel func(context.Context) (kernel.Pack, error)
	// Usable, if set, says why no guest can run on this host. It is asked before a build.
	Usable func(context.Context) error
	// Programs holds the agent, as guest/agent.
	Programs fs.FS
}

// Name implements engine.Engine.
func (e *Engine) Name() string { return e.Monitor.name() }

// Features implements engine.Engine.
func (e *Engine) Features() engine.Features {
	f := e.Monitor.features()
	f.OwnKernel, f.Offers = true, engine.AllOffers
	return f
}

// Build implements engine.Engine.
func (e *Engine) Build(ctx context.Context, dir string) (fs.FS, error) {
	if err := e.Monitor.addTo(ctx, dir); err != nil {
		return nil, err
	}
	if e.Usable != nil {
		if err := e.Usable(ctx); err != nil {
			return nil, fault.New(fault.BadRequest, "the engine %s cannot run here: %v", e.Name(), err)
		}
	}
	pack, err := e.Kernel(ctx)
	if err != nil {
		return nil, err
	}
	return os.DirFS(dir), addGuest(dir, pack, e.Programs)
}

// addGuest puts the part of a build that every monitor shares into dir.
func addGuest(dir string, pack kernel.Pack, programs fs.FS) error {
	agent, err := fs.ReadFile(programs, "guest/agent")
	if err != nil {
		return err
	}
	f, err := os.Create(filepath.Join(dir, kernel.Initramfs))
	if err != nil {
		return err
	}
	return errors.Join(pack.WriteInitramfs(f, agent), f.Close(),
		linkTo(dir, kernel.Image, pack.Path(kernel.Image)), linkTo(dir, kernel.System, pack.Path(kernel.System)))
}

func linkTo(dir, name, target string) error {
	target, err := filepath.Abs(target)
	if err != nil {
		return err
	}
	return os.Symlink(target, filepath.Join(dir, name))
}

// config is what a restore needs besides a checkpoint's files.
type config struct {
	VCPU      int `json:"vcpu"`
	MemoryMiB int `json:"memory_mib"`
	// Layers counts the files that make up the memory.
	Layers int `json:"layers"`
}

func (c config) memory() int64 { return int64(c.MemoryMiB) << 20 }

func readConfig(saved json.RawMessage) (c config, err error) {
	if json.Unmarshal(saved, &c) != nil || min(c.VCPU, c.MemoryMiB, c.Layers) < 1 || c.Layers > 2*maxLayers {
		return c, errors.New("the checkpoint's configuration is damaged")
	}
	return c, nil
}

// commandLine is the kernel's. The console is quiet, and kept only to say why a boot failed.
func commandLine(m *machine, extra ...string) string {
	words := append([]string{
		"console=ttyS0", "loglevel=2", "panic=-1", "pci=off", "8250.nr_uarts=1", "audit=0", "nowatchdog", "no_timer_check",
		"cryptomgr.notests", "noresume", "random.trust_cpu=on", "apparmor=0", "rcupdate.rcu_expedited=1",
		// Zeroing pages twice would only make more of them count as changed.
		"init_on_alloc=0",
		// Blocks of 512 KiB go back to the host once they are free.
		"page_reporting.page_reporting_order=7",
		"rdinit=" + kernel.Agent,
	}, extra...)
	mode := "machine"
	if m.spec.Bare {
		mode = "bare-machine"
	}
	return strings.Join(append(words, "--", mode, gateway.GatewayAddr.String(), gateway.GatewayMAC.String(), gateway.GuestAddr.String()), " ")
}

// Boot implements engine.Engine.
func (e *Engine) Boot(ctx context.Context, spec engine.Spec) (engine.Guest, error) {
	m := &machine{monitor: e.Monitor, spec: spec}
	m.VCPU, m.MemoryMiB = spec.VCPU, engine.MachineMiB(spec.MemoryMiB)
	if err := disk.Prepare(spec.Disk); err != nil {
		return nil, err
	}
	return m.start(ctx, func() error { return m.monitor.boot(ctx, m) })
}

// Restore implements engine.Engine. The checkpoint must be flat.
func (e *Engine) Restore(ctx context.Context, spec engine.Spec, dir string, saved json.RawMessage) (engine.Guest, error) {
	c, err := readConfig(saved)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", engine.ErrUnloadable, err)
	} else if c.Layers != 1 {
		return nil, errors.New("the checkpoint's memory has not been merged")
	}
	m := &machine{monitor: e.Monitor, spec: spec}
	m.VCPU, m.MemoryMiB, m.Restored, m.Chain = c.VCPU, c.MemoryMiB, true, []string{flatFile}
	if err := disk.Reserve(spec.Disk); err != nil {
		return nil, err
	}
	for _, name := range []string{flatFile, stateFile} {
		if err := errors.Join(os.Chmod(filepath.Join(dir, name), 0o664), os.Link(filepath.Join(dir, name), m.scratch(name))); err != nil {
			return nil, err
		}
	}
	return m.start(ctx, func() error {
		if err := m.monitor.load(ctx, m); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err != nil {
			return fmt.Errorf("%w: %w", engine.ErrUnloadable, err)
		}
		if err := os.WriteFile(m.path(ranMark), nil, 0o600); err != nil {
			return err
		}
		return m.monitor.setPaused(ctx, m, false)
	})
}

// Adopt implements engine.Engine. A monitor takes one request at a time, so the
// next one waits for whatever the earlier server asked.
func (e *Engine) Adopt(_ context.Context, spec engine.Spec) (engine.Guest, error) {
	m := &machine{monitor: e.Monitor, spec: spec}
	if durable.ReadJSON(m.path(recordFile), &m.record) != nil || (m.Restored && !e.MayHaveRun(spec)) || m.watch() != nil {
		return nil, errors.Join(engine.ErrGone, m.Close())
	}
	return m, nil
}

// MayHaveRun implements engine.Engine.
func (*Engine) MayHaveRun(spec engine.Spec) bool {
	_, err := os.Stat(filepath.Join(spec.Dir, ranMark))
	return !errors.Is(err, fs.ErrNotExist)
}

// Close implements engine.Engine.
func (*Engine) Close() error { return nil }
