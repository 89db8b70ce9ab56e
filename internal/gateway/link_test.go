package gateway

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/netns"
)

// gVisor copies whatever has an address or is in the main table.
func TestEngineSeesOnlyGuestEnd(t *testing.T) {
	link, err := newRig(t).NewLink()
	check(t, err)
	defer link.Close()
	ns, err := netns.Open(link.Path())
	check(t, err)
	defer ns.Close()
	var seen []string
	check(t, ns.Do(func() error {
		addrs, err1 := netlink.AddrList(nil, netlink.FAMILY_ALL)
		for _, a := range addrs {
			seen = append(seen, a.String())
		}
		routes, err2 := netlink.RouteList(nil, netlink.FAMILY_V4)
		for _, r := range routes {
			seen = append(seen, fmt.Sprint(r.Dst, " via ", r.Gw))
		}
		return errors.Join(err1, err2)
	}))
	equal(t, "addresses and routes", strings.Join(seen, ", "),
		"127.0.0.1/8 lo, 169.254.77.2/30 eth0, ::1/128, 0.0.0.0/0 via 169.254.77.1, 169.254.77.0/30 via <nil>")
	if _, err := link.Dial(t.Context(), 80); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("dial before the guest starts: %v, want a refusal", err)
	}
}

func TestDialReachesOwnGuest(t *testing.T) {
	r := newRig(t)
	g, other := r.newGuest(), r.newGuest()
	ln, port := listen(t, g.stack)
	conn, err := g.Dial(t.Context(), port)
	check(t, err)
	defer conn.Close()
	inside := accept(t, ln)
	equal(t, "source", inside.RemoteAddr().(*net.TCPAddr).IP.String(), GatewayAddr.String())
	say(t, conn, inside)
	say(t, inside, conn)
	if open, last := g.Activity(); open != 0 || !last.IsZero() {
		t.Errorf("Dial counted as activity: %d, %v", open, last)
	}
	if _, err := other.Dial(t.Context(), port); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("dial the same port of another guest: %v, want a refusal", err)
	}
	if _, err := g.Dial(t.Context(), 65536+port); err == nil {
		t.Error("dialled a port out of range")
	}

	check(t, g.Close())
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
		t.Errorf("read after Close: %v", err)
	}
	if _, err := g.Dial(t.Context(), port); !errors.Is(err, net.ErrClosed) {
		t.Errorf("dial after Close: %v", err)
	}
}

func TestDialToSilentGuestEnds(t *testing.T) {
	g := newRig(t).newGuest()
	check(t, g.stack.Do(func() error {
		eth, err := netlink.LinkByName(guestIface)
		if err != nil {
			return err
		}
		return netlink.AddrDel(eth, &netlink.Addr{IPNet: ipNet(GuestAddr, 30)})
	}))
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := g.Dial(ctx, 80); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the context's error", err)
	}
	time.AfterFunc(50*time.Millisecond, func() { g.Close() })
	if _, err := g.Dial(t.Context(), 80); !errors.Is(err, net.ErrClosed) {
		t.Errorf("got %v, want net.ErrClosed", err)
	}
}

func TestSuspend(t *testing.T) {
	g := newRig(t).newGuest()
	port := mirror(t, world)
	ln, agentPort := listen(t, g.stack)
	toAgent, err := g.Dial(t.Context(), agentPort)
	check(t, err)
	agent := accept(t, ln)
	inside, outside := g.pair()
	dialling, err := g.connect(silentV4, 80)
	check(t, err)
	g.awaitOpen(2)
	_, opened := g.Activity()

	g.Suspend()
	g.Suspend()
	if open, last := g.Activity(); open != 0 || opened.IsZero() || !last.After(opened) {
		t.Errorf("Activity = %d, %v; the connection opened at %v", open, last, opened)
	}
	wantReset(t, inside)
	wantReset(t, outside)
	wantReset(t, dialling)
	equal(t, "while suspended", g.reach(publicV4, port), "reset")
	say(t, toAgent, agent)

	g.Resume()
	g.Resume()
	equal(t, "after Resume", g.reach(publicV4, port), publicV4)
}

func TestSuspendRacesWithTraffic(t *testing.T) {
	g := newRig(t).newGuest()
	port := mirror(t, world)
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for range 100 {
				if got := g.reach(publicV4, port); got != publicV4 && got != "reset" {
					t.Errorf("a stream ended cleanly after %q", got)
				}
			}
		})
	}
	for range 100 {
		g.Suspend()
		open, _ := g.Activity()
		equal(t, "open after Suspend", open, 0)
		g.Resume()
		time.Sleep(time.Millisecond)
	}
	wg.Wait()
}

// serveUntilKilled plays a server, in a process of its own.
func serveUntilKilled(nsPath string) {
	_, err := New(Config{}).AdoptLink(nsPath)
	fmt.Println(err)
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

func TestKilledServerFailsClosedAndIsReplaced(t *testing.T) {
	r := newRig(t)
	r.publish("web.test A " + publicV4)
	g, port, file := r.newGuest(), mirror(t, world), filepath.Join(t.TempDir(), "names")
	check(t, g.UseNames(file))
	web := g.lookup("web.test")
	held, err := netns.Open(g.Path())
	check(t, err)
	defer held.Close()
	if _, err := r.AdoptLink(held.Path()); !errors.Is(err, unix.EADDRINUSE) {
		t.Errorf("adopt a link that is being served: %v", err)
	}
	check(t, g.Close())

	server := exec.Command("/proc/self/exe", held.Path())
	server.Env = append(os.Environ(), roleEnv+"=server")
	stdin, err := server.StdinPipe()
	check(t, err)
	defer stdin.Close()
	stdout, err := server.StdoutPipe()
	check(t, err)
	check(t, server.Start())
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	equal(t, "the server's error", line, "<nil>\n")
	inside, outside := g.pair()
	check(t, server.Process.Kill())
	_ = server.Wait()

	wantReset(t, inside)
	wantReset(t, outside)
	equal(t, "with no server", g.reach(publicV4, port), "reset")
	wantUnreachable(t, g, GatewayAddr.String(), dnsPort)

	next, err := r.AdoptLink(held.Path())
	check(t, err)
	g.Link = next
	check(t, g.UseNames(file))
	equal(t, "by the old address", g.reach(web, port), publicV4)
	equal(t, "address", g.lookup("web.test"), web)
	conn, err := g.Dial(t.Context(), mirror(t, g.stack))
	check(t, err)
	conn.Close()
}

func TestAdoptRefusesOtherNamespaces(t *testing.T) {
	r := newRig(t)
	for _, path := range []string{"/proc/self/ns/net", world.Path(), "/proc/0/ns/net"} {
		if link, err := r.AdoptLink(path); err == nil {
			link.Close()
			t.Errorf("adopted %s", path)
		}
	}
}

func wantUnreachable(t *testing.T, g *guest, addr string, port int) {
	t.Helper()
	conn, err := g.dial("udp", addr, port)
	check(t, err)
	_, err = conn.Write([]byte("anyone?"))
	check(t, err)
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNREFUSED) {
		t.Fatalf("UDP to %s:%d: %v, want a refusal", addr, port, err)
	}
}

func TestOtherUDPIsRefused(t *testing.T) {
	g := newRig(t).newGuest()
	for range 100 { // more than the kernel's usual burst of ICMP errors
		wantUnreachable(t, g, publicV4, 443)
	}
}

func openFiles(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	return len(entries)
}

func TestConcurrentLinksLeaveNothing(t *testing.T) {
	r := newRig(t)
	before := openFiles(t)
	var group errgroup.Group
	for range 32 {
		group.Go(func() error {
			link, err := r.NewLink()
			if err != nil {
				return err
			}
			return errors.Join(link.Close(), link.Close())
		})
	}
	check(t, group.Wait())
	if after := openFiles(t); after > before {
		t.Errorf("open files went from %d to %d", before, after)
	}
	ifaces, err := net.Interfaces()
	check(t, err)
	equal(t, "the host's interfaces", len(ifaces), 2)
}

func TestConnectionLimits(t *testing.T) {
	lim := defaultLimits()
	lim.linkConns, lim.conns = 2, 3
	r := newLimitedRig(t, lim)
	a, b, port := r.newGuest(), r.newGuest(), mirror(t, world)
	inside, outside := a.pair()
	a.pair()
	equal(t, "over the sandbox's limit", a.reach(publicV4, port), "reset")
	b.pair()
	equal(t, "over the host's limit", b.reach(publicV4, port), "reset")
	equal(t, "DNS meanwhile", a.ask("tcp", publicV4, "listed.test", dns.TypeA).Rcode, dns.RcodeSuccess)
	equal(t, "refusals", r.Refused(), 2)
	for _, want := range []string{"sandbox is at its limit of 2", "host is at its limit of 3"} {
		if !strings.Contains(r.logged(), want) {
			t.Errorf("log lacks %q:\n%s", want, r.logged())
		}
	}
	inside.Close()
	outside.Close()
	a.awaitOpen(1)
	equal(t, "once there is room", b.reach(publicV4, port), publicV4)
}
