package engine

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/cgroup"
)

// Process is the host process whose end is a guest's.
type Process struct {
	pidfd *os.File
	done  chan struct{}
}

// Watch takes hold of a process in group.
func Watch(pid int, group cgroup.Group) (*Process, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("the guest ended at once: %w", err)
	}
	p := &Process{pidfd: os.NewFile(uintptr(fd), "guest"), done: make(chan struct{})}
	// The number may have passed to another process since it was written down.
	if !slices.Contains(group.PIDs(), pid) {
		return nil, errors.Join(errors.New("the guest ended at once"), p.pidfd.Close())
	}
	go func() {
		defer close(p.done)
		AwaitExit(p.pidfd)
	}()
	return p, nil
}

// AwaitExit returns when the process of a non-blocking pidfd has ended, or that is closed.
func AwaitExit(pidfd *os.File) {
	if raw, err := pidfd.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return n > 0
		})
	}
}

// Done is closed when the process has ended, or after Close.
func (p *Process) Done() <-chan struct{} { return p.done }

// Close lets go of the process without ending it.
func (p *Process) Close() error { return p.pidfd.Close() }
