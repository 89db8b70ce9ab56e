package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// Dial connects to a TCP port of the guest, from GatewayAddr. The connection has
// the methods of a *net.TCPConn. It sends no keep-alives, so it lasts through a
// freeze of any length and does not notice a dead guest; closing the link ends it.
func (l *Link) Dial(ctx context.Context, port int) (net.Conn, error) {
	if port < 1 || port > 65535 {
		return nil, fmt.Errorf("dial guest: port %d is not between 1 and 65535", port)
	}
	conn, err := l.dial(ctx, port)
	if err != nil {
		return nil, fmt.Errorf("dial guest port %d: %w", port, err)
	}
	return &guestConn{TCPConn: conn, release: context.AfterFunc(l.ctx, func() { conn.Close() })}, nil
}

// dial enters the namespace only to make the socket. A net.Dialer in there
// would hold a thread for as long as the guest keeps silent.
func (l *Link) dial(ctx context.Context, port int) (*net.TCPConn, error) {
	if err := l.interrupted(ctx); err != nil {
		return nil, err
	}
	var fd int
	if err := l.ns.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	}); err != nil {
		return nil, err
	}
	if err := startConnect(fd, port); err != nil {
		unix.Close(fd)
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "guest")
	defer file.Close()
	abort := func() { file.Close() }
	defer context.AfterFunc(ctx, abort)()
	defer context.AfterFunc(l.ctx, abort)()

	var conn net.Conn
	err := awaitConnect(file)
	if err == nil {
		conn, err = net.FileConn(file)
	}
	if err != nil {
		if cause := l.interrupted(ctx); cause != nil {
			return nil, cause
		}
		return nil, err
	}
	tcp := conn.(*net.TCPConn)
	_ = tcp.SetKeepAlive(false) // fails only on a closed socket
	return tcp, nil
}

func (l *Link) interrupted(ctx context.Context) error {
	if l.ctx.Err() != nil {
		return net.ErrClosed
	}
	return ctx.Err()
}

func startConnect(fd, port int) error {
	// Leaving the port to connect lets it be shared between guest ports.
	if err := unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1); err != nil {
		return err
	}
	if err := unix.Bind(fd, &unix.SockaddrInet4{Addr: GatewayAddr.As4()}); err != nil {
		return err
	}
	if err := unix.Connect(fd, &unix.SockaddrInet4{Addr: GuestAddr.As4(), Port: port}); !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	return nil
}

func awaitConnect(file *os.File) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var connectErr error
	if err := raw.Write(func(fd uintptr) bool {
		if _, err := unix.Getpeername(int(fd)); err == nil {
			return true
		}
		connectErr = socketError(fd)
		return connectErr != nil
	}); err != nil {
		return err
	}
	return connectErr
}

// socketError takes a socket's pending error, if it has one.
func socketError(fd uintptr) error {
	code, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR)
	if err == nil && code != 0 {
		return unix.Errno(code)
	}
	return err
}

// guestConn is a connection that closes with its link.
type guestConn struct {
	*net.TCPConn
	release func() bool
}

func (c *guestConn) Close() error {
	c.release()
	return c.TCPConn.Close()
}
