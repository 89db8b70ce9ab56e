// Package machine is what the agent does only where it has a kernel of its own:
// it boots the system, loads modules, and readies the machine for a checkpoint.
package machine

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/disk/ext4"
	"github.com/torpor-sandbox/torpor/internal/kmod"
)

// The drives, in the order in which every monitor attaches them.
const (
	systemDrive = "vda"
	imageDrive  = "vdb"
	diskDrive   = "vdc"
)

const (
	// ownDir holds the agent, in the initramfs and in the booted system alike.
	ownDir = "/.torpor"
	// bootModules holds the modules that reach the drives, named in their order.
	bootModules = "/boot"
	newRoot     = "/root"
	dockerDir   = "/var/lib/docker"
)

// Config comes from the kernel's command line.
type Config struct {
	Address, Gateway netip.Addr
	GatewayMAC       net.HardwareAddr
	// Bare leaves out the kernel's modules and Docker's directory, so that the
	// root is the template and the upper layer alone.
	Bare bool
}

// Boot takes process 1 from the initramfs to the sandbox's own root.
func Boot(cfg Config) (*Machine, error) {
	unix.Umask(0)
	if err := errors.Join(
		mount("dev", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=755"),
		mount("proc", "/proc", "proc", pseudo, ""),
		mount("sys", "/sys", "sysfs", pseudo, ""),
	); err != nil {
		return nil, err
	}
	modules, _ := filepath.Glob(bootModules + "/*")
	for _, file := range modules {
		if err := errors.Join(kmod.Load(file), os.Remove(file)); err != nil {
			return nil, err
		}
	}
	volume, err := mountRoot(cfg.Bare)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(switchRoot(), connect(cfg)); err != nil {
		return nil, err
	}
	furnish()
	return &Machine{volume: volume, address: cfg.Address}, nil
}

const pseudo = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

func mount(source, dir, fstype string, flags uintptr, options string) error {
	_ = os.MkdirAll(dir, 0o755)
	if err := unix.Mount(source, dir, fstype, flags, options); err != nil {
		return fmt.Errorf("mounting %s on %s: %w", source, dir, err)
	}
	return nil
}

func mountRoot(bare bool) (*ext4.Volume, error) {
	if err := errors.Join(
		mount("/dev/"+systemDrive, "/system", "ext4", unix.MS_RDONLY, ""),
		mount("/dev/"+imageDrive, "/image", "ext4", unix.MS_RDONLY, ""),
		mount("/dev/"+diskDrive, "/disk", "ext4", unix.MS_NOATIME, ext4.Options),
	); err != nil {
		return nil, err
	}
	volume, err := ext4.Open("/disk", diskDrive)
	if err != nil {
		return nil, err
	}
	// The system's layer lies lowest, so whatever a template has takes its place.
	lower := "/image:/system"
	if bare {
		lower = "/image"
	}
	if err := mount("overlay", newRoot, "overlay", unix.MS_NOATIME, volume.Layers(lower)); err != nil || bare {
		return volume, err
	}
	// A user may have put something else there, which is no reason not to boot.
	_ = mount("/disk/"+ext4.DockerDir, newRoot+dockerDir, "", unix.MS_BIND, "")
	return volume, nil
}

func switchRoot() error {
	err := errors.Join(
		mount(ownDir, newRoot+ownDir, "", unix.MS_BIND, ""),
		unix.Mount("", newRoot+ownDir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""),
		mount("pts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"),
		mount("shm", "/dev/shm", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=1777"),
		mount("cgroup", cgroups, "cgroup2", pseudo, "favordynmods"),
	)
	for _, dir := range []string{"/dev", "/proc", "/sys"} {
		err = errors.Join(err, mount(dir, newRoot+dir, "", unix.MS_MOVE, ""))
	}
	if err != nil {
		return err
	}
	return errors.Join(unix.Chdir(newRoot), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), unix.Chdir("/"),
		unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""))
}

func connect(cfg Config) error {
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	eth, err := netlink.LinkByName("eth0")
	if err != nil {
		return fmt.Errorf("finding eth0, which needs the virtio_net driver: %w", err)
	}
	// The link carries no IPv6, and its chatter would wake an idle machine.
	set("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1")
	index := eth.Attrs().Index
	return errors.Join(
		netlink.LinkSetUp(lo),
		netlink.AddrAdd(eth, &netlink.Addr{IPNet: &net.IPNet{IP: cfg.Address.AsSlice(), Mask: net.CIDRMask(30, 32)}}),
		netlink.LinkSetUp(eth),
		netlink.NeighSet(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: cfg.Gateway.AsSlice(), HardwareAddr: cfg.GatewayMAC}),
		netlink.RouteAdd(&netlink.Route{LinkIndex: index, Gw: cfg.Gateway.AsSlice()}),
	)
}

func set(file, value string) { _ = os.WriteFile(file, []byte(value), 0) }

// furnish does what udev and an init system would. A kernel may lack any of it.
func furnish() {
	for link, target := range map[string]string{"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"} {
		_ = os.Symlink(target, "/dev/"+link)
	}
	_ = mount("mqueue", "/dev/mqueue", "mqueue", pseudo, "")
	// Opening one of these loads its module.
	const miscMajor = 10
	for name, minor := range map[string]uint32{"fuse": 229, "net/tun": 200, "loop-control": 237} {
		mode := uint32(0o666)
		if strings.HasPrefix(name, "loop") {
			mode = 0o600
		}
		_ = os.MkdirAll(filepath.Dir("/dev/"+name), 0o755)
		_ = unix.Mknod("/dev/"+name, unix.S_IFCHR|mode, int(unix.Mkdev(miscMajor, minor)))
		_ = os.Chmod("/dev/"+name, os.FileMode(mode))
	}
	for name, value := range map[string]string{
		"kernel/modprobe": ownDir + "/modprobe",
		// What is unwritten is lost if the monitor dies, and delays a pause.
		"vm/dirty_bytes": "67108864", "vm/dirty_background_bytes": "16777216", "vm/dirty_expire_centisecs": "500",
		// Moving pages about would make them count as changed.
		"vm/compaction_proactiveness": "0",
		"fs/inotify/max_user_watches": "524288",
	} {
		set("/proc/sys/"+name, value)
	}
	_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1024, Max: 1 << 20})
}
