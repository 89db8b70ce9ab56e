package node

import (
	"context"
	"errors"
	"net/url"
	"os"
	"strings"

	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/failpoint"
	"github.com/torpor-sandbox/torpor/internal/fault"
	"github.com/torpor-sandbox/torpor/internal/store"
)

// Item names a sandbox or a snapshot.
type Item struct {
	ID       string
	Snapshot bool
}

func (it Item) name() string {
	if it.Snapshot {
		return snapshotsDir + "/" + it.ID
	}
	return sandboxesDir + "/" + it.ID
}

func (n *Node) bundleOf(it Item) *bundle {
	if !it.Snapshot {
		return &n.sandbox(it.ID).bundle
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	b := n.snapshots[it.ID]
	if b == nil {
		b = &bundle{name: it.name(), files: files(n.path(it.name()))}
		n.snapshots[it.ID] = b
	}
	return b
}

// forget drops what is kept in memory of an item that has been erased.
func (n *Node) forget(it Item) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if it.Snapshot {
		delete(n.snapshots, it.ID)
	} else {
		delete(n.sandboxes, it.ID)
	}
}

// Sink moves a snapshot, or a sandbox that has no guest, into the store. Pages
// that it shares with its kin are stored once. Unless urgent it gives way, with
// ErrBusy, to any other use.
func (n *Node) Sink(ctx context.Context, it Item, kin []Item, urgent bool) error {
	b := n.bundleOf(it)
	sink := func(ctx context.Context) error {
		if !it.Snapshot && n.sandbox(it.ID).current() != nil {
			return ErrBusy
		}
		if !b.has(storedFile) {
			bases := []string{b.name}
			for _, other := range kin {
				bases = append(bases, other.name())
			}
			if err := n.put(ctx, b, bases); err != nil {
				return err
			}
		}
		// The two records stay, to tell which image and build it needs.
		return removeAllBut(string(b.files), storedFile, recordFile, memoryFile)
	}
	if !urgent {
		return b.background(ctx, sink)
	}
	defer b.lock()()
	return sink(ctx)
}

// Stored reports whether a sandbox or snapshot is in the store.
func (n *Node) Stored(it Item) bool { return files(n.path(it.name())).has(storedFile) }

func (n *Node) put(ctx context.Context, b *bundle, bases []string) error {
	if !b.has(memoryFile) {
		if err := b.dropMemory(); err != nil {
			return err
		}
	}
	// Layers are stored as well as one file is, only less of them is shared with kin.
	_ = n.flatten(ctx, b.files, true)
	if err := n.checkSnapshotDisk(b); err != nil {
		return err
	}
	if err := n.markGarbage(b); err != nil {
		return err
	}
	if _, err := n.cfg.Store.Put(ctx, b.name, string(b.files), bases...); err != nil {
		return err
	}
	failpoint.Step("stored")
	if err := durable.WriteFile(b.path(storedFile), nil, 0o600); err != nil {
		_ = os.Remove(b.path(storedFile))
		return err
	}
	return nil
}

// raise brings a bundle back from the store, if it is there. If only its memory
// is damaged it comes back without, and lost says why.
func (n *Node) raise(ctx context.Context, b *bundle) (lost string, err error) {
	if !b.has(storedFile) {
		return "", nil
	}
	work, lost, err := n.fetch(ctx, b)
	if err != nil {
		return "", err
	}
	defer work.remove()
	if err := n.markGarbage(b); err != nil {
		return "", err
	}
	return lost, publish(work, b.files)
}

// fetch reads a stored bundle into a new directory.
func (n *Node) fetch(ctx context.Context, b *bundle) (work files, lost string, err error) {
	info, err := n.cfg.Store.Stat(ctx, b.name)
	if err != nil {
		return "", "", storeError(err)
	}
	release, err := n.admitFiles(info.Size)
	if err != nil {
		return "", "", err
	}
	defer release()
	if work, err = n.newWork(); err != nil {
		return "", "", err
	}
	err = n.cfg.Store.Get(ctx, b.name, string(work))
	if damage, ok := errors.AsType[*store.DamageError](err); ok && damage.File != "" && damage.File != diskFile {
		lost = "the checkpoint is damaged: " + damage.Error()
		if err = n.cfg.Store.Get(ctx, b.name, string(work), diskFile); err == nil {
			err = errors.Join(b.cloneFile(recordFile, work), work.syncFiles(recordFile))
		}
	}
	if err != nil {
		work.remove()
		return "", "", storeError(err)
	}
	return work, lost, nil
}

// storeError keeps a missing bundle from reading as a missing sandbox.
func storeError(err error) error {
	if errors.Is(err, store.ErrNotFound) {
		return fault.New(fault.Unavailable, "its data is not in the store; start the server with the --store that it had, or restore a backup")
	}
	return err
}

// markGarbage durably asks Collect to look at the bundle's copy in the store.
// Nothing is ever collected for merely being unknown to this node.
func (n *Node) markGarbage(b *bundle) error {
	if err := os.WriteFile(n.path(garbageDir, url.PathEscape(b.name)), nil, 0o600); err != nil {
		return err
	}
	return durable.Sync(n.path(garbageDir))
}

// Collect frees what the store holds for nothing, and returns how many bytes
// that was. Unless forced it does nothing when nothing has been let go of.
func (n *Node) Collect(ctx context.Context, force bool) (int64, error) {
	marks, err := os.ReadDir(n.path(garbageDir))
	if err != nil {
		return 0, err
	}
	for _, mark := range marks {
		name, _ := url.PathUnescape(mark.Name())
		kind, id, _ := strings.Cut(name, "/")
		it := Item{ID: id, Snapshot: kind == snapshotsDir}
		b := n.bundleOf(it)
		err := b.background(ctx, func(ctx context.Context) error {
			if !b.has(storedFile) {
				if err := n.cfg.Store.Delete(ctx, b.name); err != nil {
					return err
				}
				force = true
			}
			return os.Remove(n.path(garbageDir, mark.Name()))
		})
		if err != nil && !errors.Is(err, ErrBusy) {
			return 0, err
		}
		if !b.has(".") {
			n.forget(it)
		}
	}
	if !force {
		return 0, nil
	}
	return n.cfg.Store.Collect(ctx)
}
