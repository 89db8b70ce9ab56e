package treediff

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"path"
	"slices"
	"sort"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
)

// A mark is a digest of what a template's file keeps for as long as a sandbox
// leaves it alone. No guest can set a ctime, and the overlay gives a new one to
// whatever is written, renamed or linked, and to every directory above it.
type mark [markSize]byte

const markSize = 16

func (f *File) mark() mark {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s/%d/%d/%d", f.Name, f.Mode, f.Size, f.Changed))
	return mark(sum[:markSize])
}

// Template knows the files of a template's image, so that those which two
// sandboxes have left alone need not be read. A nil Template knows none.
type Template struct {
	// marks holds, in order, those that one file alone has. A shared mark proves
	// nothing, since renaming a directory moves its files without touching them.
	marks []byte
}

// Survey learns a template from a guest whose own disk is blank.
func Survey(ctx context.Context, blank agentrpc.Caller) (*Template, error) {
	var mu sync.Mutex
	var marks []mark
	for level := []string{"/"}; len(level) > 0; {
		var next []string
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(4) // The agent never waits for the next request.
		room := maxListed - len(marks)
		for _, dir := range level {
			group.Go(func() error {
				files, err := list(ctx, blank, dir, room)
				mu.Lock()
				defer mu.Unlock()
				for _, f := range files {
					marks = append(marks, f.mark())
					if name := path.Join(dir, string(f.Name)); f.is(typeDir) && len(name) <= maxPath {
						next = append(next, name)
					}
				}
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return nil, err
		}
		level = next
	}
	slices.SortFunc(marks, func(a, b mark) int { return bytes.Compare(a[:], b[:]) })
	t := &Template{}
	for i, m := range marks {
		if (i == 0 || marks[i-1] != m) && (i == len(marks)-1 || marks[i+1] != m) {
			t.marks = append(t.marks, m[:]...)
		}
	}
	return t, nil
}

// seal changes with the meaning of a mark, which retires every saved survey.
func seal(marks []byte) []byte {
	sum := sha256.Sum256(append([]byte("marks 1\n"), marks...))
	return sum[:]
}

// Bytes returns what LoadTemplate reads.
func (t *Template) Bytes() []byte { return append(seal(t.marks), t.marks...) }

// LoadTemplate returns nil if saved is empty, damaged or another release's.
func LoadTemplate(saved []byte) *Template {
	if len(saved) < sha256.Size || !bytes.Equal(saved[:sha256.Size], seal(saved[sha256.Size:])) {
		return nil
	}
	return &Template{marks: saved[sha256.Size:]}
}

// same reports whether a and b are one untouched file or directory of the template.
func (t *Template) same(a, b *File) bool {
	if t == nil || a == nil || b == nil {
		return false
	}
	m := a.mark()
	_, known := sort.Find(len(t.marks)/markSize, func(i int) int { return bytes.Compare(m[:], t.marks[i*markSize:][:markSize]) })
	return known && m == b.mark()
}
