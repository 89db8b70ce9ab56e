package store

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
)

// golden returns the bundles of testdata/v1. That store stands for the ones
// that users have: never write it again. A new format gets a new directory.
func golden() map[string]files {
	page := func(n int) []byte { return bytes.Repeat(fmt.Appendf(nil, "page %02d\n", n), pageSize/8) }
	hole := make([]byte, 2*pageSize)
	disk := bytes.Join([][]byte{page(1), hole, page(2), []byte("tail")}, nil)
	return map[string]files{
		"snapshots/one": {"disk": disk, "empty": {}, "mem": bytes.Join([][]byte{page(3), page(4), page(5), hole}, nil)},
		"snapshots/two": {"disk": disk, "mem": bytes.Join([][]byte{page(6), page(5), page(3), page(4), page(3)}, nil)},
	}
}

func TestReadsVersion1(t *testing.T) {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("testdata/v1")))
	key, err := LoadKey("testdata/v1.hex")
	check(t, err)
	s := open(t, dir, key)
	check(t, s.Probe(ctx))
	for name, want := range golden() {
		expect(t, s, name, want)
	}
	if stats, err := s.Verify(ctx, nil); err != nil || stats.Bundles != 2 || stats.Chunks != 3 || stats.Problems != 0 {
		t.Errorf("Verify = %+v, %v", stats, err)
	}
	// New data must go on sharing chunks with old.
	put(t, s, "again", golden()["snapshots/one"])
	if got, want := chunksOf(t, s, "again", "mem"), chunksOf(t, s, "snapshots/one", "mem"); !reflect.DeepEqual(got, want) {
		t.Errorf("the same data is now in %v, not %v", got, want)
	}
}

func FuzzParseManifest(f *testing.F) {
	for _, name := range []string{"disk", "..", "a/b"} {
		f.Add((&manifest{[]*file{{name, 0o600, 9*pageSize + 1, []*chunk{{chunkID{1}, 4, []run{{0, 2, 2}, {7, 0, 3}}}}}}}).encode())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := parseManifest(data)
		if err != nil {
			return
		}
		for _, f := range m.files {
			if !filepath.IsLocal(f.name) || filepath.Base(f.name) != f.name || f.mode&^fs.ModePerm != 0 {
				t.Errorf("accepted %q with mode %v", f.name, f.mode)
			}
			for _, c := range f.chunks {
				for _, r := range c.runs {
					if offset, length := f.span(r); length <= 0 || offset+length > f.size || int(r.from+r.count) > c.pages {
						t.Errorf("accepted %+v of %d pages in %d bytes", r, c.pages, f.size)
					}
				}
			}
		}
		if again, err := parseManifest(m.encode()); err != nil || !reflect.DeepEqual(again, m) {
			t.Errorf("the manifest does not survive encoding (%v)", err)
		}
	})
}

func TestKeyFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "keys", "store")
	if _, err := LoadKey(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("LoadKey without a file: %v", err)
	}
	var keys [4]Key
	var wg sync.WaitGroup
	for i := range keys {
		wg.Go(func() { keys[i], _ = LoadOrCreateKey(path) })
	}
	wg.Wait()
	key, err := LoadKey(path)
	if err != nil || keys != [4]Key{key, key, key, key} {
		t.Fatalf("racing creators got different keys (%v)", err)
	}
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 {
		t.Errorf("the file is %v, %v", info, err)
	}
	digits := fmt.Sprintf("%X", key[:])
	if shown := fmt.Sprintf("%v %x", key, key); shown != "[store key] [store key]" {
		t.Errorf("a key prints as %s", shown)
	}
	writeFile(t, path, []byte("\ufeff "+digits[:32]+" "+digits[32:]+"\r\n"))
	if got, err := LoadKey(path); err != nil || got != key {
		t.Errorf("an edited file gives another key (%v)", err)
	}
	for _, text := range []string{"", digits[2:], digits + "00", "x" + digits[1:]} {
		writeFile(t, path, []byte(text))
		_, err := LoadOrCreateKey(path)
		if left, _ := os.ReadFile(path); err == nil || strings.Contains(err.Error(), digits[2:20]) || string(left) != text {
			t.Errorf("a file of %d bytes gives %v", len(text), err)
		}
	}
}
