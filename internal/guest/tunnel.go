package guest

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

const (
	// dialLimit matters only for a server whose queue of connections is full.
	dialLimit = 15 * time.Second
	// maxTunnelPiece bounds the memory of one connection.
	maxTunnelPiece = 256 << 10
)

// A tunnel is a connection to the guest's localhost. It keeps the latest piece
// that it read, which the host asks for again if the reply was cut.
type tunnel struct {
	conn *net.TCPConn

	sendMu sync.Mutex
	sent   int64

	receiveMu sync.Mutex
	piece     []byte
	offset    int64
	// broken outlasts the read that found it, since the next would find a clean end.
	broken bool
}

func (t *tunnel) release() { _ = t.conn.Close() }

func (a *agent) tunnelRoutes(s *agentrpc.Server) {
	agentrpc.Dial.Handle(s, func(args agentrpc.DialArgs) (agentrpc.None, error) {
		_, err := holdOf(a, args.Hold, func() (*tunnel, error) { return dialLocalhost(args.Port) })
		return agentrpc.None{}, err
	})
	agentrpc.Transmit.HandleData(s, a.transmit)
	agentrpc.Receive.HandleData(s, a.receive)
}

func dialLocalhost(port int) (*tunnel, error) {
	if err := agentrpc.CheckPort(port); err != nil {
		return nil, err
	}
	dialer := net.Dialer{Timeout: dialLimit, KeepAlive: -1}
	var first error
	for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		conn, err := dialer.DialTCP(context.Background(), "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr, uint16(port)))
		if err == nil {
			return &tunnel{conn: conn}, nil
		}
		first = cmp.Or(first, err)
	}
	if errors.Is(first, unix.ECONNREFUSED) {
		return nil, fault.New(fault.Conflict, "nothing listens on port %d of the sandbox's localhost; start a server there", port)
	}
	return nil, fault.New(fault.Conflict, "the server on port %d of the sandbox takes no connection: %v", port, first)
}

var errTunnelBroken = fault.New(fault.Conflict, "the server in the sandbox broke off the connection")

func (a *agent) transmit(args agentrpc.TransmitArgs, data []byte) (result agentrpc.TransmitResult, _ []byte, err error) {
	t, err := holdOf[*tunnel](a, args.Hold, nil)
	if err != nil {
		return result, nil, err
	}
	t.sendMu.Lock()
	defer t.sendMu.Unlock()
	if args.Offset > t.sent {
		return result, nil, errHoldLost
	}
	result.Written = int(min(t.sent-args.Offset, int64(len(data))))
	if rest := data[result.Written:]; len(rest) > 0 {
		_ = t.conn.SetWriteDeadline(time.Now().Add(agentrpc.MaxWait))
		var n int
		n, err = t.conn.Write(rest)
		_ = t.conn.SetWriteDeadline(time.Time{})
		result.Written, t.sent = result.Written+n, t.sent+int64(n)
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
	case err != nil:
		return result, nil, errTunnelBroken
	case args.Close:
		_ = t.conn.CloseWrite()
	}
	return result, nil, nil
}

func (a *agent) receive(args agentrpc.ReceiveArgs, _ []byte) (result agentrpc.ReceiveResult, _ []byte, err error) {
	t, err := holdOf[*tunnel](a, args.Hold, nil)
	if err != nil {
		return result, nil, err
	}
	t.receiveMu.Lock()
	defer t.receiveMu.Unlock()
	switch {
	case args.Offset == t.offset && len(t.piece) > 0:
		return result, t.piece, nil
	case args.Offset != t.offset+int64(len(t.piece)):
		return result, nil, errHoldLost
	case t.broken:
		return result, nil, errTunnelBroken
	}
	t.offset, t.piece = args.Offset, nil
	switch err := t.readPiece(); {
	case errors.Is(err, os.ErrDeadlineExceeded):
	case err != nil:
		t.broken = true
		return result, nil, errTunnelBroken
	default:
		result.EOF = len(t.piece) == 0
	}
	return result, t.piece, nil
}

// readPiece waits for data before it makes a buffer, so quiet connections cost no memory.
func (t *tunnel) readPiece() error {
	raw, err := t.conn.SyscallConn()
	if err != nil {
		return err
	}
	_ = t.conn.SetReadDeadline(time.Now().Add(agentrpc.MaxWait))
	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		waiting, _ := unix.IoctlGetInt(int(fd), unix.SIOCINQ)
		buffer := make([]byte, min(max(waiting, 512), maxTunnelPiece))
		var n int
		for readErr = unix.EINTR; errors.Is(readErr, unix.EINTR); {
			n, readErr = unix.Read(int(fd), buffer)
		}
		t.piece = buffer[:max(n, 0)]
		return !errors.Is(readErr, unix.EAGAIN)
	})
	return cmp.Or(err, readErr)
}
