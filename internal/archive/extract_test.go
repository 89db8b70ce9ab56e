package archive

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// FuzzExtractTar builds each archive from lines of "type name target", since
// random bytes seldom pass a header's checksum, and cuts off its last bytes.
func FuzzExtractTar(f *testing.F) {
	for _, seed := range []string{
		"5 d\n0 d/f\n1 h d/f\n1 h d/f\n2 l d", "0 ../victim", "2 l ..\n0 l/victim", "2 l ../victim\n0 l", "2 l ..\n5 l",
		"1 h ../victim", "2 l ../victim\n1 h l\n0 h", "2 l .\n2 l/m ..\n0 m/new", "6 fifo\n3 device", "5 d\n0 d",
	} {
		f.Add(seed, uint16(0))
		f.Add(seed, uint16(1535))
	}
	f.Fuzz(func(t *testing.T, script string, cut uint16) {
		var packed bytes.Buffer
		tw := tar.NewWriter(&packed)
		for line := range strings.Lines(script) {
			if fields := append(strings.Fields(line), "", "", ""); fields[0] != "" {
				header := &tar.Header{Typeflag: fields[0][0], Name: fields[1], Linkname: fields[2], Mode: 0o6755, Size: 4}
				if tw.WriteHeader(header) == nil {
					_, _ = tw.Write([]byte("data"))
				}
			}
		}
		_ = tw.Close()
		outer := t.TempDir()
		dir, victim := filepath.Join(outer, "target"), filepath.Join(outer, "victim")
		if os.Mkdir(dir, 0o755) != nil || os.WriteFile(victim, []byte("untouched"), 0o600) != nil {
			t.Fatal("cannot prepare the directory")
		}
		outside := func() (state string) {
			for _, path := range []string{outer, victim} {
				var st syscall.Stat_t
				err := syscall.Lstat(path, &st)
				state += fmt.Sprintln(st.Ino, st.Mode, st.Nlink, st.Size, err)
			}
			entries, _ := os.ReadDir(outer)
			return state + fmt.Sprint(entries)
		}
		before := outside()
		_ = ExtractTar(bytes.NewReader(packed.Bytes()[:max(0, packed.Len()-int(cut))]), dir)
		if after := outside(); after != before {
			t.Fatalf("outside the target,\n%s\nbecame\n%s", before, after)
		}
		_ = walk(dir, func(name, _ string, info fs.FileInfo) error {
			stray := strings.HasPrefix(info.Name(), TempPrefix) && !strings.Contains(script, TempPrefix)
			if stray || info.Mode()&^(fs.ModePerm|fs.ModeDir|fs.ModeSymlink) != 0 || (info.Mode().IsRegular() && info.Size() != 4) {
				t.Errorf("%s was left, with mode %v and %d bytes", name, info.Mode(), info.Size())
			}
			return nil
		})
	})
}
