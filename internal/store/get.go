package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/torpor-sandbox/torpor/internal/durable"
)

// Get writes a bundle's files, or only those named, into dir, which it makes
// if need be, and syncs them. No file takes its name, or replaces another,
// until all have been read and authenticated.
//
// The error is ErrNotFound, a *DamageError, ErrUnavailable, or none of these
// if the fault lies with the key or with dir.
func (s *Store) Get(ctx context.Context, name, dir string, only ...string) error {
	h := s.pins.newHold()
	defer h.release()
	m, err := s.load(ctx, h, name)
	if err != nil {
		return s.confirm(ctx, err)
	}
	files := m.files
	for _, wanted := range only {
		if !slices.ContainsFunc(files, func(f *file) bool { return f.name == wanted }) {
			return fmt.Errorf("file %s of bundle %s is %w", wanted, name, ErrNotFound)
		}
	}
	if len(only) > 0 {
		files = slices.DeleteFunc(files, func(f *file) bool { return !slices.Contains(only, f.name) })
	}
	if err := durable.MkdirAll(dir); err != nil {
		return err
	}
	var temps []string
	defer func() {
		for _, temp := range temps {
			_ = os.Remove(temp)
		}
	}()
	for _, f := range files {
		out, err := os.CreateTemp(dir, durable.TempPrefix)
		if err != nil {
			return err
		}
		temps = append(temps, out.Name())
		if err := errors.Join(s.restore(ctx, f, out), out.Close()); err != nil {
			return s.confirm(ctx, blame(err, name, f.name))
		}
	}
	for _, f := range files {
		if err := os.Rename(temps[0], filepath.Join(dir, f.name)); err != nil {
			return err
		}
		temps = temps[1:]
	}
	return durable.Sync(dir)
}

func (s *Store) restore(ctx context.Context, f *file, out *os.File) error {
	if err := out.Truncate(f.size); err != nil {
		return err
	}
	err := each(ctx, f.chunks, func(ctx context.Context, c *chunk) error {
		pages, _, err := s.readChunk(ctx, c)
		if err != nil {
			return err
		}
		for _, r := range c.runs {
			offset, length := f.span(r)
			if _, err := out.WriteAt(pages[int(r.from)*pageSize:][:length], offset); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := out.Chmod(f.mode); err != nil {
		return err
	}
	return durable.SyncFile(out)
}
