package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/coder/websocket"

	"github.com/torpor-sandbox/torpor/api"
)

// flushLimit is how long Close waits for the last write to leave.
const flushLimit = 5 * time.Second

// Tunnel is a TCP connection to a port in a sandbox, and a net.Conn. It lasts
// through snapshots and pauses, and ends if the server stops.
type Tunnel struct {
	conn   *websocket.Conn
	remote tunnelAddr
	// The pipes give Read and Write their deadlines.
	in, out net.Conn
	// readErr is set before in ends, and writeErr before flushed is closed.
	readErr, writeErr error
	flushed           chan struct{}
}

// Dial connects to a port on the sandbox's localhost, which need not be
// published. It wakes the sandbox, as does each write. ctx bounds only the dial.
func (s *Sandbox) Dial(ctx context.Context, port int) (*Tunnel, error) {
	conn, resp, err := websocket.Dial(ctx, s.client.target("/ports/"+strconv.Itoa(port)+"/connect", nil), &websocket.DialOptions{
		HTTPClient: s.client.HTTP, HTTPHeader: s.client.header(s.ID), Subprotocols: []string{api.TunnelProtocol},
	})
	if err != nil {
		if resp != nil && resp.StatusCode != http.StatusSwitchingProtocols {
			err = refusal(resp)
		}
		return nil, err
	}
	conn.SetReadLimit(1 << 20)
	t := &Tunnel{conn: conn, remote: tunnelAddr(s.ID + ":" + strconv.Itoa(port)), flushed: make(chan struct{})}
	var in, out net.Conn
	t.in, in = net.Pipe()
	t.out, out = net.Pipe()
	go t.receive(in)
	go t.send(out)
	return t, nil
}

func (t *Tunnel) receive(to net.Conn) {
	for t.readErr == nil {
		switch kind, data, err := t.conn.Read(context.Background()); {
		case err != nil:
			t.readErr = tunnelError(err)
		case kind == websocket.MessageBinary && len(data) > 0:
			_, _ = to.Write(data)
		case string(data) == api.TunnelEOF:
			t.readErr = io.EOF
		}
	}
	_ = to.Close()
	// Keep-alives and the server's close still need a reader.
	for err := error(nil); err == nil; {
		_, _, err = t.conn.Read(context.Background())
	}
}

func (t *Tunnel) send(from net.Conn) {
	defer from.Close()
	defer close(t.flushed)
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			_ = t.conn.Write(context.Background(), websocket.MessageText, []byte(api.TunnelEOF))
			return
		}
		if err := t.conn.Write(context.Background(), websocket.MessageBinary, buffer[:n]); err != nil {
			t.writeErr = tunnelError(err)
			return
		}
	}
}

// tunnelError never wraps io.EOF, which would pass for a clean end.
func tunnelError(err error) error {
	if closed, ok := errors.AsType[websocket.CloseError](err); ok && closed.Reason != "" {
		return &Error{Code: "conflict", Message: closed.Reason}
	}
	return fmt.Errorf("lost the connection to the sandbox: %s", err.Error())
}

func (t *Tunnel) Read(p []byte) (int, error) {
	n, err := t.in.Read(p)
	if errors.Is(err, io.EOF) {
		err = t.readErr
	}
	return n, err
}

func (t *Tunnel) Write(p []byte) (int, error) {
	n, err := t.out.Write(p)
	if errors.Is(err, io.ErrClosedPipe) {
		select {
		case <-t.flushed:
			err = cmp.Or(t.writeErr, err)
		default:
		}
	}
	return n, err
}

// CloseWrite tells the other end that nothing more will be written.
func (t *Tunnel) CloseWrite() error { return t.out.Close() }

// Close ends the connection, after what has been written.
func (t *Tunnel) Close() error {
	_, _ = t.in.Close(), t.out.Close()
	select {
	case <-t.flushed:
		_ = t.conn.Close(websocket.StatusNormalClosure, "")
	case <-time.After(flushLimit):
		_ = t.conn.CloseNow()
	}
	return nil
}

// SetDeadline implements net.Conn.
func (t *Tunnel) SetDeadline(at time.Time) error {
	_ = t.SetReadDeadline(at)
	return t.SetWriteDeadline(at)
}

// SetReadDeadline implements net.Conn.
func (t *Tunnel) SetReadDeadline(at time.Time) error {
	_ = t.in.SetReadDeadline(at) // A pipe refuses once it has ended, which Read reports.
	return nil
}

// SetWriteDeadline implements net.Conn.
func (t *Tunnel) SetWriteDeadline(at time.Time) error {
	_ = t.out.SetWriteDeadline(at)
	return nil
}

// LocalAddr implements net.Conn.
func (t *Tunnel) LocalAddr() net.Addr { return tunnelAddr("client") }

// RemoteAddr returns the sandbox's id and the port.
func (t *Tunnel) RemoteAddr() net.Addr { return t.remote }

type tunnelAddr string

func (tunnelAddr) Network() string { return "torpor" }

func (a tunnelAddr) String() string { return string(a) }
