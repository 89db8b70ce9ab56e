package doctor

import (
	"errors"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/internal/kvmprobe"
)

func TestWithoutMicroVMs(t *testing.T) {
	t.Setenv("PATH", "")
	found := map[string]Finding{}
	for _, f := range microVMs(t.TempDir(), t.TempDir()) {
		if found[f.Check] = f; f.Level == Missing {
			t.Errorf("gVisor needs none of this: %+v", f)
		}
	}
	if len(found) != 4 || !strings.HasSuffix(found["firecracker"].Cure, "torpor engine install firecracker") || found["qemu"].Level != Note {
		t.Errorf("want kvm, tun, notes on qemu and firecracker, and no advice for production; got %+v", found)
	}
}

func TestRememberedProbes(t *testing.T) {
	cache := t.TempDir()
	kvmprobe.Memo{CacheDir: cache, Engine: "firecracker"}.Keep(errors.New("it hung; twice"))
	kvmprobe.Memo{CacheDir: cache, Engine: "qemu"}.Keep(nil)
	got := probes(cache)
	if len(got) != 2 || got[0].Level != Note || !strings.Contains(got[0].Detail, "it hung; twice") || !strings.Contains(got[0].Cure, cache) || got[1].Level != OK {
		t.Errorf("got %+v", got)
	}
}
