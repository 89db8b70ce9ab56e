package netns

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

func newNS(t *testing.T) (ns *NS, id string) {
	t.Helper()
	ns, err := New()
	if errors.Is(err, unix.EPERM) {
		t.Skip("needs root, to make network namespaces")
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { ns.Close() })
	return ns, identify(t, ns.Path())
}

func identify(t *testing.T, path string) string {
	id, err := os.Readlink(path)
	if err != nil {
		t.Error(err)
	}
	return id
}

func TestNewIsEmptyAndAChildCanOpenIt(t *testing.T) {
	ns, id := newNS(t)
	if err := ns.Do(func() error {
		ifaces, err := net.Interfaces()
		for _, iface := range ifaces {
			if iface.Flags&net.FlagUp != 0 {
				t.Errorf("%s is up", iface.Name)
			}
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
	out, err := exec.Command("sh", "-c", `readlink /proc/self/fd/0 <"$0"`, ns.Path()).Output()
	if got := strings.TrimSpace(string(out)); err != nil || got != id {
		t.Errorf("the child opened %q, %v; want %s", got, err, id)
	}
}

func TestNoThreadStaysInside(t *testing.T) {
	home := identify(t, "/proc/self/ns/net")
	var wg sync.WaitGroup
	for range 8 {
		ns, id := newNS(t)
		wg.Go(func() {
			for i := range 200 {
				err := ns.Do(func() error {
					runtime.Gosched()
					if got, main := identify(t, threadNS), identify(t, "/proc/self/ns/net"); got != id || got == home || main != home {
						t.Errorf("ran in %s with the main thread in %s; want %s and %s", got, main, id, home)
					}
					if i%2 == 0 {
						runtime.Goexit()
					}
					return os.ErrInvalid
				})
				if err == nil || i%2 == 1 && !errors.Is(err, os.ErrInvalid) {
					t.Errorf("call %d returned %v", i, err)
				}
			}
		})
	}
	wg.Wait()
	threads, _ := filepath.Glob("/proc/self/task/*/ns/net")
	for _, thread := range threads {
		if id, err := os.Readlink(thread); err == nil && id != home {
			t.Errorf("%s is %s", thread, id)
		}
	}
}

func TestOpenOutlivesTheFirstHandle(t *testing.T) {
	first, id := newNS(t)
	second, err := Open(first.Path())
	if err != nil {
		t.Fatal(err)
	}
	defer second.Close()
	if err := errors.Join(first.Close(), first.Close()); err != nil {
		t.Fatal(err)
	}
	var got string
	look := func() error {
		got = identify(t, threadNS)
		return nil
	}
	if err := first.Do(look); err == nil || got != "" {
		t.Errorf("a closed handle ran in %q, %v", got, err)
	}
	if err := second.Do(look); err != nil || got != id {
		t.Errorf("ran in %q, %v; want %s", got, err, id)
	}
}

func TestOpenRefusesOtherFiles(t *testing.T) {
	fifo := filepath.Join(t.TempDir(), "fifo")
	if err := unix.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{"/proc/self/ns/uts", "/proc/0/ns/net", os.DevNull, fifo} {
		if _, err := Open(path); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("Open(%s): %v", path, err)
		}
	}
}
