package microvm

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/fault"
	"github.com/torpor-sandbox/torpor/internal/netns"
)

// What a monitor sees. A checkpoint names the drives by these paths.
const (
	inBuild   = "/build"
	inImage   = "/image"
	inDisk    = "/disk"
	inScratch = "/memory"
	inSocket  = "/monitor.sock"
)

const (
	// consoleBytes is all that a monitor and its guest can make the host keep of their output.
	consoleBytes = 64 << 10
	// jailID is the same for every guest, each of which has its own mounts.
	jailID = "guest"
)

// A jail is the root directory of one monitor, in a mount namespace that only it keeps.
type jail struct {
	// base and root are laid out as Firecracker's jailer expects.
	base, root string
}

// newJail enters the guest's network namespace and furnishes a jail. It must run
// within disk.Isolated.
func (m *machine) newJail() (*jail, error) {
	network, err := os.Open(m.spec.Netns)
	if err != nil {
		return nil, err
	}
	defer network.Close()
	if err = unix.Setns(int(network.Fd()), unix.CLONE_NEWNET); err == nil {
		m.User, err = netns.User()
	}
	if err != nil {
		return nil, fmt.Errorf("entering the sandbox's network: %w", err)
	}

	j := &jail{base: m.path("jail")}
	j.root = filepath.Join(j.base, FirecrackerName, jailID, "root")
	if err := errors.Join(tmpfs(j.base, 128<<20), tmpfs(m.path("console"), consoleBytes), os.MkdirAll(j.root, 0o700)); err != nil {
		return nil, err
	}
	if m.console, err = os.OpenFile(m.path("console/output"), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
		return nil, err
	}
	// The data directory's own modes keep everyone else from all of these.
	return j, errors.Join(
		os.Chown(j.root, m.User, m.User), os.Chown(m.spec.Disk, m.User, m.User), os.Chmod(m.spec.Scratch, 0o755), readable(m.spec.Image),
		j.bind(m.spec.Build, inBuild, unix.MS_RDONLY), j.bind(m.spec.Image, inImage, unix.MS_RDONLY),
		j.bind(m.spec.Disk, inDisk, 0), j.bind(m.spec.Scratch, inScratch, unix.MS_NOEXEC),
	)
}

func readable(path string) error {
	if info, err := os.Stat(path); err != nil || info.Mode()&0o004 != 0 {
		return err
	}
	return os.Chmod(path, 0o444)
}

func tmpfs(dir string, size int) error {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	if err := unix.Mount("jail", dir, "tmpfs", unix.MS_NOSUID, fmt.Sprintf("size=%d,nr_inodes=256,mode=700", size)); err != nil {
		return fmt.Errorf("making the jail: %w", err)
	}
	return nil
}

// bind shows a file or directory of the host inside the jail.
func (j *jail) bind(source, inside string, flags uintptr) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	target := j.root + inside
	if info.IsDir() {
		err = os.Mkdir(target, 0o755)
	} else {
		err = os.WriteFile(target, nil, 0o600)
	}
	if err == nil {
		err = unix.Mount(source, target, "", unix.MS_BIND, "")
	}
	if err == nil {
		err = unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_NOSUID|unix.MS_NODEV|flags, "")
	}
	if err != nil {
		return fmt.Errorf("putting %s into the jail: %w", source, err)
	}
	return nil
}

// device gives the jail's user a node of its own for one of the host's devices.
func (j *jail) device(path string, user int) error {
	var st unix.Stat_t
	if err := unix.Stat(path, &st); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	dir := filepath.Dir(j.root + path)
	return errors.Join(os.MkdirAll(dir, 0o755), os.Chown(dir, user, user),
		unix.Mknod(j.root+path, unix.S_IFCHR|0o600, int(st.Rdev)), os.Chown(j.root+path, user, user))
}

// checkKVM keeps a host that has lost KVM from passing for a checkpoint that cannot load.
func checkKVM() error {
	f, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return fault.New(fault.BadRequest, "this needs KVM (%v); load the kvm_intel or kvm_amd module, or use the engine gvisor", err)
	}
	return f.Close()
}
