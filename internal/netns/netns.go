// Package netns makes and enters anonymous network namespaces. One is held by
// a file descriptor alone, so nothing is left to clean up after a crash: the
// kernel frees it with its last descriptor, socket and process.
package netns

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

const threadNS = "/proc/thread-self/ns/net"

// NS is a handle on a network namespace. It is safe for concurrent use.
type NS struct {
	file *os.File
	path string
}

// New makes an empty namespace, whose only interface is lo, down.
func New() (*NS, error) {
	var ns *NS
	err := visit(unshare, func() (err error) {
		ns, err = Open(threadNS)
		return err
	})
	return ns, err
}

func unshare() error {
	switch err := unix.Unshare(unix.CLONE_NEWNET); {
	case err == nil:
		return nil
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("make network namespace: %w (run as root, or with CAP_SYS_ADMIN and CAP_NET_ADMIN)", err)
	case errors.Is(err, unix.ENOSPC):
		return fmt.Errorf("make network namespace: too many exist (raise the sysctl user.max_net_namespaces): %w", err)
	default:
		return fmt.Errorf("make network namespace: %w", err)
	}
}

// Open takes hold of the namespace at path, such as /proc/PID/ns/net.
func Open(path string) (*NS, error) {
	// O_NONBLOCK, so that a FIFO is refused rather than waited for.
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open network namespace %s: %w", path, err)
	}
	file := os.NewFile(uintptr(fd), path)
	if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		file.Close()
		return nil, fmt.Errorf("%s is not a network namespace", path)
	}
	return &NS{file: file, path: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd)}, nil
}

// Do runs fn on a thread inside the namespace and returns its error. Sockets
// that fn opens and processes that it starts stay in the namespace. Goroutines
// that it starts run outside.
func (ns *NS) Do(fn func() error) error { return visit(ns.enter, fn) }

func (ns *NS) enter() error {
	// Control pins the descriptor, so a concurrent Close cannot hand its number
	// to another namespace.
	var setErr error
	raw, err := ns.file.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { setErr = unix.Setns(int(fd), unix.CLONE_NEWNET) })
	}
	if err := errors.Join(err, setErr); err != nil {
		return fmt.Errorf("enter network namespace: %w", err)
	}
	return nil
}

// Path names the namespace for another process, until Close.
func (ns *NS) Path() string { return ns.path }

const (
	// FirstUser begins the range of User's ids, far above those of accounts.
	FirstUser = 1_900_000_000
	// firstNumber is the lowest that Linux gives a namespace.
	firstNumber = 0xF000_0000
)

// User returns a user and group id for whatever runs in the calling thread's
// namespace. No two live namespaces on a host share one, whoever made them.
func User() (int, error) {
	var st unix.Stat_t
	err := unix.Stat(threadNS, &st)
	return FirstUser + int((st.Ino-firstNumber)%(1<<27)), err
}

// Close lets go of the namespace. A second call does nothing.
func (ns *NS) Close() error {
	if err := ns.file.Close(); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}

// visit calls enter and then fn on a thread that runs nothing else meanwhile.
func visit(enter, fn func() error) error {
	done := make(chan error, 1)
	go func() {
		err := errors.New("goroutine exited inside a network namespace")
		defer func() { done <- err }()
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread stands for the process in /proc and cannot be
			// discarded. Keeping it busy forces the work onto another.
			defer runtime.UnlockOSThread()
			err = visit(enter, fn)
			return
		}
		err = visitLocked(enter, fn)
	}()
	return <-done
}

// visitLocked unlocks the thread only if it is back home. Otherwise the runtime
// destroys it when the goroutine ends.
func visitLocked(enter, fn func() error) error {
	home, err := unix.Open(threadNS, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("open %s: %w", threadNS, err)
	}
	defer unix.Close(home)
	if err := enter(); err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer func() {
		if unix.Setns(home, unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
	}()
	return fn()
}
