package store

import (
	"context"
	"sync"
	"sync/atomic"
)

// pins keeps a collection away from the chunks of running work. Work pins a
// chunk before it first looks at it, and until its manifest is written. A
// collection spares whatever is pinned at any time while it runs, so it need
// not see the manifests that appear meanwhile.
type pins struct {
	swept atomic.Uint64 // counts deletions begun

	mu       sync.Mutex
	holds    map[*hold]struct{}
	spared   map[chunkID]struct{}      // nil unless a collection is running
	deleting map[chunkID]chan struct{} // closed when the deletion has ended
	ended    chan struct{}             // closed when the last collection has ended; nil before the first
}

// hold is the set of chunks that one operation has pinned.
type hold struct {
	pins *pins
	ids  map[chunkID]struct{} // guarded by pins.mu
}

func (p *pins) newHold() *hold {
	h := &hold{p, map[chunkID]struct{}{}}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.holds == nil {
		p.holds = map[*hold]struct{}{}
	}
	p.holds[h] = struct{}{}
	return h
}

// pin returns once nothing is deleting the chunk or will. It may be gone already.
func (h *hold) pin(ctx context.Context, id chunkID) error {
	p := h.pins
	p.mu.Lock()
	h.ids[id] = struct{}{}
	if p.spared != nil {
		p.spared[id] = struct{}{}
	}
	deleted := p.deleting[id]
	p.mu.Unlock()
	return wait(ctx, deleted)
}

func (h *hold) release() {
	h.pins.mu.Lock()
	defer h.pins.mu.Unlock()
	delete(h.pins.holds, h)
}

// beginCollection waits for any other collection to end.
func (p *pins) beginCollection(ctx context.Context) error {
	p.mu.Lock()
	for p.spared != nil {
		ended := p.ended
		p.mu.Unlock()
		if err := wait(ctx, ended); err != nil {
			return err
		}
		p.mu.Lock()
	}
	defer p.mu.Unlock()
	p.spared, p.deleting, p.ended = map[chunkID]struct{}{}, map[chunkID]chan struct{}{}, make(chan struct{})
	for h := range p.holds {
		for id := range h.ids {
			p.spared[id] = struct{}{}
		}
	}
	return nil
}

func (p *pins) endCollection() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spared = nil
	close(p.ended)
}

// sweep calls remove unless the chunk is spared, and holds off pins meanwhile.
func (p *pins) sweep(id chunkID, remove func() error) error {
	p.mu.Lock()
	if _, ok := p.spared[id]; ok {
		p.mu.Unlock()
		return nil
	}
	deleted := make(chan struct{})
	p.deleting[id] = deleted
	p.swept.Add(1)
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.deleting, id)
		close(deleted)
	}()
	return remove()
}

// wait returns at once if done is nil.
func wait(ctx context.Context, done <-chan struct{}) error {
	if done == nil {
		return nil
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
