package treediff

import (
	"bytes"
	"context"
	"crypto/sha256"
	"path"
	"slices"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
)

// Pair is two guests in which nothing runs.
type Pair struct {
	From, To agentrpc.Caller
	// Template must be nil unless it is that of both.
	Template *Template
}

func (p Pair) agent(side int) agentrpc.Caller { return [2]agentrpc.Caller{p.From, p.To}[side] }

// A change is one path, as it is on each side. A nil file is absent.
type change struct {
	path     string
	from, to *File
	// content is set for two regular files that hold different bytes.
	content bool
}

// aspects lists the ways in which a file that is on both sides differs.
func (c *change) aspects() (aspects []string) {
	from, to := c.from, c.to
	if from.Mode&typeMask != to.Mode&typeMask {
		return []string{"type"}
	}
	note := func(aspect string, differs bool) {
		if differs {
			aspects = append(aspects, aspect)
		}
	}
	note("content", c.content)
	note("target", !bytes.Equal(from.Target, to.Target))
	note("mode", from.Mode != to.Mode)
	note("owner", from.UID != to.UID || from.GID != to.GID)
	return aspects
}

func (c *change) differs() bool { return c.from == nil || c.to == nil || c.aspects() != nil }

// A walk visits the changes between two trees, each directory before its
// contents and otherwise in name order.
type walk struct {
	Pair
	filter Filter
	visit  func(*change) error
	// tooDeep is told of a path that is too long to open.
	tooDeep func(path string)
	// forPacking visits a removed directory and not what was in it, and visits
	// every name of a file that has several and is not the template's.
	forPacking bool

	// matched holds the filter's paths that exist on either side.
	matched []string
	listed  int
}

func (w *walk) run(ctx context.Context) error { return w.dir(ctx, "/", [2]bool{true, true}) }

func (w *walk) dir(ctx context.Context, dir string, present [2]bool) error {
	sides, err := both(func(side int) ([]*File, error) {
		if !present[side] {
			return nil, nil
		}
		return list(ctx, w.agent(side), dir, maxListed-w.listed)
	})
	if err != nil {
		return err
	}
	held := max(len(sides[0]), len(sides[1]))
	w.listed += held
	defer func() { w.listed -= held }()

	changes := slices.DeleteFunc(merge(dir, sides[0], sides[1]), w.passOver)
	if err := w.compareContents(ctx, changes); err != nil {
		return err
	}
	for _, c := range changes {
		linked := w.forPacking && c.to != nil && c.to.Inode != 0 && (c.from == nil || c.from.mark() != c.to.mark())
		if w.filter.chooses(c.path) && (linked || c.differs()) {
			if err := w.visit(c); err != nil {
				return err
			}
		}
		if present := [2]bool{c.from.is(typeDir), c.to.is(typeDir)}; present[1] || (present[0] && !w.forPacking) {
			if err := w.dir(ctx, c.path, present); err != nil {
				return err
			}
		}
	}
	return nil
}

// merge pairs the entries of two sorted directories by name.
func merge(dir string, from, to []*File) (changes []*change) {
	for len(from)+len(to) > 0 {
		order := len(to) - len(from)
		if len(from) > 0 && len(to) > 0 {
			order = bytes.Compare(from[0].Name, to[0].Name)
		}
		var name []byte
		c := &change{}
		if order <= 0 {
			name, c.from, from = from[0].Name, from[0], from[1:]
		}
		if order >= 0 {
			name, c.to, to = to[0].Name, to[0], to[1:]
		}
		c.path = path.Join(dir, string(name))
		changes = append(changes, c)
	}
	return changes
}

// passOver reports whether nothing at or under a path needs a look.
func (w *walk) passOver(c *change) bool {
	if slices.Contains(w.filter.paths, c.path) {
		w.matched = append(w.matched, c.path)
	}
	switch {
	case w.filter.excluded(c.path):
		return true
	case w.filter.leadsOn(c.path):
		return false
	case !w.filter.chooses(c.path), w.Template.same(c.from, c.to):
		return true
	case len(c.path) > maxPath:
		w.tooDeep(c.path)
		return true
	}
	return false
}

// compareContents decides which regular files differ. Times count for nothing:
// any two of one size are hashed, in batches, up to their first difference.
func (w *walk) compareContents(ctx context.Context, changes []*change) error {
	var pieces agentrpc.Pieces
	var owners []*change
	var size int64
	flush := func() error {
		if len(pieces) == 0 {
			return nil
		}
		sums, err := both(func(side int) ([]byte, error) { return sum(ctx, w.agent(side), pieces) })
		if err != nil {
			return err
		}
		for i, c := range owners {
			at := i * sha256.Size
			c.content = c.content || !bytes.Equal(sums[0][at:at+sha256.Size], sums[1][at:at+sha256.Size])
		}
		pieces, owners, size = nil, nil, 0
		return nil
	}
	for _, c := range changes {
		if !c.from.is(typeFile) || !c.to.is(typeFile) || !w.filter.chooses(c.path) {
			continue
		}
		c.content = c.from.Size != c.to.Size
		for at := int64(0); at < c.to.Size && !c.content; {
			piece := agentrpc.Piece{Path: []byte(c.path), Offset: at, Len: min(c.to.Size-at, maxSummed-size)}
			pieces, owners, size, at = append(pieces, piece), append(owners, c), size+piece.Len, at+piece.Len
			if len(pieces) == maxPieces || size == maxSummed {
				if err := flush(); err != nil {
					return err
				}
			}
		}
	}
	return flush()
}
