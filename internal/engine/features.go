package engine

// Features say what kind of guests an engine runs.
type Features struct {
	// OwnKernel is set for a virtual machine. It sits behind a tap, mounts its own
	// disk, enforces its own memory limit, and must be told the time.
	OwnKernel bool
	MaxVCPU   int
	// OverheadMiB is the host memory that a guest may take on top of its size.
	OverheadMiB int
	// Offers lists what works inside, out of AllOffers.
	Offers []string
}

// What a create may require of its engine.
const (
	Sudo     = "sudo"
	FUSE     = "fuse"
	Nftables = "nftables"
	Docker   = "docker"
	// DockerBridge is containers on networks of their own, with published ports.
	DockerBridge = "docker-bridge"
	// Modules are the Linux kernel's, and with them its loop devices, tun and bridges.
	Modules = "kernel-modules"
)

// AllOffers lists them all.
var AllOffers = []string{Sudo, FUSE, Nftables, Docker, DockerBridge, Modules}

// MachineMiB is the memory of a machine of that size. Its kernel and agent come
// on top, so that commands can use as much as under any other engine.
func MachineMiB(size int) int { return (size + 96 + size/48) &^ 1 }
