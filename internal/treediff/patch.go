package treediff

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/aymanbagabas/go-udiff"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/agentrpc"
)

// Quote returns a name as it is if it is printable text, and otherwise in double
// quotes with C escapes, as git and Go's strconv.Unquote read them.
func Quote(name string) string {
	if utf8.ValidString(name) && !strings.ContainsFunc(name, func(r rune) bool { return r == '"' || r == '\\' || !unicode.IsPrint(r) }) {
		return name
	}
	return escape(name)
}

func escape(name string) string {
	out := []byte{'"'}
	for _, b := range []byte(name) {
		if i := strings.IndexByte("\"\\\n\t", b); i >= 0 {
			out = append(out, '\\', `"\nt`[i])
		} else if b < ' ' || b > '~' {
			out = fmt.Appendf(out, `\%03o`, b)
		} else {
			out = append(out, b)
		}
	}
	return string(append(out, '"'))
}

// A blob is one side of a patch. Its mode is git's, and empty for what git
// does not track.
type blob struct{ mode, text string }

func gitMode(f *File) string {
	switch {
	case f.is(typeSymlink):
		return "120000"
	case !f.is(typeFile):
		return ""
	case f.Mode&0o100 != 0:
		return "100755"
	}
	return "100644"
}

// patchable reports whether git would see the change.
func patchable(c *change) bool {
	return gitMode(c.from) != gitMode(c.to) || c.content || (c.from.is(typeSymlink) && !bytes.Equal(c.from.Target, c.to.Target))
}

// patch returns a change in git's format, or why it has none that it should have.
func (p Pair) patch(ctx context.Context, c *change) (string, api.PatchOmitted, error) {
	if !patchable(c) {
		return "", "", nil
	}
	files := [2]*File{c.from, c.to}
	modeOnly := c.from.is(typeFile) && c.to.is(typeFile) && !c.content
	for _, f := range files {
		if !modeOnly && f.is(typeFile) && f.Size > maxPatched {
			return "", api.PatchOmittedLarge, nil
		}
	}
	blobs, err := both(func(side int) (b blob, err error) {
		var data []byte
		if f := files[side]; f.is(typeSymlink) {
			data = f.Target
		} else if f.is(typeFile) && !modeOnly {
			data, err = read(ctx, p.agent(side), agentrpc.Piece{Path: []byte(c.path), Len: f.Size})
		}
		return blob{gitMode(files[side]), string(data)}, err
	})
	if err != nil {
		return "", "", err
	}
	for _, b := range blobs {
		if !utf8.ValidString(b.text) || strings.ContainsRune(b.text, 0) {
			return "", api.PatchOmittedBinary, nil
		}
	}
	patch, err := unified(c.path, blobs[0], blobs[1])
	return patch, "", err
}

func unified(path string, from, to blob) (string, error) {
	if from.mode != "" && to.mode != "" && from.mode[:3] != to.mode[:3] {
		// To git, a file that becomes a link is one removed and one added.
		removed, err := unified(path, from, blob{})
		if err != nil {
			return "", err
		}
		added, err := unified(path, blob{}, to)
		return removed + added, err
	}
	a, b := "a"+path, "b"+path
	// Unless it is quoted, patch ends a name at a space.
	if Quote(path) != path || strings.Contains(path, " ") {
		a, b = escape(a), escape(b)
	}
	header := fmt.Sprintf("diff --git %s %s\n", a, b)
	switch {
	case from.mode == "":
		a, header = "/dev/null", header+"new file mode "+to.mode+"\n"
	case to.mode == "":
		b, header = "/dev/null", header+"deleted file mode "+from.mode+"\n"
		if from.text == "" {
			// Only git's hash of the empty file tells patch that this is no reversed creation.
			header += "index e69de29..0000000\n"
		}
	case from.mode != to.mode:
		header += "old mode " + from.mode + "\nnew mode " + to.mode + "\n"
	case from.mode == "120000":
		// Only this line tells patch that the file is a link. It ignores the hashes.
		header += "index 1111111..2222222 120000\n"
	}
	hunks, err := udiff.ToUnified(a, b, from.text, udiff.Lines(from.text, to.text), udiff.DefaultContextLines)
	return header + hunks, err
}
