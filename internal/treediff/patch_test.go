package treediff

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"
)

func TestQuoteIsTextAndReversible(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		name := string(rapid.SliceOf(rapid.Byte()).Draw(t, "name"))
		quoted := Quote(name)
		if !utf8.ValidString(quoted) || strings.ContainsAny(quoted, "\x00\n\r\x1b") {
			t.Fatalf("%q is not plain text", quoted)
		}
		if strings.HasPrefix(quoted, `"`) {
			quoted, _ = strconv.Unquote(quoted)
		}
		if quoted != name {
			t.Fatalf("%q came back as %q", name, quoted)
		}
	})
}

func drawBlob(t *rapid.T, label string) blob {
	b := blob{mode: rapid.SampledFrom([]string{"", "100644", "100644", "100755", "120000"}).Draw(t, label+" mode")}
	switch b.mode {
	case "":
	case "120000":
		b.text = rapid.SampledFrom([]string{"here", "there"}).Draw(t, label+" target")
	default:
		pieces := []string{"a\n", "b\n", "\n", "é", "-- a/x\n", "crlf\r\n", "1\n2\n3\n4\n5\n6\n7\n8\n"}
		b.text = strings.Join(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, 12).Draw(t, label+" text"), "")
	}
	return b
}

func writeBlob(file string, b blob) error {
	switch b.mode {
	case "":
		return nil
	case "120000":
		return os.Symlink(b.text, file)
	case "100755":
		return os.WriteFile(file, []byte(b.text), 0o755)
	}
	return os.WriteFile(file, []byte(b.text), 0o644)
}

func readBlob(file string) blob {
	info, err := os.Lstat(file)
	if err != nil {
		return blob{}
	}
	if target, err := os.Readlink(file); err == nil {
		return blob{"120000", target}
	}
	text, _ := os.ReadFile(file)
	return blob{gitMode(&File{Mode: typeFile | uint32(info.Mode().Perm())}), string(text)}
}

func TestToolsApplyPatches(t *testing.T) {
	for _, tool := range [][]string{{"git", "apply"}, {"patch", "-p1", "--binary", "--batch"}} {
		t.Run(tool[0], func(t *testing.T) {
			if _, err := exec.LookPath(tool[0]); err != nil {
				t.Skipf("%s is not installed", tool[0])
			}
			scratch := t.TempDir()
			rapid.Check(t, func(t *rapid.T) {
				name := rapid.SampledFrom([]string{"plain", "two words", "é", "odd\xff\n\"\\"}).Draw(t, "name")
				from, to := drawBlob(t, "from"), drawBlob(t, "to")
				if from == to {
					t.Skip("no change")
				}
				patch, err := unified("/"+name, from, to)
				if err != nil {
					t.Fatal(err)
				}
				dir, _ := os.MkdirTemp(scratch, "")
				if err := writeBlob(filepath.Join(dir, name), from); err != nil {
					t.Fatal(err)
				}
				cmd := exec.Command(tool[0], tool[1:]...)
				cmd.Dir, cmd.Stdin = dir, strings.NewReader("# a comment\n"+patch+"# another\n")
				cmd.Env = append(os.Environ(), "GIT_CEILING_DIRECTORIES="+scratch)
				out, err := cmd.CombinedOutput()
				if got := readBlob(filepath.Join(dir, name)); err != nil || got != to {
					t.Fatalf("%v: %s\ngot %q from\n%s", err, out, got, patch)
				}
			})
		})
	}
}

func TestExcludes(t *testing.T) {
	for _, c := range []struct {
		pattern, file string
		want          bool
	}{
		{"node_modules", "/a/b/node_modules", true},
		{"node_modules/", "/node_modules", true},
		{"**/node_modules/**", "/a/node_modules", true},
		{"node_modules", "/a/my_node_modules", false},
		{"*.pyc", "/a/b.pyc", true},
		{".git/objects", "/a/.git/objects", true},
		{"a/b/c", "/b/c", false},
		{"/var/log", "/var/log", true},
		{"/var/log", "/a/var/log", false},
	} {
		f, err := NewFilter(nil, []string{c.pattern})
		if err != nil || f.excluded(c.file) != c.want {
			t.Errorf("%s against %s: want %v; error %v", c.pattern, c.file, c.want, err)
		}
	}
}
