package gateway

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/vishvananda/netlink"
)

func TestPublicHostsAreReached(t *testing.T) {
	r := newRig(t)
	r.publish("v4.test A "+publicV4, "v6.test AAAA "+publicV6,
		"mixed.test A 10.1.2.3", "mixed.test AAAA "+publicV6,
		"slow.test A "+silentV4, "slow.test AAAA "+publicV6,
		"alias.test CNAME old.test", "old.test A "+publicV4)
	g, port := r.newGuest(), mirror(t, world)
	for host, want := range map[string]string{
		publicV4: publicV4, "v4.test": publicV4, "V4.Test": publicV4, "v6.test": publicV6, "listed.test": publicV4,
		"mixed.test": publicV6, "slow.test": publicV6, "alias.test": publicV4, "old.test": publicV4,
	} {
		equal(t, host, g.reach(host, port), want)
	}
	equal(t, "a closed port", g.reach("v4.test", 9), "reset")
	equal(t, "refusals", r.Refused(), 0)
}

// pointAt publishes a name for addr.
func (r *rig) pointAt(addr string) (name string) {
	name = "at-" + strings.NewReplacer(".", "-", ":", "-").Replace(addr) + ".test"
	if strings.Contains(addr, ":") {
		r.publish(name + " AAAA " + addr)
	} else {
		r.publish(name + " A " + addr)
	}
	return name
}

func TestPrivateHostsNeedAnException(t *testing.T) {
	for _, allow := range [][]string{nil, {"0.0.0.0/0", "::/0"}} {
		t.Run("allow "+strings.Join(allow, " "), func(t *testing.T) {
			r := newRig(t, allow...)
			g := r.newGuest()
			for port, addrs := range map[int][]string{mirror(t, world): privateHosts, mirror(t, nil): {hostV4, hostV6, "127.0.0.1", "::1"}} {
				for _, addr := range addrs {
					want := addr
					if allow == nil {
						want = "reset"
					}
					equal(t, addr+" by name", g.reach(r.pointAt(addr), port), want)
					if ip := netip.MustParseAddr(addr); ip.Is4() && !ip.IsLoopback() {
						equal(t, addr, g.reach(addr, port), want)
					}
				}
			}
		})
	}
}

func TestOnlyTheNamedExceptionsOpen(t *testing.T) {
	r := newRig(t, "192.168.1.0/24", "db.test=10.1.2.3", "self.test=127.0.0.1")
	g, port, hostPort := r.newGuest(), mirror(t, world), mirror(t, nil)
	equal(t, "allowed range", g.reach("192.168.1.9", port), "192.168.1.9")
	equal(t, "other range", g.reach("172.16.0.9", port), "reset")
	equal(t, "pinned name", g.reach("db.test", port), "10.1.2.3")
	equal(t, "pinned loopback", g.reach("self.test", hostPort), "127.0.0.1")
	equal(t, "its address", g.reach("10.1.2.3", port), "reset")
	equal(t, "another name for it", g.reach(r.pointAt("10.1.2.3"), port), "reset")
	equal(t, "the gateway", g.reach(GatewayAddr.String(), hostPort), "reset")
	equal(t, "another sandbox's address for it", r.newGuest().reach(g.lookup("db.test"), port), "reset")
}

func TestNameIsJudgedAtEachConnection(t *testing.T) {
	r := newRig(t)
	g, port := r.newGuest(), mirror(t, world)
	r.publish("moving.test 0 A " + publicV4)
	addr := g.lookup("moving.test")
	equal(t, "before", g.reach(addr, port), publicV4)
	r.publish("moving.test 0 A 10.1.2.3")
	equal(t, "after it turned private", g.reach(addr, port), "reset")
	r.publish()
	equal(t, "after it went", g.reach(addr, port), "reset")
}

func TestNewHostAddressIsBlockedAtOnce(t *testing.T) {
	r := newRig(t)
	g, port := r.newGuest(), mirror(t, nil)
	equal(t, "before", g.reach(hostV4, port), "reset")
	lo := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loIndex, Name: "lo"}}
	added := &netlink.Addr{IPNet: ipNet(netip.MustParseAddr("198.51.100.1"), 24)}
	check(t, netlink.AddrAdd(lo, added))
	defer func() { check(t, netlink.AddrDel(lo, added)) }()
	equal(t, "the address", g.reach("198.51.100.1", port), "reset")
	equal(t, "its subnet on lo", g.reach("198.51.100.2", port), "reset")
	equal(t, "refusals", r.Refused(), 3)
}

func TestRefusalsAreCountedAndLoggedSparingly(t *testing.T) {
	r := newRig(t)
	g := r.newGuest()
	g.SetSandbox("sb1")
	for range 200 {
		equal(t, "result", g.reach("10.1.2.3", 80), "reset")
	}
	equal(t, "refusals", r.Refused(), 200)
	log := r.logged()
	if strings.Count(log, "\n") > 50 || !strings.Contains(log, "--allow-private 10.1.2.3/32") || !strings.Contains(log, "sandbox=sb1") {
		t.Errorf("log:\n%s", log)
	}
	if _, last := g.Activity(); !last.IsZero() {
		t.Error("refusals counted as activity")
	}
}

// bothWays runs a test once with each end as a.
func bothWays(t *testing.T, test func(t *testing.T, g *guest, a, b *net.TCPConn)) {
	for _, first := range []string{"guest", "outside"} {
		t.Run(first, func(t *testing.T) {
			g := newRig(t).newGuest()
			a, b := g.pair()
			if first == "outside" {
				a, b = b, a
			}
			test(t, g, a, b)
			g.awaitOpen(0)
		})
	}
}

func TestBulkDataAndHalfClose(t *testing.T) {
	data := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	bothWays(t, func(t *testing.T, _ *guest, a, b *net.TCPConn) {
		for _, ends := range [][2]*net.TCPConn{{a, b}, {b, a}} {
			sent := make(chan error, 1)
			go func() {
				_, err := ends[0].Write(data)
				sent <- errors.Join(err, ends[0].CloseWrite())
			}()
			got, err := io.ReadAll(ends[1])
			check(t, errors.Join(err, <-sent))
			if !bytes.Equal(got, data) {
				t.Errorf("got %d bytes that differ from the %d sent", len(got), len(data))
			}
		}
	})
}

func TestResetFollowsLastWords(t *testing.T) {
	bothWays(t, func(t *testing.T, _ *guest, a, b *net.TCPConn) {
		_, err := io.WriteString(a, "too large")
		check(t, errors.Join(err, a.SetLinger(0), a.Close()))
		got := make([]byte, 9)
		_, err = io.ReadFull(b, got)
		check(t, err)
		equal(t, "last words", string(got), "too large")
		wantReset(t, b)
	})
}

// The gateway's write, not its read, may be the first to meet the reset.
func TestResetDuringUploadEndsIt(t *testing.T) {
	bothWays(t, func(t *testing.T, g *guest, a, b *net.TCPConn) {
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() {
			for chunk := make([]byte, 1<<16); ; {
				if _, err := b.Write(chunk); err != nil {
					return
				}
			}
		})
		_, err := io.CopyN(io.Discard, a, 1<<20)
		check(t, err)
		_, err = io.WriteString(a, "enough")
		check(t, errors.Join(err, a.Close()))
		got := make([]byte, 6)
		_, err = io.ReadFull(b, got)
		check(t, err)
		equal(t, "last words", string(got), "enough")
		g.awaitOpen(0)
	})
}

func TestResetAfterHalfCloseFreesTheConnection(t *testing.T) {
	bothWays(t, func(t *testing.T, _ *guest, a, b *net.TCPConn) {
		check(t, a.CloseWrite())
		_, err := io.ReadAll(b)
		check(t, errors.Join(err, a.SetLinger(0), a.Close()))
	})
}

func TestFullSandboxHoldsTwoFilesPerConnection(t *testing.T) {
	r := newRig(t)
	count := r.limits.linkConns
	if r.limits.conns < int64(count) {
		t.Skip("needs an open-file limit of 16384")
	}
	g := r.newGuest()
	ln, port := listen(t, world)
	before := openFiles(t)
	for range count {
		inside, err := g.connect(publicV4, port)
		check(t, err)
		say(t, inside, accept(t, ln))
	}
	equal(t, "one more", g.reach(publicV4, port), "reset")
	if grew := openFiles(t) - before; grew > 4*count+16 { // the test holds two as well
		t.Errorf("%d connections took %d files", count, grew)
	}
	g.Suspend()
	open, _ := g.Activity()
	equal(t, "open after Suspend", open, 0)
}
