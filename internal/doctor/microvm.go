package doctor

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torpor-sandbox/torpor/internal/engine/firecracker/release"
)

// microVMs tells what the microVM engines have and lack. gVisor needs none of
// it, so nothing here is Missing.
func microVMs(data, cache string) []Finding {
	h := host{os.DirFS("/")}
	findings := []Finding{h.kvm(), h.tun(), qemu()}
	firecracker, jailer, err := release.Find(cache)
	var version string
	if err == nil {
		version, err = release.Version(firecracker)
	}
	if err != nil {
		problem, cure, _ := strings.Cut(err.Error(), "; ")
		return append(findings, Finding{"firecracker", Note, problem, cure})
	}
	findings = append(findings, fine("firecracker", version+" at "+firecracker+", with its jailer"))
	return append(findings, h.production(resolve(firecracker, jailer, data)...)...)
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
