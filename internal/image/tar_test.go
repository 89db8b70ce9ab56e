package image

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/torpor-sandbox/torpor/internal/fault"
)

type entry struct {
	tar.Header
	content string
}

func file(name, content string) entry {
	return entry{tar.Header{Name: name, Typeflag: tar.TypeReg, Mode: 0o644, Size: int64(len(content))}, content}
}

func special(kind byte, name, target string) entry {
	return entry{Header: tar.Header{Name: name, Typeflag: kind, Mode: 0o755, Linkname: target}}
}

// archive returns a tar. An entry with less content than its size ends it.
func archive(entries ...entry) []byte {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, e := range entries {
		e.Format = tar.FormatPAX
		if err := w.WriteHeader(&e.Header); err != nil {
			panic(err)
		}
		_, _ = io.WriteString(w, e.content)
	}
	_ = w.Close()
	return b.Bytes()
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func tempFile(t testing.TB) *os.File {
	f, err := os.Create(filepath.Join(t.TempDir(), "image"))
	must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func needFsck(t testing.TB) {
	if _, err := exec.LookPath("e2fsck"); err != nil {
		t.Skip("needs e2fsck")
	}
}

func fsck(path string) error {
	if out, err := exec.Command("e2fsck", "-fn", path).CombinedOutput(); err != nil || bytes.Contains(out, []byte("? no")) {
		return errors.Join(err, fmt.Errorf("e2fsck: %s", out))
	}
	return nil
}

func needNamespaces(t *testing.T) {
	if out, err := exec.Command("unshare", "--mount", "--pid", "--fork", "true").CombinedOutput(); err != nil {
		t.Skipf("needs root and unshare, to make namespaces: %v %s", err, out)
	}
}

// mount moves the test's goroutine to a mount namespace of its own, on a thread
// that ends with it, and mounts the image there.
func mount(t *testing.T, image string) string {
	t.Helper()
	needNamespaces(t)
	runtime.LockOSThread()
	must(t, unix.Unshare(unix.CLONE_NEWNS))
	must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	dir := t.TempDir()
	if out, err := exec.Command("mount", "-t", "ext4", "-o", "loop,ro,nosuid,nodev", image, dir).CombinedOutput(); err != nil {
		t.Fatalf("mount: %v: %s", err, out)
	}
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func TestFromTarAsTheKernelSeesIt(t *testing.T) {
	needFsck(t)
	netRaw := "\x01\x00\x00\x02\x00\x20" + strings.Repeat("\x00", 14)
	mtime := time.Unix(1_700_000_000, 123_456_789)
	longTarget := strings.Repeat("far/", 1000) + "away"

	tool := file("./bin/tool", "code")
	tool.Mode, tool.Uid, tool.Gid, tool.ModTime = 0o6750, 100_000, 42, mtime
	tool.PAXRecords = map[string]string{capabilityRecord: netRaw, "SCHILY.xattr.trusted.overlay.metacopy": "y"}
	tmp := special(tar.TypeDir, "tmp/", "")
	tmp.Mode = 0o1777
	tmp.PAXRecords = map[string]string{"SCHILY.xattr.trusted.overlay.redirect": "/bin", "SCHILY.xattr.user.overlay.opaque": "y"}
	old, future := file("old", ""), file("future", "")
	old.ModTime, future.ModTime = time.Unix(-5, 0), time.Unix(1<<32-1, 0)

	dst := tempFile(t)
	_, err := dst.Write(bytes.Repeat([]byte{0xff}, 1<<20)) // must not show through
	must(t, err)
	must(t, FromTar(bytes.NewReader(archive(
		special(tar.TypeLink, "early", "bin/tool"), tool, special(tar.TypeLink, "/late", "./bin/tool"),
		tmp, file("tmp/implied/ünï\xff", "x"), old, future,
		special(tar.TypeSymlink, "up", "../../etc"), special(tar.TypeSymlink, "long", longTarget),
		special(tar.TypeFifo, "fifo", ""), special(tar.TypeBlock, "disk", ""),
		special(tar.TypeChar, "whiteout", ""), special(tar.TypeLink, "whiteout2", "whiteout"),
	)), dst))
	must(t, fsck(dst.Name()))

	root := mount(t, dst.Name())
	stat := func(name string) (st unix.Stat_t) {
		must(t, unix.Lstat(filepath.Join(root, name), &st))
		return st
	}
	st := stat("bin/tool")
	if st.Mode != unix.S_IFREG|0o6750 || st.Uid != 100_000 || st.Gid != 42 || st.Mtim.Nano() != mtime.UnixNano() ||
		st.Nlink != 3 || stat("early").Ino != st.Ino || stat("late").Ino != st.Ino {
		t.Errorf("bin/tool: %+v", st)
	}
	for name, want := range map[string]uint32{"tmp": unix.S_IFDIR | 0o1777, "tmp/implied": unix.S_IFDIR | 0o755, "fifo": unix.S_IFIFO | 0o755} {
		if got := stat(name).Mode; got != want {
			t.Errorf("%s has mode %o, want %o", name, got, want)
		}
	}
	if o, f := stat("old").Mtim.Sec, stat("future").Mtim.Sec; o != 0 || f != 1<<31-1 {
		t.Errorf("times clamped to %d and %d", o, f)
	}
	wantContent(t, root, map[string]string{"late": "code", "tmp/implied/ünï\xff": "x"})
	for name, want := range map[string]string{"up": "../../etc", "long": longTarget} {
		if got, err := os.Readlink(filepath.Join(root, name)); got != want {
			t.Errorf("%s points to %q (%v)", name, got, err)
		}
	}
	buf := make([]byte, 256)
	for name, want := range map[string]string{"bin/tool": "security.capability\x00", "tmp": ""} {
		n, err := unix.Listxattr(filepath.Join(root, name), buf)
		if must(t, err); string(buf[:n]) != want {
			t.Errorf("%s has the attributes %q", name, buf[:n])
		}
	}
	n, err := unix.Getxattr(filepath.Join(root, "bin/tool"), "security.capability", buf)
	if must(t, err); string(buf[:n]) != netRaw {
		t.Errorf("capabilities = %q", buf[:n])
	}
	for _, name := range []string{"disk", "whiteout", "whiteout2"} {
		if _, err := os.Lstat(filepath.Join(root, name)); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s was not dropped: %v", name, err)
		}
	}
}

func TestFromTarSpanningBlockGroups(t *testing.T) {
	needFsck(t)
	entries := make([]entry, 33_000) // a group holds 32,768 inodes
	for i := range entries {
		entries[i] = file(fmt.Sprint("dir/", i), "")
	}
	dst := tempFile(t)
	must(t, FromTar(bytes.NewReader(archive(entries...)), dst))
	must(t, fsck(dst.Name()))
}

func wantContent(t *testing.T, root string, files map[string]string) {
	t.Helper()
	for name, want := range files {
		if got, err := os.ReadFile(filepath.Join(root, name)); err != nil || string(got) != want {
			t.Errorf("%s holds %q (%v), want %q", name, got, err, want)
		}
	}
}

func TestFromTarRefuses(t *testing.T) {
	huge, badOwner, badCaps := file("huge", ""), file("f", ""), file("f", "")
	huge.Size = MaxBytes
	badOwner.Uid = 1 << 32
	badCaps.PAXRecords = map[string]string{capabilityRecord: "x"}
	whole := archive(file("a", "content"))
	var early []entry
	for i := range maxEarlyLinks + 1 {
		early = append(early, special(tar.TypeLink, fmt.Sprint(i), "later"))
	}
	for name, c := range map[string]struct {
		archive []byte
		code    fault.Code
		message string
	}{
		"escape":             {archive(file("a/../../b", "")), fault.BadRequest, "escape"},
		"link escape":        {archive(special(tar.TypeLink, "a", "../b")), fault.BadRequest, "escape"},
		"through a symlink":  {archive(special(tar.TypeSymlink, "a", "/etc"), file("a/b", "")), fault.BadRequest, "not a directory"},
		"twice":              {archive(file("a", "1"), file("./a", "2")), fault.BadRequest, "twice"},
		"dangling hard link": {archive(special(tar.TypeLink, "a", "b")), fault.BadRequest, "no file"},
		"linked directory":   {archive(file("d/f", ""), special(tar.TypeLink, "a", "d")), fault.BadRequest, "no file"},
		"root is a file":     {archive(file(".", "")), fault.BadRequest, "must be a directory"},
		"empty symlink":      {archive(special(tar.TypeSymlink, "a", "")), fault.BadRequest, "link target"},
		"long name":          {archive(file(strings.Repeat("n", 256), "")), fault.BadRequest, "255"},
		"long path":          {archive(file(strings.Repeat("n/", 2048)+"n", "")), fault.BadRequest, "4095"},
		"owner":              {archive(badOwner), fault.BadRequest, "owner"},
		"capabilities":       {archive(badCaps), fault.BadRequest, "capabilities"},
		"no bytes":           {nil, fault.BadRequest, "cut short"},
		"cut in a file":      {whole[:515], fault.BadRequest, "cut short"},
		"cut between files":  {whole[:len(whole)-1024], fault.BadRequest, "cut short"},
		"not a tar":          {bytes.Repeat([]byte("text"), 1024), fault.BadRequest, "uncompressed tar"},
		"endless padding":    {append(archive(), make([]byte, maxPadding+1)...), fault.BadRequest, "follow the end"},
		"too big":            {archive(file("a", "1"), huge), fault.TooLarge, "32 GiB"},
		"early links":        {archive(early...), fault.TooLarge, "targets first"},
	} {
		err := FromTar(bytes.NewReader(c.archive), tempFile(t))
		if fault.CodeOf(err) != c.code || !strings.Contains(err.Error(), c.message) {
			t.Errorf("%s: got %v, want %s about %q", name, err, c.code, c.message)
		}
	}
}

func TestImpliedDirectoriesCountAsEntries(t *testing.T) {
	for path, want := range map[string]error{"a/b": nil, "a/b/c": errTooMany} {
		f := filter{out: tar.NewWriter(io.Discard), root: newNode(tar.TypeDir), entries: MaxEntries - 2}
		if err := f.run(bytes.NewReader(archive(file(path, "")))); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", path, err, want)
		}
	}
}

func TestFromTarReportsAFailureAfterTheEndMarker(t *testing.T) {
	late := errors.New("wrong digest")
	r := io.MultiReader(bytes.NewReader(archive(file("a", "1"))), iotest.ErrReader(late))
	if err := FromTar(r, tempFile(t)); !errors.Is(err, late) {
		t.Fatalf("got %v", err)
	}
}

// refusedOrSound is FromTar's promise for any input.
func refusedOrSound(data []byte, dst *os.File) error {
	err := FromTar(bytes.NewReader(data), dst)
	if err == nil {
		return fsck(dst.Name())
	}
	if fault.CodeOf(err) != "" {
		return nil
	}
	return err
}

func TestAnyArchiveIsRefusedOrSound(t *testing.T) {
	needFsck(t)
	dst := tempFile(t)
	path := rapid.StringMatching(`(\./|/)?([abc]|lost\+found)(/[a-h]){0,2}`)
	kind := rapid.SampledFrom([]byte{tar.TypeReg, tar.TypeDir, tar.TypeLink, tar.TypeSymlink, tar.TypeFifo, tar.TypeChar})
	anyEntry := rapid.Custom(func(t *rapid.T) entry {
		e := special(kind.Draw(t, "kind"), path.Draw(t, "name"), path.Draw(t, "target"))
		if e.Typeflag == tar.TypeReg {
			e = file(e.Name, strings.Repeat("x", rapid.IntRange(0, 9000).Draw(t, "size")))
		}
		e.Mode = rapid.Int64Range(0, 0o177777).Draw(t, "mode")
		return e
	})
	rapid.Check(t, func(t *rapid.T) {
		if err := refusedOrSound(archive(rapid.SliceOfN(anyEntry, 0, 8).Draw(t, "entries")...), dst); err != nil {
			t.Fatal(err)
		}
	})
}

func FuzzFromTar(f *testing.F) {
	needFsck(f)
	f.Add(archive(file("d/a", "1"), special(tar.TypeLink, "b", "d/a"), special(tar.TypeSymlink, "c", "d")))
	f.Fuzz(func(t *testing.T, data []byte) { must(t, refusedOrSound(data, tempFile(t))) })
}
