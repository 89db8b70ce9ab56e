package store

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// The ioctl that stops ext4 or XFS, and its flag to drop what is not on disk.
const (
	fsShutdown = 0x8004587d
	noLogFlush = 2
)

// TestPowerCutAndFullDisk runs itself again in a mount namespace of its own,
// so that its mounts and loop device go when that process does.
func TestPowerCutAndFullDisk(t *testing.T) {
	root := os.Getenv("STORE_TEST_ROOT")
	if root == "" {
		if _, err := os.Stat("/dev/loop-control"); err != nil || os.Geteuid() != 0 {
			t.Skip("loop mounts need root and /dev/loop-control")
		}
		cmd := exec.Command(os.Args[0], "-test.run=^TestPowerCutAndFullDisk$")
		cmd.Env = append(os.Environ(), "STORE_TEST_ROOT="+t.TempDir())
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	image, disk := filepath.Join(root, "image"), filepath.Join(root, "disk")
	command := func(args ...string) {
		if out, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", args, err, out)
		}
	}
	cutPower := func() {
		writeFile(t, disk+"/unsynced", []byte("x"))
		f, err := os.Open(disk)
		check(t, err)
		check(t, errors.Join(unix.IoctlSetPointerInt(int(f.Fd()), fsShutdown, noLogFlush), f.Close()))
		command("umount", disk)
		command("mount", "-o", "loop", image, disk)
		if data, _ := os.ReadFile(disk + "/unsynced"); len(data) > 0 {
			t.Fatal("the power cut dropped nothing")
		}
	}
	check(t, os.Mkdir(disk, 0o700))
	command("mkfs.ext4", "-q", "-b", "4096", image, "32M")
	command("mount", "-o", "loop", image, disk)

	key, err := LoadOrCreateKey(disk + "/key")
	check(t, err)
	cutPower()
	if again, err := LoadKey(disk + "/key"); err != nil || again != key {
		t.Fatalf("the key is lost (%v)", err)
	}
	s, content := open(t, disk+"/store", key), files{"mem": noise(1, 9<<20+1)}
	put(t, s, "a", content)
	cutPower()
	check(t, s.Get(ctx, "a", disk+"/out"))
	cutPower()
	if got, _ := os.ReadFile(disk + "/out/mem"); !content.equal(files{"mem": got}) {
		t.Error("the restored file is lost")
	}

	if _, err := tryPut(s, "a", files{"mem": noise(2, 32<<20)}); !errors.Is(err, syscall.ENOSPC) || !errors.Is(err, ErrUnavailable) {
		t.Errorf("Put on a full disk: %v", err)
	}
	collect(t, s)
	expect(t, s, "a", content)
	check(t, s.Delete(ctx, "a"))
	cutPower()
	if _, err := s.Stat(ctx, "a"); !errors.Is(err, ErrNotFound) {
		t.Errorf("a deleted bundle gives %v", err)
	}
}
