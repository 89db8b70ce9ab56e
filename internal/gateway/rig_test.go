package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"golang.org/x/net/http/httpproxy"
	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/netns"
)

// The tests run in a namespace of their own, which plays the host. Its only
// neighbour is the world, a second namespace that leads nowhere.
const (
	roleEnv  = "TORPOR_GATEWAY_TEST_ROLE"
	hostV4   = "203.0.113.1"
	hostV6   = "2001:db8::1"
	publicV4 = "203.0.113.2"
	publicV6 = "2001:db8::2"
	silentV4 = "192.0.2.1" // the world drops it
	patience = 20 * time.Second
)

// privateHosts answer in the world, so only the gateway can keep guests from them.
var privateHosts = []string{
	"10.1.2.3", "100.64.0.9", "169.254.169.254", "172.16.0.9", "192.168.1.9", "198.18.0.0", "168.63.129.16",
	"fd00::9", "64:ff9b::a01:203", "2002:a01:203::1",
}

var world *netns.NS // nil without root

func TestMain(m *testing.M) {
	switch role := os.Getenv(roleEnv); {
	case role == "" && os.Geteuid() == 0:
		runtime.LockOSThread() // Pdeathsig follows the thread
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Env = append(os.Environ(), roleEnv+"=host")
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET, Pdeathsig: unix.SIGKILL}
		if err := cmd.Start(); err != nil {
			fmt.Println("cannot make a network namespace:", err)
			break
		}
		if cmd.Wait() != nil {
			os.Exit(1)
		}
		return
	case role == "host":
		os.Setenv(roleEnv, "worker") // fuzzing starts more copies
		if err := buildWorld(); err != nil {
			fmt.Println("build the test network:", err)
			os.Exit(1)
		}
	case role == "server":
		serveUntilKilled(os.Args[1])
	}
	m.Run()
}

func buildWorld() (err error) {
	if world, err = netns.New(); err != nil {
		return err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = "uplink"
	veth := netlink.NewVeth(attrs)
	veth.PeerName = "world"
	if err := errors.Join(netlink.LinkAdd(veth), moveIface("world", world)); err != nil {
		return err
	}
	return errors.Join(
		world.Do(func() error {
			return errors.Join(
				os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("0"), 0),
				configure("world", []string{publicV4 + "/24", publicV6 + "/64"}),
				configure("lo", privateHosts))
		}),
		configure("lo", nil),
		configure("uplink", []string{hostV4 + "/24", hostV6 + "/64"}, publicV4, publicV6))
}

func moveIface(name string, to *netns.NS) error {
	f, err := os.Open(to.Path())
	if err != nil {
		return err
	}
	defer f.Close()
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	return netlink.LinkSetNsFd(link, int(f.Fd()))
}

// configure brings an interface up, with addresses and default routers.
func configure(name string, addrs []string, routers ...string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	err = netlink.LinkSetUp(link)
	for _, text := range addrs {
		prefix, e := netip.ParsePrefix(text)
		if e != nil {
			prefix, _ = parsePrefix(text)
		}
		err = errors.Join(err, netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(prefix.Addr(), prefix.Bits()), Flags: unix.IFA_F_NODAD}))
	}
	for _, router := range routers {
		err = errors.Join(err, netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: net.ParseIP(router)}))
	}
	return err
}

// rig is a gateway with a name server and a log of its own.
type rig struct {
	*Gateway
	t *testing.T

	mu    sync.Mutex
	log   bytes.Buffer
	zone  []dns.RR
	asked map[string]int // by "name. TYPE"
}

func newRig(t *testing.T, flags ...string) *rig { return newLimitedRig(t, defaultLimits(), flags...) }

// newLimitedRig takes values of --resolve and --allow-private, told apart by "=".
func newLimitedRig(t *testing.T, lim limits, flags ...string) *rig {
	t.Helper()
	return newCustomRig(t, lim, func(*Config) {}, flags...)
}

func newCustomRig(t *testing.T, lim limits, customize func(*Config), flags ...string) *rig {
	t.Helper()
	if world == nil {
		t.Skip("needs root, to make network namespaces")
	}
	running := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, running) })
	var allow, resolve []string
	for _, flag := range flags {
		if strings.Contains(flag, "=") {
			resolve = append(resolve, flag)
		} else {
			allow = append(allow, flag)
		}
	}
	cfg, err := ParseConfig(allow, resolve)
	check(t, err)
	r := &rig{t: t, asked: map[string]int{}}
	cfg.Logger = slog.New(slog.NewTextHandler(r, nil))
	cfg.Proxy = &httpproxy.Config{}
	customize(&cfg)
	r.Gateway = newGateway(cfg, lim)

	// The first server refuses everything, as nothing listens there.
	dir, up := t.TempDir(), r.resolver.upstream
	up.confFile, up.hostsFile = filepath.Join(dir, "resolv.conf"), filepath.Join(dir, "hosts")
	check(t, os.WriteFile(up.confFile, []byte("search corp.test\nnameserver 127.0.0.54\nnameserver 127.0.0.53\n"), 0o600))
	check(t, os.WriteFile(up.hostsFile, []byte(publicV4+" listed.test\n127.0.0.1 localhost\n"), 0o600))
	for _, network := range []string{"udp", "tcp"} {
		started := make(chan error, 2)
		server := &dns.Server{Addr: "127.0.0.53:53", Net: network, Handler: r, NotifyStartedFunc: func() { started <- nil }}
		go func() { started <- server.ListenAndServe() }()
		check(t, <-started)
		t.Cleanup(func() { check(t, server.Shutdown()) })
	}
	return r
}

func (r *rig) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(p)
}

func (r *rig) logged() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.String()
}

func (r *rig) timesAsked(question string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.asked[question]
}

// publish replaces the zone.
func (r *rig) publish(records ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.zone = nil
	for _, text := range records {
		rr, err := dns.NewRR(text)
		check(r.t, err)
		r.zone = append(r.zone, rr)
	}
}

// ServeDNS fails names that start with "broken", and ignores AAAA for those
// that start with "old".
func (r *rig) ServeDNS(w dns.ResponseWriter, q *dns.Msg) {
	r.mu.Lock()
	defer r.mu.Unlock()
	name, qtype := q.Question[0].Name, q.Question[0].Qtype
	r.asked[name+" "+dns.TypeToString[qtype]]++
	reply := new(dns.Msg).SetRcode(q, dns.RcodeNameError)
	if strings.HasPrefix(name, "broken") {
		reply.Rcode = dns.RcodeServerFailure
	}
	if strings.HasPrefix(name, "old") && qtype == dns.TypeAAAA {
		return
	}
	for _, rr := range r.zone {
		if rr.Header().Name != name {
			continue
		}
		reply.Rcode = dns.RcodeSuccess
		if alias, ok := rr.(*dns.CNAME); ok {
			reply.Answer, name = append(reply.Answer, rr), alias.Target
		} else if rr.Header().Rrtype == qtype {
			reply.Answer = append(reply.Answer, rr)
		}
	}
	if w.LocalAddr().Network() == "udp" {
		reply.Truncate(maxDatagram)
	}
	_ = w.WriteMsg(reply)
}
