package gateway

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// drainTimeout is how long the last words of a peer that reset may wait for the
// other peer to read them.
const drainTimeout = 5 * time.Second

// side is one of the two sockets of a relayed connection.
type side struct {
	*net.TCPConn
	count    *atomic.Int64 // of the bytes read from here and passed on
	finished atomic.Bool   // all that the other peer will send has been written here
}

// relay copies both ways until both peers have finished, and closes both
// sockets. A half-close passes on as a half-close. Anything else, the end of ctx
// included, resets both peers. The guest's bytes go through watch until it returns.
func (f *flow) relay(ctx context.Context, outside *net.TCPConn, watch func() error) {
	guest := f.guest
	closeBoth := sync.OnceFunc(func() {
		guest.Close()
		outside.Close()
	})
	defer closeBoth()
	defer context.AfterFunc(ctx, closeBoth)()

	var halves atomic.Int32
	carry := func(dst, src *side, err error) {
		if err == nil {
			err = pump(dst, src)
		}
		switch {
		case err == nil && halves.Add(1) == 2:
			// Let the kernel deliver what is still queued.
			_ = guest.SetLinger(-1)
			_ = outside.SetLinger(-1)
			closeBoth()
		case err == nil:
			if src.awaitReset() {
				dst.drain()
				closeBoth()
			}
		case dst.dead() && !src.finished.Load():
			// The other direction passes on what dst sent before its reset,
			// such as the reason for refusing an upload, and then the reset.
			_ = src.SetWriteDeadline(time.Now().Add(drainTimeout))
		default:
			dst.drain()
			closeBoth()
		}
	}
	a, b := &side{TCPConn: guest, count: &f.sent}, &side{TCPConn: outside, count: &f.received}
	var wg sync.WaitGroup
	wg.Go(func() { carry(a, b, nil) })
	carry(b, a, watch())
	wg.Wait()
}

// pump copies src to dst, and passes on the end of the stream.
//
// It waits in a plain read and splices only what has already arrived: io.Copy
// alone would hold a pipe, two descriptors, for as long as the connection idles.
func pump(dst, src *side) error {
	buf := make([]byte, 4096)
	for {
		n, err := src.Read(buf)
		if errors.Is(err, io.EOF) {
			// A reset is reported once. If a write took it, reads see a clean end.
			if src.dead() && !src.finished.Load() {
				return unix.ECONNRESET
			}
			dst.finished.Store(true)
			return dst.CloseWrite()
		}
		if err != nil {
			return err
		}
		if _, err := dst.Write(buf[:n]); err != nil {
			return err
		}
		if src.count.Add(int64(n)); n < len(buf) {
			continue
		}
		for n := src.queued(unix.SIOCINQ); n > 0; n = src.queued(unix.SIOCINQ) {
			copied, err := io.CopyN(dst.TCPConn, src.TCPConn, int64(n))
			if src.count.Add(copied); err != nil {
				return err
			}
		}
	}
}

// queued returns the bytes in one of the socket's queues, or 0 if it is closed.
func (s *side) queued(queue uint) (n int) {
	if raw, err := s.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), queue) })
	}
	return n
}

// drain waits for written bytes to be sent, since a reset discards the rest.
// The kernel has no event for that.
func (s *side) drain() {
	deadline := time.Now().Add(drainTimeout)
	for s.queued(unix.SIOCOUTQNSD) > 0 && !s.dead() && time.Now().Before(deadline) {
		time.Sleep(20 * time.Millisecond)
	}
}

// dead reports whether the kernel is done with the connection.
func (s *side) dead() (dead bool) {
	if raw, err := s.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { dead = tcpClosed(fd) })
	}
	return dead
}

// awaitReset watches a socket whose peer has half-closed, and which therefore
// nothing reads. It returns false if the connection ends in any other way.
func (s *side) awaitReset() (reset bool) {
	if raw, err := s.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool {
			closed := tcpClosed(fd)
			reset = closed && !s.finished.Load()
			return closed
		})
	}
	return reset
}

func tcpClosed(fd uintptr) bool {
	info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
	return err == nil && info.State == unix.BPF_TCP_CLOSE
}

// resetOnClose makes a reset the default ending, so that not even the server's
// death lets a stream that was cut short pass for a whole one.
func resetOnClose(c *net.TCPConn) {
	_ = c.SetLinger(0) // fails only on a closed socket
}
