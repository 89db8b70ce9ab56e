package microvm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/torpor-sandbox/torpor/internal/sparse"
)

const (
	pageSize = 4096
	// window is how much memory is moved at a time.
	window = 1 << 20
	// leastHole is the shortest run of zeros that is left unwritten. Shorter ones
	// would cost more in extents than they save.
	leastHole = 32 << 10
)

// A pageSet has one bit for each page of a machine's memory.
type pageSet []byte

func newPageSet(memory int64) pageSet { return make(pageSet, memory/pageSize/8) }

func (s pageSet) add(offset int64) { s[offset/pageSize/8] |= 1 << (offset / pageSize % 8) }

func (s pageSet) has(offset int64) bool { return s[offset/pageSize/8]&(1<<(offset/pageSize%8)) != 0 }

// runs calls fn with each run of the set's pages in the window that starts at base.
func (s pageSet) runs(base int64, fn func(from, to int64) error) error {
	for from, end := base, base+window; from < end; from += pageSize {
		to := from
		for to < end && s.has(to) {
			to += pageSize
		}
		if to > from {
			if err := fn(from, to); err != nil {
				return err
			}
			from = to
		}
	}
	return nil
}

// dataPages returns the pages of f that are not holes.
func dataPages(f *os.File, memory int64) (pageSet, error) {
	pages := newPageSet(memory)
	for extent, err := range sparse.Extents(f) {
		if err != nil {
			return nil, err
		}
		for at := extent.Offset &^ (pageSize - 1); at < min(extent.Offset+extent.Length, memory); at += pageSize {
			pages.add(at)
		}
	}
	return pages, nil
}

// writePages notes beside a layer which pages it holds: those given, or else those
// that the monitor has just written.
func writePages(layer string, pages pageSet, memory int64) error {
	if pages == nil {
		f, err := os.Open(layer)
		if err != nil {
			return err
		}
		defer f.Close()
		if pages, err = dataPages(f, memory); err != nil {
			return err
		}
	}
	return os.WriteFile(layer+pagesSuffix, pages, 0o600)
}

var zeros [leastHole]byte

// writeSparse writes data into a part of f that is a hole, and leaves its zeros so.
func writeSparse(f *os.File, data []byte, at int64) error {
	blank := func(i int) bool {
		piece := data[i:min(i+leastHole, len(data))]
		return bytes.Equal(piece, zeros[:len(piece)])
	}
	for from := 0; from < len(data); from += leastHole {
		to := from
		for to < len(data) && !blank(to) {
			to += leastHole
		}
		if _, err := f.WriteAt(data[from:min(to, len(data))], at+int64(from)); err != nil {
			return err
		}
		from = to
	}
	return nil
}

type layer struct {
	*os.File
	pages pageSet
}

func openLayer(path string, lowest bool, memory int64) (l layer, err error) {
	if l.File, err = os.Open(path); err != nil {
		return l, err
	}
	if lowest {
		l.pages, err = dataPages(l.File, memory)
	} else if l.pages, err = os.ReadFile(path + pagesSuffix); err == nil && int64(len(l.pages)) != memory/pageSize/8 {
		err = fmt.Errorf("%s%s has the wrong size", filepath.Base(path), pagesSuffix)
	}
	if err != nil {
		return l, errors.Join(err, l.Close())
	}
	return l, nil
}

// merge writes the memory that the named layers make up to a new file, unsynced.
// No layer changes, since a monitor may have it mapped. Where the file system
// can, the new file shares the lowest layer's blocks.
func merge(ctx context.Context, dir string, names []string, to string, memory int64) (err error) {
	var layers []layer
	for i, name := range names {
		l, err := openLayer(filepath.Join(dir, name), i == 0, memory)
		if err != nil {
			return err
		}
		defer l.Close() //nolint:revive // There are few, and all are needed to the end.
		layers = append(layers, l)
	}
	dst, err := os.OpenFile(filepath.Join(dir, to), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, dst.Close()); err != nil {
			_ = os.Remove(dst.Name())
		}
	}()
	err = sparse.Reflink(dst, layers[0].File)
	shared := err == nil
	if shared {
		layers = layers[1:]
	} else if errors.Is(err, errors.ErrUnsupported) {
		err = dst.Truncate(memory)
	}
	buffer := make([]byte, window)
	for base := int64(0); base < memory && err == nil; base += window {
		err = errors.Join(ctx.Err(), mergeWindow(dst, layers, base, buffer, shared))
	}
	return err
}

// mergeWindow writes the layers' pages of one window. buffer is zero before and after.
func mergeWindow(dst *os.File, layers []layer, base int64, buffer []byte, overwrite bool) error {
	touched := false
	for _, l := range layers {
		err := l.pages.runs(base, func(from, to int64) error {
			touched = true
			piece := buffer[from-base : to-base]
			_, err := l.ReadAt(piece, from)
			if err == nil && overwrite {
				_, err = dst.WriteAt(piece, from)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	if !touched {
		return nil
	}
	defer clear(buffer)
	if overwrite {
		return nil
	}
	return writeSparse(dst, buffer, base)
}
