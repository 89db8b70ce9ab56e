package conformance

import (
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"

	"github.com/torpor-sandbox/torpor/internal/netns"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// The tests' own namespace plays the host. Its only neighbour is the world, a
// second namespace that leads nowhere.
const (
	hostAddress   = "203.0.113.1"
	publicAddress = "203.0.113.2"
	otherAddress  = "203.0.113.3"
)

// privateAddresses answer in the world, so only the gateway keeps guests from them.
var privateAddresses = []string{"10.1.2.3", "100.64.0.9", "169.254.1.9", "172.16.0.9", "192.168.1.9"}

type world struct{ *netns.NS }

var sharedWorld = sync.OnceValues(func() (world, error) {
	ns, err := netns.New()
	if err != nil {
		return world{}, err
	}
	file, err := os.Open(ns.Path())
	if err != nil {
		return world{}, err
	}
	defer file.Close()
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = "uplink", "world", netlink.NsFd(file.Fd())
	err = errors.Join(netlink.LinkAdd(veth), raiseLink("uplink", hostAddress),
		ns.Do(func() error {
			return errors.Join(raiseLink("lo"), raiseLink("world", append(privateAddresses, publicAddress, otherAddress)...))
		}))
	for _, address := range privateAddresses {
		err = errors.Join(err, netlink.RouteAdd(&netlink.Route{Dst: netlink.NewIPNet(net.ParseIP(address)), Gw: net.ParseIP(publicAddress)}))
	}
	return world{ns}, err
})

func raiseLink(name string, addresses ...string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	for _, address := range addresses {
		err = errors.Join(err, netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(address), Mask: net.CIDRMask(24, 32)}}))
	}
	return errors.Join(err, netlink.LinkSetUp(link))
}

func outsideWorld(t *testing.T) world {
	t.Helper()
	testserver.Require(t) // It also makes sure that this is not the real host's network.
	w, err := sharedWorld()
	testserver.Must(t, err)
	return w
}

// listen takes a port on all of the world's addresses.
func (w world) listen(t *testing.T) (l net.Listener, port int) {
	testserver.Must(t, w.Do(func() (err error) {
		l, err = net.Listen("tcp4", ":0")
		return err
	}))
	t.Cleanup(func() { l.Close() })
	return l, l.Addr().(*net.TCPAddr).Port
}

// echo starts a public echo server, and returns it as /dev/tcp names it.
func (w world) echo(t *testing.T) string {
	l, port := w.listen(t)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			go func(conn net.Conn) {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}(conn)
		}
	}()
	return fmt.Sprint(publicAddress, "/", port)
}

// serve serves HTTP on one port and HTTPS, for *.example.com, on another. It
// returns a file with the root that vouches for the latter.
func (w world) serve(t *testing.T, handler http.Handler) (plain, secure int, root string) {
	source := httptest.NewTLSServer(nil)
	source.Close()
	root = filepath.Join(t.TempDir(), "root.pem")
	testserver.Must(t, os.WriteFile(root, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: source.Certificate().Raw}), 0o644))
	server := &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0), TLSConfig: &tls.Config{Certificates: source.TLS.Certificates, NextProtos: []string{"h2", "http/1.1"}}}
	t.Cleanup(func() { server.Close() })
	first, plain := w.listen(t)
	second, secure := w.listen(t)
	go server.Serve(first)             //nolint:errcheck // It ends with the test.
	go server.ServeTLS(second, "", "") //nolint:errcheck // So does this.
	return plain, secure, root
}

// nameServer makes the host resolve these names, and no others, through the world.
// It returns the set of names that have been asked for.
func (w world) nameServer(t *testing.T, names map[string]string) (asked *sync.Map) {
	asked = new(sync.Map)
	var conn net.PacketConn
	testserver.Must(t, w.Do(func() (err error) {
		conn, err = net.ListenPacket("udp4", publicAddress+":53")
		return err
	}))
	t.Cleanup(func() { conn.Close() })
	go dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(out dns.ResponseWriter, query *dns.Msg) { //nolint:errcheck // It ends with the test.
		reply, question := new(dns.Msg).SetReply(query), query.Question[0]
		asked.Store(question.Name, true)
		if address, ok := names[question.Name]; !ok {
			reply.Rcode = dns.RcodeNameError
		} else if question.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 60}, A: net.ParseIP(address)}}
		}
		_ = out.WriteMsg(reply)
	}))
	// The tests have a mount namespace of their own too.
	conf := filepath.Join(t.TempDir(), "resolv.conf")
	testserver.Must(t, os.WriteFile(conf, []byte("nameserver "+publicAddress+"\n"), 0o644))
	if err := syscall.Mount(conf, "/etc/resolv.conf", "", syscall.MS_BIND, ""); err != nil {
		t.Fatalf("covering /etc/resolv.conf: %v", err)
	}
	t.Cleanup(func() { testserver.Must(t, syscall.Unmount("/etc/resolv.conf", syscall.MNT_DETACH)) })
	return asked
}
