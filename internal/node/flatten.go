package node

import (
	"context"
	"errors"
	"slices"

	"github.com/torpor-sandbox/torpor/internal/engine"
	"github.com/torpor-sandbox/torpor/internal/sparse"
)

// A machine's checkpoint may be its earlier memory and the changes since. That is
// quick to write, but a restore maps one file, so they are merged beforehand.

// layered returns the engine of a checkpoint that needs merging.
func (n *Node) layered(m memory) (engine.Layered, bool) {
	e, ok := n.engines[m.Engine].(engine.Layered)
	return e, ok && !e.Flat(m.Config)
}

// flatMemory is soundMemory for a checkpoint that is about to be restored. With
// synced, the checkpoint is durable throughout.
func (n *Node) flatMemory(ctx context.Context, dir files, synced bool) (memory, error) {
	m, err := n.soundMemory(dir)
	e, layered := n.layered(m)
	if err != nil || !layered {
		return m, err
	}
	// Damage must not pass into a file with a new checksum.
	if _, err := n.checkMemory(dir, true, n.usableBuild); err != nil {
		return m, err
	}
	need, _ := sparse.Allocated(string(dir))
	disk, _ := sparse.Allocated(dir.path(diskFile))
	release, err := n.admitFiles(need - disk)
	if err != nil {
		return m, err
	}
	defer release()
	saved, err := e.Flatten(ctx, string(dir), m.Config)
	if err != nil {
		return m, err
	}
	var flush func() error
	if synced {
		flush = func() error { return nil }
	}
	if m, err = n.record(dir, m, saved, flush); err != nil {
		return m, err
	}
	return m, removeAllBut(string(dir), slices.Concat([]string{recordFile, diskFile, namesFile, memoryFile}, saved.Files, saved.Mapped)...)
}

// flatten merges the checkpoint in dir if that needs it. Whoever restores one that
// is missing or damaged finds that out.
func (n *Node) flatten(ctx context.Context, dir files, synced bool) error {
	m, _ := dir.memory()
	if _, layered := n.layered(m); !layered {
		return nil
	}
	_, err := n.flatMemory(ctx, dir, synced)
	if _, lost := errors.AsType[errNoMemory](err); lost {
		return nil
	}
	return err
}

// flattenLater merges the checkpoint of a sandbox that has just gone to disk, so
// that its resume need not. A resume that comes meanwhile waits for the result.
func (n *Node) flattenLater(sb *sandbox) {
	m, _ := sb.memory()
	if _, layered := n.layered(m); !layered {
		return
	}
	go func() {
		defer sb.lock()()
		if sb.inst != nil || sb.has(storedFile) || n.ctx.Err() != nil || n.checkDisk(0) != nil {
			return
		}
		if err := n.flatten(n.ctx, sb.files, true); err != nil && n.ctx.Err() == nil {
			n.log.Warn("merging a checkpoint, which is left to its resume", "sandbox", sb.id, "error", err)
		}
	}()
}
