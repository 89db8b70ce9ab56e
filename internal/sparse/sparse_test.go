package sparse

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"pgregory.net/rapid"
)

func must(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// create makes a file of the given size with random bytes in each extent.
func create(t rapid.TB, path string, size int64, extents ...Extent) *os.File {
	f, err := os.Create(path)
	must(t, err)
	for _, e := range extents {
		_, err := io.CopyN(io.NewOffsetWriter(f, e.Offset), rand.NewChaCha8([32]byte{byte(e.Length)}), e.Length)
		must(t, err)
	}
	must(t, f.Truncate(size))
	return f
}

func same(t rapid.TB, a, b *os.File) {
	t.Helper()
	x, err := os.ReadFile(a.Name())
	must(t, err)
	y, err := os.ReadFile(b.Name())
	must(t, err)
	if !bytes.Equal(x, y) {
		t.Fatalf("%s (%d bytes) differs from %s (%d bytes)", a.Name(), len(x), b.Name(), len(y))
	}
}

func checkClone(t *testing.T, from, to string) {
	rapid.Check(t, func(t *rapid.T) {
		file := func(path string) *os.File {
			extents := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Extent {
				return Extent{rapid.Int64Range(0, 1<<18).Draw(t, "offset"), rapid.Int64Range(1, 20000).Draw(t, "length")}
			}), 0, 5).Draw(t, "extents")
			return create(t, path, rapid.Int64Range(0, 1<<18).Draw(t, "size"), extents...)
		}
		src, dst := file(filepath.Join(from, "src")), file(filepath.Join(to, "dst"))
		defer src.Close()
		defer dst.Close()
		defer os.Remove(src.Name())
		defer os.Remove(dst.Name())
		must(t, rapid.SampledFrom([]func(dst, src *os.File) error{Copy, Clone}).Draw(t, "op")(dst, src))
		same(t, dst, src)
	})

	want := []Extent{{1 << 20, 4096}, {4 << 20, stride + 8192}}
	src, dst := create(t, filepath.Join(from, "big"), 32<<20, want...), create(t, filepath.Join(to, "copy"), 0)
	defer src.Close()
	defer dst.Close()
	must(t, Copy(dst, src))
	var got []Extent
	for e, err := range Extents(dst) {
		must(t, err)
		got = append(got, e)
	}
	if !slices.Equal(got, want) {
		t.Errorf("the copy has extents %v, want %v", got, want)
	}
	same(t, dst, src)
}

// TestFileSystems runs itself again in a mount namespace of its own, so that
// its mounts and loop devices go when that process does.
func TestFileSystems(t *testing.T) {
	root := os.Getenv("SPARSE_TEST_ROOT")
	if root == "" {
		if _, err := os.Stat("/dev/loop-control"); err != nil || os.Geteuid() != 0 {
			t.Skip("loop mounts need root and /dev/loop-control")
		}
		if _, err := exec.LookPath("mkfs.xfs"); err != nil {
			t.Skip("mkfs.xfs is not installed")
		}
		cmd := exec.Command(os.Args[0], "-test.run=^TestFileSystems$")
		cmd.Env = append(os.Environ(), "SPARSE_TEST_ROOT="+t.TempDir())
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	ext4, xfs := filepath.Join(root, "ext4"), filepath.Join(root, "xfs")
	for dir, mkfs := range map[string][]string{ext4: {"mkfs.ext4", "-b", "4096"}, xfs: {"mkfs.xfs", "-m", "reflink=1"}} {
		must(t, create(t, dir+".img", 320<<20).Close())
		must(t, os.Mkdir(dir, 0o700))
		for _, args := range [][]string{append(mkfs, dir+".img"), {"mount", "-o", "loop", dir + ".img", dir}} {
			if out, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
				t.Fatalf("%v: %v\n%s", args, err, out)
			}
		}
	}
	if CanReflink(ext4) || !CanReflink(xfs) {
		t.Errorf("CanReflink is %v on ext4 and %v on XFS", CanReflink(ext4), CanReflink(xfs))
	}
	for _, dirs := range [][2]string{{ext4, ext4}, {xfs, xfs}, {ext4, xfs}, {xfs, ext4}} {
		from, to := dirs[0], dirs[1]
		t.Run(filepath.Base(from)+" to "+filepath.Base(to), func(t *testing.T) {
			checkClone(t, from, to)
			err := Reflink(create(t, to+"/b", 0), create(t, from+"/a", 5000, Extent{0, 5000}))
			if works := from == xfs && to == xfs; works && err != nil || !works && !errors.Is(err, errors.ErrUnsupported) {
				t.Errorf("Reflink: %v", err)
			}
		})
	}
	t.Run("full disk", func(t *testing.T) {
		full := t.TempDir()
		must(t, syscall.Mount("tmpfs", full, "tmpfs", 0, "size=64k"))
		defer func() { must(t, syscall.Unmount(full, syscall.MNT_DETACH)) }()
		if err := Clone(create(t, full+"/b", 0), create(t, ext4+"/a", 1<<20, Extent{0, 1 << 20})); !errors.Is(err, syscall.ENOSPC) {
			t.Errorf("Clone: %v, want ENOSPC", err)
		}
	})
}

func TestClone(t *testing.T) { checkClone(t, t.TempDir(), t.TempDir()) }

func TestCloneOntoItselfLosesNothing(t *testing.T) {
	f := create(t, filepath.Join(t.TempDir(), "f"), 10, Extent{0, 10})
	defer f.Close()
	if Clone(f, f) == nil || Copy(f, f) == nil {
		t.Error("a file was copied onto itself")
	}
	if data, _ := os.ReadFile(f.Name()); len(data) != 10 {
		t.Errorf("%d of 10 bytes are left", len(data))
	}
}

func TestAllocated(t *testing.T) {
	dir := t.TempDir()
	must(t, create(t, dir+"/f", 1<<30, Extent{1 << 20, 1 << 20}).Close())
	must(t, os.Link(dir+"/f", dir+"/link"))
	for _, path := range []string{dir, dir + "/f"} {
		if n, err := Allocated(path); err != nil || n < 1<<20 || n >= 2<<20 {
			t.Errorf("Allocated(%s) = %d, %v; want about 1 MiB", path, n, err)
		}
	}
	if _, err := Allocated(dir + "/absent"); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a missing path gives %v", err)
	}
}
