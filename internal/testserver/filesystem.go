package testserver

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// FileSystem mounts a new file system ("ext4", "xfs" or "btrfs") for the length
// of the test. Its device is in memory.
func FileSystem(t testing.TB, kind string, mib int64) (dir string) {
	t.Helper()
	Require(t)
	memory := t.TempDir()
	Must(t, syscall.Mount("tmpfs", memory, "tmpfs", 0, "size=90%"))
	t.Cleanup(func() { Must(t, syscall.Unmount(memory, syscall.MNT_DETACH)) })
	dir = filepath.Join(memory, "fs")
	Must(t, os.Mkdir(dir, 0o755))
	Must(t, os.WriteFile(dir+".img", nil, 0o600))
	Must(t, os.Truncate(dir+".img", mib<<20))
	run(t, "mkfs."+kind, "-q", dir+".img")
	run(t, "mount", "-o", "loop", dir+".img", dir)
	t.Cleanup(func() { unmount(t, dir) })
	return dir
}

// Remount unmounts a FileSystem and mounts it again, once its device is free.
func Remount(t testing.TB, dir string) {
	t.Helper()
	unmount(t, dir)
	Eventually(t, "the file system's device is free", func() bool { return len(LoopDevices(dir+".img")) == 0 })
	run(t, "mount", "-o", "loop", dir+".img", dir)
}

func unmount(t testing.TB, dir string) {
	t.Helper()
	Eventually(t, "the file system can be unmounted", func() bool { return syscall.Unmount(dir, 0) == nil })
}

func run(t testing.TB, argv ...string) {
	t.Helper()
	if out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %v: %s", argv, err, out)
	}
}

// LoopDevices maps each loop device whose file's path starts with prefix to that path.
func LoopDevices(prefix string) map[string]string {
	found := map[string]string{}
	paths, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, path := range paths {
		if file, _ := os.ReadFile(path); strings.HasPrefix(string(file), prefix) {
			found["/dev/"+strings.Split(path, "/")[3]] = strings.TrimSpace(string(file))
		}
	}
	return found
}
