package gateway

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/torpor-sandbox/torpor/internal/sniff"
)

const (
	// lingerTime is how long a guest that has had its last reply may go on sending.
	// To close on unread bytes is a reset, which could overtake that reply.
	lingerTime = 2 * time.Second
	// peekTime is how long a guest that has begun to speak has to show its protocol.
	peekTime = 2 * time.Second
)

// past is a deadline that interrupts at once.
var past = time.Unix(1, 0)

// guestSide is the guest's socket, for code that speaks a protocol on it. Close
// only takes it from that code: whether the guest then sees a clean end or a
// reset is for the flow to say.
type guestSide struct {
	net.Conn
	f        *flow
	closed   atomic.Bool
	released chan struct{}
}

func (f *flow) guestSide() *guestSide {
	return &guestSide{Conn: f.guest, f: f, released: make(chan struct{})}
}

func (c *guestSide) Read(p []byte) (int, error) {
	if c.closed.Load() {
		return 0, net.ErrClosed
	}
	n, err := c.Conn.Read(p)
	c.f.sent.Add(int64(n))
	return n, err
}

func (c *guestSide) Write(p []byte) (int, error) {
	if c.closed.Load() {
		return 0, net.ErrClosed
	}
	n, err := c.Conn.Write(p)
	c.f.received.Add(int64(n))
	return n, err
}

func (c *guestSide) CloseWrite() error { return c.f.guest.CloseWrite() }

func (c *guestSide) Close() error {
	if !c.closed.Swap(true) {
		_ = c.SetDeadline(past) // fails only on a closed socket
		close(c.released)
	}
	return nil
}

// finish ends the connection cleanly, and outside too if it is not nil.
func (c *guestSide) finish(outside net.Conn) {
	if outside != nil {
		endCleanly(outside)
	}
	guest := c.f.guest
	if errors.Join(guest.CloseWrite(), guest.SetReadDeadline(time.Now().Add(lingerTime))) == nil {
		_, _ = io.Copy(io.Discard, guest)
		endCleanly(guest)
	}
}

// endCleanly undoes resetOnClose.
func endCleanly(c net.Conn) {
	if tcp, ok := beneath(c).(*net.TCPConn); ok {
		_ = tcp.SetLinger(-1) // fails only on a closed socket
	}
}

// beneath returns the connection under all layers. To close that says no farewell,
// which would make a stream that was cut short look whole.
func beneath(c net.Conn) net.Conn {
	for {
		layer, ok := c.(interface{ NetConn() net.Conn })
		if !ok {
			return c
		}
		c = layer.NetConn()
	}
}

func closeWrite(c net.Conn) error {
	if half, ok := c.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// replayed is a connection with some bytes put back.
type replayed struct {
	net.Conn
	early []byte
}

func (c *replayed) Read(p []byte) (int, error) {
	if len(c.early) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.early)
	if c.early = c.early[n:]; len(c.early) == 0 {
		c.early = nil
	}
	return n, nil
}

func (c *replayed) CloseWrite() error { return closeWrite(c.Conn) }
func (c *replayed) NetConn() net.Conn { return c.Conn }

// opening is how a guest began.
type opening struct {
	protocol sniff.Protocol // TLS only if its hello could be read
	hello    sniff.Hello
	bytes    []byte // all that was read
}

// readOpening waits for the guest to speak, until its read deadline.
func readOpening(guest net.Conn) opening {
	return awaitOpening(guest, func() {})
}

func awaitOpening(guest net.Conn, begun func()) (o opening) {
	var seen bytes.Buffer
	in := bufio.NewReader(io.TeeReader(guest, &seen))
	_, err := in.Peek(1)
	if begun(); err == nil {
		_ = guest.SetReadDeadline(time.Now().Add(peekTime))
		if o.protocol, _ = sniff.Peek(in); o.protocol == sniff.TLS {
			_ = guest.SetReadDeadline(time.Now().Add(handshakeTimeout))
			if o.hello, err = sniff.ReadHello(in); err != nil {
				o.protocol = sniff.Other
			}
		}
	}
	_ = guest.SetReadDeadline(time.Time{})
	o.bytes = seen.Bytes()
	return o
}

// raceOpening is readOpening for a protocol in which the host may speak first.
// If it does, the protocol is Other, and greeting is what was read from it.
func raceOpening(guest, outside net.Conn) (o opening, greeting []byte) {
	var wg sync.WaitGroup
	wg.Go(func() {
		first := make([]byte, 1)
		n, _ := outside.Read(first)
		greeting = first[:n]
		_ = guest.SetReadDeadline(past)
	})
	o = awaitOpening(guest, func() {
		_ = outside.SetReadDeadline(past)
		wg.Wait()
		_ = outside.SetReadDeadline(time.Time{})
	})
	if len(greeting) > 0 {
		o.protocol = sniff.Other
	}
	return o, greeting
}
