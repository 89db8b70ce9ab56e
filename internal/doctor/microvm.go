package doctor

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torpor-sandbox/torpor/internal/engine/firecracker/release"
	"github.com/torpor-sandbox/torpor/internal/kvmprobe"
)

// microVMs tells what the microVM engines have and lack. gVisor needs none of
// it, so nothing here is Missing.
func microVMs(data, cache string) []Finding {
	h := host{os.DirFS("/")}
	findings := []Finding{h.kvm(), h.tun(), qemu()}
	findings = append(findings, probes(cache)...)
	firecracker, jailer, err := release.Find(cache)
	var version string
	if err == nil {
		version, err = release.Version(firecracker)
	}
	if err != nil {
		return append(findings, noteOf("firecracker", err))
	}
	findings = append(findings, fine("firecracker", version+" at "+firecracker+", with its jailer"))
	return append(findings, h.production(resolve(firecracker, jailer, data)...)...)
}

// probes tells what came of it when a server last tried to boot a guest on KVM.
func probes(cache string) (findings []Finding) {
	for _, engine := range []string{"firecracker", "qemu"} {
		answer, ok := kvmprobe.Memo{CacheDir: cache, Engine: engine}.Last()
		if !ok {
			continue
		}
		if err := answer.Err(); err != nil {
			findings = append(findings, noteOf("kvm probe", fmt.Errorf("as last tried under %s, %w", engine, err)))
		} else {
			findings = append(findings, fine("kvm probe", "as last tried under "+engine+", a guest boots on /dev/kvm"))
		}
	}
	return findings
}

// noteOf makes a note of an error that ends with a semicolon and its cure.
func noteOf(check string, err error) Finding {
	f := Finding{Check: check, Level: Note, Detail: err.Error()}
	if i := strings.LastIndex(f.Detail, "; "); i >= 0 {
		f.Detail, f.Cure = f.Detail[:i], f.Detail[i+2:]
	}
	return f
}

// resolve follows symbolic links, as the jailer does.
func resolve(paths ...string) (resolved []string) {
	for _, path := range paths {
		path, _ = filepath.Abs(path)
		if target, err := filepath.EvalSymlinks(path); err == nil {
			resolved = append(resolved, target)
		}
	}
	return resolved
}

func (h host) kvm() Finding {
	const cure = "Firecracker needs it: turn on virtualization in the firmware, or nested virtualization for this VM"
	flags := h.cpu("flags")
	var module string
	if slices.Contains(flags, "vmx") {
		module = "kvm_intel"
	} else if slices.Contains(flags, "svm") {
		module = "kvm_amd"
	}
	switch present := h.has("/dev/kvm"); {
	case present && module != "":
		return fine("kvm", "/dev/kvm is there, with hardware virtualization")
	case present:
		return Finding{"kvm", Note, "/dev/kvm is there, but the processor has neither VT-x nor AMD-V, so it may run no guest", cure}
	case module != "":
		return Finding{"kvm", Note, "there is no /dev/kvm", "Firecracker needs it; run: modprobe " + module + ", or pass the device into this container"}
	}
	return Finding{"kvm", Note, "there is no /dev/kvm, and the processor has neither VT-x nor AMD-V", cure}
}

func (h host) tun() Finding {
	if h.has("/dev/net/tun") {
		return fine("tun", "available")
	}
	return Finding{"tun", Note, "there is no /dev/net/tun", "microVMs need it for their network; run: modprobe tun"}
}

func qemu() Finding {
	path, err := exec.LookPath("qemu-system-x86_64")
	if err != nil {
		return Finding{"qemu", Note, "qemu-system-x86_64 is not on PATH", "only --engine qemu needs it; on Debian and Ubuntu, install qemu-system-x86"}
	}
	return fine("qemu", path)
}
