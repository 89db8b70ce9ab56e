package machine

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/disk/ext4"
)

const cgroups = "/sys/fs/cgroup"

// Machine is a booted system.
type Machine struct {
	volume  *ext4.Volume
	address netip.Addr
	// forks is held while processes are stopped: a child stopped before its exec
	// would stop the agent, which waits for that.
	forks sync.Locker

	mu sync.Mutex
	// stopped lists the files that keep processes stopped. It is nil while they run.
	stopped []string
	// sockets were connected to the outside when the processes stopped.
	sockets []netlink.SocketID
}

// Serve adds the machine's operations to s. No command starts while forks is held.
func (m *Machine) Serve(s *agentrpc.Server, forks sync.Locker) {
	m.forks = forks
	agentrpc.Quiesce.Handle(s, m.quiesce)
	agentrpc.Wake.HandleData(s, m.wake)
	agentrpc.Squeeze.Handle(s, func(args agentrpc.SqueezeArgs) (agentrpc.None, error) {
		return agentrpc.None{}, m.volume.Squeeze(args.On)
	})
	agentrpc.Disk.Handle(s, func(args agentrpc.DiskArgs) (agentrpc.DiskState, error) {
		return agentrpc.DiskState{Unflushed: m.volume.Unflushed(), Broken: args.Touch && m.volume.Broken()}, nil
	})
}

func (m *Machine) quiesce(args agentrpc.QuiesceArgs) (agentrpc.None, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if args.Processes && m.stopped == nil {
		m.forks.Lock()
		m.stopped = stopProcesses()
		m.sockets = m.outsideSockets()
	}
	if err := m.volume.HoldWrites(); err != nil && !errors.Is(err, unix.EBUSY) {
		return agentrpc.None{}, err
	}
	return agentrpc.None{}, nil
}

// stopProcesses freezes every group at the top, containers' included, and returns
// their switches. A process stops before it next leaves the kernel, so there is
// nothing to wait for.
func stopProcesses() []string {
	stopped := []string{}
	switches, _ := filepath.Glob(cgroups + "/*/cgroup.freeze")
	for _, file := range switches {
		if state, _ := os.ReadFile(file); string(state) == "0\n" {
			set(file, "1")
			stopped = append(stopped, file)
		}
	}
	return stopped
}

func (m *Machine) outsideSockets() (ids []netlink.SocketID) {
	own := net.IP(m.address.AsSlice())
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, _ := netlink.SocketDiagTCP(family)
		for _, s := range sockets {
			if s.State != netlink.TCP_LISTEN && s.State != netlink.TCP_TIME_WAIT && s.ID.Source.Equal(own) && !s.ID.Destination.Equal(own) {
				ids = append(ids, s.ID)
			}
		}
	}
	return ids
}

func (m *Machine) wake(args agentrpc.WakeArgs, entropy []byte) (agentrpc.None, []byte, error) {
	now := unix.NsecToTimespec(args.Now.UnixNano())
	if err := errors.Join(unix.ClockSettime(unix.CLOCK_REALTIME, &now), reseed(entropy)); err != nil {
		return agentrpc.None{}, nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if args.Restored {
		// Their readers would otherwise wait for ever.
		for _, id := range m.sockets {
			_ = netlink.SocketDestroy(&net.TCPAddr{IP: id.Source, Port: int(id.SourcePort)}, &net.TCPAddr{IP: id.Destination, Port: int(id.DestinationPort)})
		}
	}
	m.sockets = nil
	_ = m.volume.Squeeze(args.Squeezed)
	if !args.HoldWrites {
		_ = m.volume.ReleaseWrites() // It fails if they were not held.
	}
	if m.stopped != nil {
		for _, file := range m.stopped {
			set(file, "0")
		}
		m.stopped = nil
		m.forks.Unlock()
	}
	return agentrpc.None{}, nil, nil
}

// random is opened at the first wake, before a user can have removed it.
var random = sync.OnceValues(func() (int, error) { return unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0) })

// reseed makes every later random byte depend on entropy.
func reseed(entropy []byte) error {
	fd, err := random()
	if err != nil {
		return err
	}
	var pool struct {
		bits, size int32
		data       [64]byte
	}
	pool.size = int32(copy(pool.data[:], entropy))
	pool.bits = 8 * pool.size
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&pool))); errno != 0 {
		return fmt.Errorf("adding entropy: %w", errno)
	}
	return unix.IoctlSetInt(fd, unix.RNDRESEEDCRNG, 0)
}
