// Package engine is what a node needs from a way of running guests.
package engine

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"

	"github.com/torpor-sandbox/torpor/internal/cgroup"
)

// Spec is everything that one run of a guest is made from.
type Spec struct {
	// Dir is an empty directory for the engine's own use. It outlives a killed
	// server, and not the guest.
	Dir string
	// Scratch is like Dir, but on the checkpoints' file system. Only an engine
	// with OwnKernel gets one.
	Scratch string
	// Build is the directory of the engine's programs and the agent.
	Build string
	// Image and Disk are the template's read-only image and the sandbox's own.
	Image, Disk string
	// Netns is the path of the network namespace to run in.
	Netns string
	// Cgroup holds every process of the guest. Removing it ends the guest.
	Cgroup          cgroup.Group
	VCPU, MemoryMiB int
	// Bare asks for a root that is the image and the disk, with nothing of the engine's.
	Bare bool
}

// Checkpoint describes the memory that an engine has saved.
type Checkpoint struct {
	// Files are the names that it wrote. None is ever written again.
	Files []string
	// Mapped are further names, of sparse files that a restore maps and does not read.
	Mapped []string
	// Config is what the same build needs besides them to restore.
	Config json.RawMessage
}

// ErrGone means that the guest had ended before a call could affect it.
var ErrGone = errors.New("the guest is not running")

// ErrUnloadable means that the engine refused a checkpoint, and would do so again.
var ErrUnloadable = errors.New("the checkpoint did not load")

// Engine starts guests. After an error the caller removes the cgroup.
type Engine interface {
	// Name is how users ask for the engine.
	Name() string
	Features() Features
	// Build returns the programs that new guests run on, for Spec.Build. It may
	// put files into the empty directory dir, which lasts while they are read.
	Build(ctx context.Context, dir string) (fs.FS, error)
	// Boot starts a guest from its disk. Its agent answers soon after.
	Boot(ctx context.Context, spec Spec) (Guest, error)
	// Restore starts a guest from the checkpoint in dir.
	Restore(ctx context.Context, spec Spec, dir string, config json.RawMessage) (Guest, error)
	// Adopt finds the guest that an earlier server started with spec, whose
	// Netns is unset. It waits out whatever that server had under way.
	Adopt(ctx context.Context, spec Spec) (Guest, error)
	// MayHaveRun is false only if no guest code can have run under spec, so
	// that the disk still matches its checkpoint.
	MayHaveRun(spec Spec) bool
	// Close releases what the engine shares between guests.
	Close() error
}

// Layered is an Engine whose checkpoints may be a base and changes to it.
type Layered interface {
	// Flat reports whether Restore takes a checkpoint as it is.
	Flat(config json.RawMessage) bool
	// Flatten merges the checkpoint in dir into new files there, unsynced.
	Flatten(ctx context.Context, dir string, config json.RawMessage) (Checkpoint, error)
}

// Incremental is a Guest whose checkpoints build on its earlier ones.
type Incremental interface {
	// Prepare does, while the guest runs, what would slow the next checkpoint.
	Prepare(ctx context.Context) error
	// Distrust says that the latest checkpoint's files may not have been stored.
	Distrust()
}

// Console is a Guest that can tell why it ended.
type Console interface {
	// LastWords is "", or a clause to add to an error.
	LastWords() string
}

// Guest is one run of a sandbox. Its methods are not called concurrently,
// except for Done and Disk.
type Guest interface {
	// Freeze stops all of the guest's processes, and Thaw lets them go on.
	// The two alternate strictly.
	Freeze(ctx context.Context) error
	Thaw(ctx context.Context) error
	// Checkpoint writes the memory of a frozen guest into dir, unsynced. The
	// guest stays frozen, and whole even if this fails.
	Checkpoint(ctx context.Context, dir string) (Checkpoint, error)
	// Disk controls the guest's disk. It is nil with OwnKernel.
	Disk() Disk
	// Netns is the path of the guest's network namespace.
	Netns() string
	// Done is closed when the guest has ended, or after Close.
	Done() <-chan struct{}
	// Close lets go of the guest without ending it.
	Close() error
}

// Disk is a running guest's disk, as the host can steer it.
type Disk interface {
	// Sync makes every finished write durable in the image.
	Sync() error
	// HoldWrites keeps the image still while the guest runs, until ReleaseWrites.
	HoldWrites() error
	ReleaseWrites() error
	// Squeeze makes the guest see its disk as full, or undoes that.
	Squeeze(on bool) error
	// Unflushed is the bytes by which a Sync would grow the image.
	Unflushed() int64
	// Broken reports whether failed writes have made the guest's file system
	// read-only, which only a boot mends.
	Broken() bool
}
