package node

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/torpor-sandbox/torpor/internal/disk"
	"github.com/torpor-sandbox/torpor/internal/failpoint"
	"github.com/torpor-sandbox/torpor/internal/gateway"
)

const (
	// spareLinks network namespaces are made ahead.
	spareLinks = 10
	// refillDelay lets a new sandbox's first command run before the refill does.
	refillDelay = 300 * time.Millisecond
)

// fresh is a guest that has booted from an empty disk and run nothing. It
// becomes one sandbox and never returns.
type fresh struct {
	inst *instance
	dir  files
}

type pool struct {
	nudge chan struct{}

	mu    sync.Mutex
	shape Shape
	size  int
	ready []fresh
}

// SetPool keeps size sandboxes of that shape ready. It first boots one, so an
// error means that a create would fail.
func (n *Node) SetPool(ctx context.Context, shape Shape, size int) error {
	first, err := n.makeFresh(ctx, shape, false)
	n.pool.mu.Lock()
	n.pool.shape, n.pool.size = shape, size
	if err == nil && size > 0 {
		n.pool.ready = append(n.pool.ready, first)
	}
	n.pool.mu.Unlock()
	if err == nil && size == 0 {
		n.discard(first)
	}
	n.nudgePool()
	return n.explain("cannot start a sandbox", err)
}

// Pooled returns how many sandboxes are ready, and how many should be.
func (n *Node) Pooled() (ready, size int) {
	n.pool.mu.Lock()
	defer n.pool.mu.Unlock()
	return len(n.pool.ready), n.pool.size
}

func (n *Node) nudgePool() {
	select {
	case n.pool.nudge <- struct{}{}:
	default:
	}
}

func (n *Node) popPool(wanted func(Shape) bool) (fresh, bool) {
	n.pool.mu.Lock()
	defer n.pool.mu.Unlock()
	if len(n.pool.ready) == 0 || !wanted(n.pool.shape) {
		return fresh{}, false
	}
	first := n.pool.ready[0]
	n.pool.ready = n.pool.ready[1:]
	n.nudgePool()
	return first, true
}

func (n *Node) takeFresh(ctx context.Context, shape Shape) (fresh, error) {
	// A pooled guest has its memory already, and nothing to write its files to
	// if the disk has filled since.
	if err := n.checkDisk(0); err != nil {
		return fresh{}, err
	}
	for {
		f, ok := n.popPool(func(pooled Shape) bool { return pooled == shape })
		if !ok {
			return n.makeFresh(ctx, shape, false)
		}
		if !f.inst.dead() && f.inst.spec.Cgroup.SetBackground(false) == nil {
			return f, nil
		}
		n.discard(f)
	}
}

func (n *Node) makeFresh(ctx context.Context, shape Shape, background bool) (f fresh, err error) {
	r := instanceRecord{Shape: shape, Roots: n.rootsSum}
	if r.Build, err = n.buildOf(ctx, shape.Engine); err != nil {
		return f, err
	}
	admit := n.admitGuest
	if background {
		admit = n.admitSpare
	}
	release, err := admit(shape, 0)
	if err != nil {
		return f, err
	}
	defer release()
	defer func() {
		if err != nil {
			n.discard(f)
		}
	}()
	if f.dir, err = n.newWork(); err != nil {
		return f, err
	}
	if err := failpoint.Hit("write"); err != nil {
		return f, err
	}
	if n.engines[shape.Engine].Features().OwnKernel {
		err = n.restoreFresh(ctx, &f, r, background)
	} else {
		err = n.bootFresh(ctx, &f, r, background)
	}
	return f, err
}

// bootFresh gives f an empty disk and a guest that has booted from it.
func (n *Node) bootFresh(ctx context.Context, f *fresh, r instanceRecord, background bool) error {
	if err := disk.Create(f.dir.path(diskFile), int64(r.Shape.DiskMiB)<<20); err != nil {
		return err
	}
	return n.startFresh(f, r, background, func() error { return n.boot(ctx, f.inst) })
}

// startFresh makes f's instance, and its files durable while start runs.
func (n *Node) startFresh(f *fresh, r instanceRecord, background bool, start func() error) (err error) {
	if f.inst, err = n.newInstance(r, f.dir); err != nil {
		return err
	}
	if background {
		_ = f.inst.spec.Cgroup.SetBackground(true)
	}
	var group errgroup.Group
	group.Go(start)
	group.Go(func() error {
		if err := f.dir.writeRecord(record{Shape: r.Shape}); err != nil {
			return err
		}
		return f.dir.syncFiles(diskFile)
	})
	return group.Wait()
}

func (n *Node) discard(f fresh) {
	if f.inst != nil {
		n.destroy(f.inst)
	}
	f.dir.remove()
}

// discardOne empties one place in the pool, and reports whether there was one.
func (n *Node) discardOne() bool {
	f, ok := n.popPool(func(Shape) bool { return true })
	if ok {
		n.discard(f)
	}
	return ok
}

func (n *Node) drainPool() {
	var wg sync.WaitGroup
	ready, _ := n.Pooled()
	for range ready {
		wg.Go(func() { n.discardOne() })
	}
	wg.Wait()
}

func (n *Node) newLink(tap bool) (*gateway.Link, error) {
	if tap {
		return n.cfg.Gateway.NewTapLink()
	}
	return n.cfg.Gateway.NewLink()
}

// poolTakesTap reports whether the pool's guests sit behind a tap. The spare links
// are of that kind, and none is made while known is false, before SetPool.
func (n *Node) poolTakesTap() (tap, known bool) {
	n.pool.mu.Lock()
	defer n.pool.mu.Unlock()
	e, known := n.engines[n.pool.shape.Engine]
	return known && e.Features().OwnKernel, known
}

func (n *Node) takeLink(tap bool) (*gateway.Link, error) {
	n.nudgePool()
	if spare, _ := n.poolTakesTap(); spare == tap {
		select {
		case link := <-n.links:
			return link, nil
		default:
		}
	}
	return n.newLink(tap)
}

// refill keeps the pool and the spare links full, one at a time and only while
// nobody waits for a start.
func (n *Node) refill() {
	for {
		delay := refillDelay
		if len(n.starts) == 0 {
			switch more, err := n.refillOne(); {
			case err != nil:
				n.log.Debug("refilling the pool", "error", err)
				delay = 5 * time.Second
			case more:
				delay = 0
			default:
				select {
				case <-n.pool.nudge:
				case <-n.ctx.Done():
				}
			}
		}
		select {
		case <-time.After(delay):
		case <-n.ctx.Done():
			return
		}
	}
}

func (n *Node) refillOne() (more bool, err error) {
	n.pool.mu.Lock()
	shape, short := n.pool.shape, len(n.pool.ready) < n.pool.size
	n.pool.mu.Unlock()
	switch tap, known := n.poolTakesTap(); {
	case n.ctx.Err() != nil:
		return false, nil //nolint:nilerr // The node is closing.
	case known && len(n.links) < spareLinks:
		link, err := n.newLink(tap)
		if err == nil {
			n.links <- link
		}
		return true, err
	case short:
		f, err := n.makeFresh(n.ctx, shape, true)
		if err == nil {
			n.pool.mu.Lock()
			n.pool.ready = append(n.pool.ready, f)
			n.pool.mu.Unlock()
		}
		return true, err
	}
	return false, nil
}
