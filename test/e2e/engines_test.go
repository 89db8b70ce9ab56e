package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/engine/firecracker/release"
	"github.com/torpor-sandbox/torpor/internal/local"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

// ownCache returns a cache that starts with the host's template and kernel, and
// the directory of that kernel.
func ownCache(t *testing.T) (cache, kernel string) {
	cache, err := os.MkdirTemp(filepath.Dir(local.DefaultCache), "torpor-test")
	ts.Must(t, err)
	t.Cleanup(func() { ts.Must(t, os.RemoveAll(cache)) })
	out, err := exec.Command("sh", "-c", `cp -al "$0"/base-*.* "$0"/kernel-???????????????? "$1" && "$2" engine install kernel --cache "$1"`,
		local.DefaultCache, cache, ts.Binary()).Output()
	ts.Must(t, err)
	return cache, strings.TrimSuffix(strings.TrimPrefix(string(out), "The kernel is in "), ".\n")
}

func refusedStart(t *testing.T, want string, args ...string) {
	t.Helper()
	args = append([]string{"serve", "--data", t.TempDir(), "--listen=127.0.0.1:0"}, args...)
	if out, err := exec.Command(ts.Binary(), args...).CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
		t.Errorf("%v: %v: %s", args, err, out)
	}
}

func TestOperatorsKernel(t *testing.T) {
	ts.Require(t)
	ts.RequireEngine(t, "qemu")
	cache, kernel := ownCache(t)
	if answer, err := os.ReadFile(filepath.Join(local.DefaultCache, "kvm-qemu.json")); err == nil {
		ts.Must(t, os.WriteFile(filepath.Join(cache, "kvm-qemu.json"), answer, 0o600))
	}
	vmlinux, system := filepath.Join(kernel, "vmlinux"), t.TempDir()
	refusedStart(t, "extract-vmlinux", "--kernel", filepath.Join(kernel, "system.ext4"))
	refusedStart(t, "modules.dep", "--kernel", vmlinux, "--kernel-modules", system)
	refusedStart(t, "boots no Linux kernel", "--kernel", vmlinux, "--engine=gvisor")
	// Debian's has its drivers as modules, so it finds no drive without them.
	refusedStart(t, "mounting /dev/vda", "--kernel", vmlinux, "--engine=qemu", "--cache", cache, "--probe-limit=1s")

	ts.Must(t, exec.Command("mount", "-o", "ro,loop", filepath.Join(kernel, "system.ext4"), system).Run())
	defer syscall.Unmount(system, syscall.MNT_DETACH) //nolint:errcheck // It goes with the test's namespace.
	found, _ := filepath.Glob(system + "/usr/lib/modules/*")
	modules := filepath.Join(t.TempDir(), filepath.Base(found[0]))
	ts.Must(t, os.CopyFS(modules, os.DirFS(found[0])))
	ts.Must(t, os.WriteFile(modules+"/mark", []byte("the operator's"), 0o600))
	s := ts.New(t, ts.Options{Args: []string{"--engine=qemu", "--cache", cache, "--probe-limit=1s", "--kernel", vmlinux, "--kernel-modules", modules}})
	s.Create(t, api.CreateRequest{}).Expect("cat /lib/modules/$(uname -r)/mark", "the operator's")
}

func TestChoiceOfEngine(t *testing.T) {
	ts.Require(t)
	cache, _ := ownCache(t)
	s := ts.New(t, ts.Options{Args: []string{"--engine=auto", "--cache", cache}})
	chosen := s.Create(t, api.CreateRequest{}).Created.Engine
	if _, _, err := release.Find(cache); err != nil {
		if chosen != "gvisor" {
			t.Fatalf("without Firecracker, auto chose %s", chosen)
		}
		_, err := s.Client.Create(t.Context(), api.CreateRequest{Name: "x", Engine: "firecracker"})
		ts.Refused(t, err, "bad_request", release.InstallCommand)
		refusedStart(t, release.InstallCommand, "--engine=firecracker", "--cache", cache)
		return
	}
	if booted := !strings.Contains(s.Log(), "not firecracker"); booted != (chosen == "firecracker") {
		t.Fatalf("auto chose %s:\n%s", chosen, s.Log())
	}
	if chosen != "firecracker" {
		_, err := s.Client.Create(t.Context(), api.CreateRequest{Name: "x", Engine: "firecracker"})
		ts.Refused(t, err, "bad_request", "/dev/kvm")
	}
	s.Stop()
	s.Start()
	if tries := strings.Count(s.Log(), "Trying whether firecracker"); tries > 1 {
		t.Fatalf("it probed %d times", tries)
	}
}
