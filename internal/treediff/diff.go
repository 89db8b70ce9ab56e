package treediff

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/agentrpc"
)

// The limits on one diff.
const (
	// MaxChanges is the highest Options.Limit.
	MaxChanges     = 100_000
	defaultChanges = 10_000
	// maxNameBytes bounds the paths and link targets, maxPatchBytes the patches,
	// and maxPatched a file that gets one.
	maxNameBytes  = 16 << 20
	maxPatchBytes = 16 << 20
	maxPatched    = agentrpc.MaxData
	timeLimit     = 5 * time.Minute
)

// Options shape a diff.
type Options struct {
	Filter Filter
	// Patch asks for unified patches of text files.
	Patch bool
	// Limit is the most changes to list. Zero means 10,000.
	Limit int
}

// truncation ends a walk that has reached a limit, and says which.
type truncation string

func (t truncation) Error() string { return string(t) }

// Diff lists how To differs from From. At a limit it returns what it has, and says so.
func (p Pair) Diff(ctx context.Context, opts Options) (api.Diff, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeLimit, truncation(fmt.Sprintf("the comparison took over %v; narrow it with paths or exclusions", timeLimit)))
	defer cancel()
	result := api.Diff{Changes: []api.Change{}}
	truncate := func(why string) { result.Truncated, result.TruncatedReason = true, why }
	var nameBytes, patchBytes int
	w := &walk{Pair: p, filter: opts.Filter}
	w.tooDeep = func(path string) {
		truncate(fmt.Sprintf("paths of over %d bytes were not compared, such as %.100s...", maxPath, Quote(path)))
	}
	w.visit = func(c *change) (err error) {
		out := describe(c)
		nameBytes += len(out.Path) + len(out.From.Target) + len(out.To.Target)
		if limit := cmp.Or(opts.Limit, defaultChanges); len(result.Changes) == limit {
			return truncation(fmt.Sprintf("there are over %d changes; narrow the diff with paths or exclusions, or raise its limit", limit))
		} else if nameBytes > maxNameBytes {
			return truncation(fmt.Sprintf("the changes have over %d MiB of names; narrow the diff with paths or exclusions", maxNameBytes>>20))
		}
		if opts.Patch && patchBytes <= maxPatchBytes {
			if out.Patch, out.PatchOmitted, err = p.patch(ctx, c); err != nil {
				return err
			}
			patchBytes += len(out.Patch)
		}
		if patchBytes > maxPatchBytes && patchable(c) {
			out.Patch, out.PatchOmitted = "", api.PatchOmittedLimit
			truncate(fmt.Sprintf("the patches pass %d MiB, so the later files have none; narrow the diff with paths or exclusions", maxPatchBytes>>20))
		}
		result.Changes = append(result.Changes, out)
		return nil
	}
	err := w.run(ctx)
	if why, ok := errors.AsType[truncation](err); ok {
		truncate(string(why))
		return result, nil
	}
	for _, path := range opts.Filter.paths {
		if !slices.Contains(w.matched, path) {
			result.UnmatchedPaths = append(result.UnmatchedPaths, path)
		}
	}
	return result, err
}

func describe(c *change) api.Change {
	out := api.Change{Path: Quote(c.path), From: c.from.describe(), To: c.to.describe()}
	switch {
	case c.from == nil:
		out.Kind = api.ChangeKindAdded
	case c.to == nil:
		out.Kind = api.ChangeKindRemoved
	default:
		out.Kind, out.Aspects = api.ChangeKindChanged, c.aspects()
	}
	return out
}

func (f *File) describe() api.FileState {
	if f == nil {
		return api.FileState{}
	}
	kind := map[uint32]string{typeFile: "file", typeDir: "directory", typeSymlink: "symlink"}[f.Mode&typeMask]
	return api.FileState{
		Type: cmp.Or(kind, "other"), Size: f.Size, Mode: fmt.Sprintf("%04o", f.permissions()),
		UID: int(f.UID), GID: int(f.GID), Target: Quote(string(f.Target)),
	}
}
