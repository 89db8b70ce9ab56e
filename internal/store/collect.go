package store

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/torpor-sandbox/torpor/internal/store/backend"
)

// Collect deletes the chunks that no bundle uses and the temporary files of
// dead writers, and returns how many bytes that freed. It is safe beside any
// other call on s. It deletes no chunk while any manifest is unreadable.
func (s *Store) Collect(ctx context.Context) (int64, error) {
	if err := s.Check(ctx); err != nil {
		return 0, err
	}
	if err := s.pins.beginCollection(ctx); err != nil {
		return 0, err
	}
	defer s.pins.endCollection()
	var freed atomic.Int64
	if t, ok := s.backend.(backend.Tidier); ok {
		err := call(ctx, func() error {
			n, err := t.Tidy(ctx)
			freed.Add(n)
			return err
		})
		if err != nil {
			return freed.Load(), err
		}
	}
	garbage, err := s.unreferenced(ctx)
	if err != nil {
		return freed.Load(), fmt.Errorf("no chunk was collected: %w", err)
	}
	err = each(ctx, slices.Collect(maps.Keys(garbage)), func(ctx context.Context, id chunkID) error {
		return s.pins.sweep(id, func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			// A delete that was cut short could land after the chunk is reused.
			if err := s.remove(context.WithoutCancel(ctx), id.object()); err != nil {
				return err
			}
			freed.Add(garbage[id])
			return nil
		})
	})
	return freed.Load(), err
}

// unreferenced returns the size of each chunk that no manifest names.
func (s *Store) unreferenced(ctx context.Context) (map[chunkID]int64, error) {
	entries, err := s.list(ctx, chunkDir)
	if err != nil {
		return nil, err
	}
	garbage := make(map[chunkID]int64, len(entries))
	for _, e := range entries {
		if id, ok := parseChunkObject(e.Key); ok {
			garbage[id] = e.Size
		}
	}
	names, err := s.List(ctx, "")
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		m, _, err := s.readManifest(ctx, name)
		switch {
		case errors.Is(err, ErrNotFound):
			continue
		case isDamage(err):
			return nil, fmt.Errorf("%w; restore or delete that bundle", err)
		case err != nil:
			return nil, err
		}
		for _, f := range m.files {
			for _, c := range f.chunks {
				delete(garbage, c.id)
			}
		}
	}
	// Otherwise a power cut could bring back a manifest whose chunks are gone.
	if err := s.sync(ctx, bundleDir); err != nil {
		return nil, err
	}
	return garbage, s.requireMarker(ctx)
}
