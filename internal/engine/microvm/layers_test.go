package microvm

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

const testMemory = 2 * window

// Each layer is stored as a copy would store it, with its zeros as holes.
func TestMergeIsTheLatestMemory(t *testing.T) {
	parent := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(parent, "")
		must(t, err)
		defer os.RemoveAll(dir)
		want := make([]byte, testMemory)
		names := layerNames(rapid.IntRange(2, 5).Draw(t, "layers"))
		for i, name := range names {
			changes, pages := make([]byte, testMemory), newPageSet(testMemory)
			for range rapid.IntRange(0, 6).Draw(t, "runs") {
				first := rapid.IntRange(0, testMemory/pageSize-1).Draw(t, "first")
				last := min(first+rapid.IntRange(1, 300).Draw(t, "pages"), testMemory/pageSize)
				content := bytes.Repeat([]byte{rapid.SampledFrom([]byte{0, byte(i + 1)}).Draw(t, "content")}, pageSize)
				for at := first * pageSize; at < last*pageSize; at += pageSize {
					pages.add(int64(at))
					copy(changes[at:], content)
					copy(want[at:], content)
				}
			}
			f, err := os.Create(filepath.Join(dir, name))
			must(t, err)
			must(t, f.Truncate(testMemory), writeSparse(f, changes, 0), f.Close(), writePages(f.Name(), pages, testMemory))
		}
		must(t, merge(t.Context(), dir, names, flatFile, testMemory))
		if got, err := os.ReadFile(filepath.Join(dir, flatFile)); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("the merged memory differs: %v", err)
		}
	})
}

func must(t interface{ Fatal(...any) }, errs ...error) {
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

func TestOnlyWrittenPagesAreCopied(t *testing.T) {
	base, layer := filepath.Join(t.TempDir(), "base"), filepath.Join(t.TempDir(), "layer")
	must(t, os.WriteFile(base, bytes.Repeat([]byte{7}, testMemory), 0o600), os.WriteFile(layer, nil, 0o600))
	f, err := os.Open(base)
	must(t, err)
	defer f.Close()
	memory, err := unix.Mmap(int(f.Fd()), 0, testMemory, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	must(t, err)
	defer unix.Munmap(memory) //nolint:errcheck // It is the mapping just made.
	memory[300*pageSize+1] = memory[9*pageSize] + 1

	pages, err := copyOwnPages(t.Context(), os.Getpid(), int64(uintptr(unsafe.Pointer(&memory[0]))), testMemory, layer)
	must(t, err)
	want := newPageSet(testMemory)
	want.add(300 * pageSize)
	if copied, _ := os.ReadFile(layer); !bytes.Equal(pages, want) || !bytes.Equal(copied[300*pageSize:][:3], []byte{7, 8, 7}) {
		t.Errorf("it copied the pages %x", pages)
	}
}
