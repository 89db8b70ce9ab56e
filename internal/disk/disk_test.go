package disk

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/sparse"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func e2fs(t *testing.T, tool string, args ...string) []byte {
	t.Helper()
	out, err := exec.Command(Tool(tool), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %v: %v\n%s", tool, args, err, out)
	}
	return out
}

func TestBlankDisksAreSoundAndSmall(t *testing.T) {
	for _, mib := range []int64{1024, 4097, 1 << 20} {
		path := filepath.Join(t.TempDir(), "disk.img")
		must(t, Create(path, mib<<20))
		e2fs(t, "e2fsck", "-fn", path)
		const features = "has_journal ext_attr dir_index sparse_super2 filetype extent 64bit flex_bg sparse_super large_file huge_file dir_nlink extra_isize metadata_csum\n"
		if header := e2fs(t, "dumpe2fs", "-h", path); !bytes.Contains(header, []byte(features)) {
			t.Fatalf("the format has changed:\n%s", header)
		}
		if size, err := sparse.Allocated(path); err != nil || size > 4<<20 {
			t.Fatalf("a blank disk of %d MiB takes %d bytes, %v", mib, size, err)
		}
	}
}

func TestCloneOfAMountedDisk(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("mounting needs root")
	}
	dir := t.TempDir()
	in := func(name string) string { return filepath.Join(dir, name) }
	must(t, Create(in("base"), 1<<30))
	must(t, Create(in("disk"), 1<<30))
	base, err := OpenBase(in("base"), in("mnt"))
	must(t, err)
	defer base.Close()
	var volume *Volume
	var root *os.Root
	must(t, Isolated(func() (err error) {
		var merged string
		if volume, merged, err = Mount(in("disk"), base, in("mnt")); err == nil {
			root, err = os.OpenRoot(merged)
		}
		return err
	}))
	must(t, root.WriteFile("unsynced", []byte("kept"), 0o644))

	source, err := os.Open(in("disk"))
	must(t, err)
	defer source.Close()
	if unix.Flock(int(source.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
		t.Fatal("a mounted disk could be mounted again")
	}
	if spare := spareJournal(source); spare.Length > 0 {
		t.Fatal("a journal in use counts as spare")
	}
	clone, err := os.Create(in("clone"))
	must(t, err)
	defer clone.Close()
	must(t, volume.HoldWrites())
	err = Clone(clone, source)
	must(t, volume.ReleaseWrites())
	must(t, err)

	must(t, volume.Squeeze(true))
	if err := root.WriteFile("refused", make([]byte, 1<<20), 0o644); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("a write to a squeezed disk: %v", err)
	}
	must(t, volume.Squeeze(false))
	must(t, root.WriteFile("refused", make([]byte, 4096), 0o644))
	must(t, root.Close())
	must(t, volume.Close())
	must(t, Rest(in("disk")))

	for _, name := range []string{"disk", "clone"} {
		e2fs(t, "e2fsck", "-fn", in(name))
		if out := e2fs(t, "debugfs", "-R", "cat upper/unsynced", in(name)); !bytes.HasSuffix(out, []byte("kept")) {
			t.Fatalf("the %s holds %q", name, out)
		}
	}
	if size, err := sparse.Allocated(in("disk")); err != nil || size > 4<<20 {
		t.Fatalf("a disk at rest takes %d bytes, %v", size, err)
	}
}
