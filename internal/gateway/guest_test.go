package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/netns"
)

// guest plays an engine: it takes eth0 into a network stack of its own.
type guest struct {
	*Link
	t     *testing.T
	stack *netns.NS
}

func (r *rig) newGuest() *guest {
	t := r.t
	t.Helper()
	link, err := r.NewLink()
	check(t, err)
	stack, err := netns.New()
	check(t, err)
	g := &guest{Link: link, t: t, stack: stack}
	t.Cleanup(func() { check(t, errors.Join(g.Close(), stack.Close())) })
	check(t, link.ns.Do(func() error { return moveIface(guestIface, stack) }))
	check(t, stack.Do(func() error {
		if err := configure(guestIface, []string{GuestAddr.String() + "/30"}, GatewayAddr.String()); err != nil {
			return err
		}
		eth, err := netlink.LinkByName(guestIface)
		if err != nil {
			return err
		}
		return netlink.NeighAdd(neighbour(eth.Attrs().Index, GatewayAddr, GatewayMAC))
	}))
	check(t, errors.Join(
		link.ns.Do(func() error { return awaitUp(gatewayIface) }),
		stack.Do(func() error { return awaitUp(guestIface) })))
	return g
}

func (g *guest) dial(network, addr string, port int) (conn net.Conn, err error) {
	err = g.stack.Do(func() error {
		conn, err = net.DialTimeout(network, net.JoinHostPort(addr, fmt.Sprint(port)), patience)
		return err
	})
	if err == nil {
		g.t.Cleanup(func() { conn.Close() })
		err = conn.SetDeadline(time.Now().Add(patience))
	}
	return conn, err
}

// connect takes a name or an address.
func (g *guest) connect(host string, port int) (*net.TCPConn, error) {
	if _, err := netip.ParseAddr(host); err != nil {
		host = g.lookup(host)
	}
	conn, err := g.dial("tcp", host, port)
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

func (g *guest) ask(network, server, name string, qtype uint16) *dns.Msg {
	g.t.Helper()
	conn, err := g.dial(network, server, dnsPort)
	check(g.t, err)
	defer conn.Close()
	client := dns.Client{Timeout: patience}
	reply, _, err := client.ExchangeWithConn(new(dns.Msg).SetQuestion(dns.Fqdn(name), qtype), &dns.Conn{Conn: conn})
	check(g.t, err)
	return reply
}

func (g *guest) lookup(name string) string {
	g.t.Helper()
	reply := g.ask("udp", GatewayAddr.String(), name, dns.TypeA)
	if len(reply.Answer) != 1 {
		g.t.Fatalf("look up %s:\n%v", name, reply)
	}
	return reply.Answer[0].(*dns.A).A.String()
}

func listen(t *testing.T, ns *netns.NS) (ln *net.TCPListener, port int) {
	t.Helper()
	open := func() (err error) {
		ln, err = net.ListenTCP("tcp", nil)
		return err
	}
	if ns == nil {
		check(t, open())
	} else {
		check(t, ns.Do(open))
	}
	t.Cleanup(func() { ln.Close() })
	return ln, ln.Addr().(*net.TCPAddr).Port
}

func accept(t *testing.T, ln *net.TCPListener) *net.TCPConn {
	t.Helper()
	check(t, ln.SetDeadline(time.Now().Add(patience)))
	conn, err := ln.AcceptTCP()
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	return conn
}

// mirror serves every address of ns (nil is the host), and tells each caller
// which one it reached.
func mirror(t *testing.T, ns *netns.NS) (port int) {
	ln, port := listen(t, ns)
	go func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			fmt.Fprint(conn, conn.LocalAddr().(*net.TCPAddr).IP)
			conn.Close()
		}
	}()
	return port
}

// reach returns the address that a mirror saw, or "reset".
func (g *guest) reach(host string, port int) string {
	g.t.Helper()
	var got []byte
	conn, err := g.connect(host, port)
	if err == nil {
		defer conn.Close()
		// A blocked guest that may yet speak is given time to.
		if err = conn.CloseWrite(); errors.Is(err, unix.ENOTCONN) {
			err = nil
		}
	}
	if err == nil {
		got, err = io.ReadAll(conn)
	}
	if errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.EPIPE) {
		return "reset"
	}
	check(g.t, err)
	return string(got)
}

// pair returns both ends of a working connection from the guest to the world.
func (g *guest) pair() (inside, outside *net.TCPConn) {
	g.t.Helper()
	ln, port := listen(g.t, world)
	defer ln.Close()
	inside, err := g.connect(publicV4, port)
	check(g.t, err)
	outside = accept(g.t, ln)
	say(g.t, inside, outside)
	return inside, outside
}

func (g *guest) awaitOpen(want int) {
	g.t.Helper()
	eventually(g.t, fmt.Sprint(want, " open connections"), func() bool {
		open, _ := g.Activity()
		return open == want
	})
}

func say(t *testing.T, from, to net.Conn) {
	t.Helper()
	_, err := io.WriteString(from, "hello")
	check(t, err)
	got := make([]byte, 5)
	_, err = io.ReadFull(to, got)
	check(t, err)
	equal(t, "message", string(got), "hello")
}

func wantReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := io.Copy(io.Discard, conn); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("read ended with %v, want a reset", err)
	}
}

func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	for !ok() {
		if ctx.Err() != nil {
			t.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(2 * time.Millisecond)
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}
