// Package treediff compares the file systems of two guests, through their
// agents. The host sees names, attributes and hashes, and never a file system.
package treediff

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"sync"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

const (
	// maxPath is the longest path that Linux will open.
	maxPath = 4095
	// maxListed bounds the entries that a walk holds at once, and so its memory.
	maxListed = 1_000_000
	// maxPieces and maxSummed keep one call to an agent short.
	maxPieces = 512
	maxSummed = 64 << 20
)

// Linux's file types, as they appear in a mode.
const (
	typeMask    = 0o170000
	typeDir     = 0o040000
	typeFile    = 0o100000
	typeSymlink = 0o120000
)

// File is an entry of a directory.
type File agentrpc.Entry

// is reports whether the file exists and has that type.
func (f *File) is(kind uint32) bool { return f != nil && f.Mode&typeMask == kind }

func (f *File) permissions() uint32 { return f.Mode & 0o7777 }

var errMalformed = fault.New(fault.ExecFailed, "the sandbox's agent described its files wrongly")

// list returns a whole directory in name order, if it has at most room entries.
func list(ctx context.Context, agent agentrpc.Caller, dir string, room int) ([]*File, error) {
	var files []*File
	for args := (agentrpc.ScanArgs{Dir: []byte(dir)}); ; {
		page, err := agentrpc.Scan.Call(ctx, agent, args)
		if err != nil {
			return nil, err
		}
		for i, entry := range page.Entries {
			name := string(entry.Name)
			if bytes.Compare(entry.Name, args.After) <= 0 || bytes.ContainsAny(entry.Name, "/\x00") || name == "." || name == ".." ||
				len(name) > 255 || len(entry.Target) > maxPath || entry.Size < 0 {
				return nil, errMalformed
			}
			files, args.After = append(files, (*File)(&page.Entries[i])), entry.Name
		}
		switch {
		case len(files) > room:
			return nil, fault.New(fault.TooLarge, "%s and the directories above it have over %d entries; exclude it or thin it out", Quote(dir), maxListed)
		case !page.More:
			return files, nil
		case len(page.Entries) == 0:
			return nil, errMalformed
		}
	}
}

func sum(ctx context.Context, agent agentrpc.Caller, pieces agentrpc.Pieces) ([]byte, error) {
	_, sums, err := agentrpc.Sum.Exchange(ctx, agent, pieces, nil)
	if err == nil && len(sums) != len(pieces)*sha256.Size {
		err = errMalformed
	}
	return sums, err
}

func read(ctx context.Context, agent agentrpc.Caller, pieces ...agentrpc.Piece) ([]byte, error) {
	var total int64
	for _, piece := range pieces {
		total += piece.Len
	}
	if total == 0 {
		return nil, nil
	}
	_, data, err := agentrpc.Read.Exchange(ctx, agent, pieces, nil)
	if err == nil && int64(len(data)) != total {
		err = errMalformed
	}
	return data, err
}

// both runs fn for side 0 and side 1 at once.
func both[T any](fn func(side int) (T, error)) (results [2]T, _ error) {
	var wg sync.WaitGroup
	var first, second error
	wg.Go(func() { results[0], first = fn(0) })
	results[1], second = fn(1)
	wg.Wait()
	return results, errors.Join(first, second)
}
