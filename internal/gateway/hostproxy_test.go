package gateway

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/net/http/httpproxy"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

// corporateProxy sends every tunnel to the world, and answers plain requests itself.
type corporateProxy struct {
	strict bool // it refuses addresses, and tunnels to port 80

	mu    sync.Mutex
	asked []string
}

func (p *corporateProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	p.asked = append(p.asked, r.RequestURI)
	p.mu.Unlock()
	_, port, _ := net.SplitHostPort(r.Host)
	_, notAddr := netip.ParseAddrPort(r.Host)
	switch {
	case r.Header.Get("Proxy-Authorization") != "Basic dTpwYXNz":
		w.WriteHeader(http.StatusProxyAuthRequired)
	case r.Method != http.MethodConnect:
		fmt.Fprint(w, "forwarded ", r.RequestURI)
	case p.strict && (notAddr == nil || port == "80"):
		w.WriteHeader(http.StatusForbidden)
	default:
		far, err := net.Dial("tcp", net.JoinHostPort(publicV4, port))
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, _ := http.NewResponseController(w).Hijack()
		defer near.Close()
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			_, _ = io.Copy(far, near)
			_ = closeWrite(far)
		}()
		_, _ = io.Copy(near, far)
	}
}

// take returns what was asked since the last call, without the ports.
func (p *corporateProxy) take() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, target := range p.asked {
		p.asked[i], _, _ = strings.Cut(target, ":")
	}
	defer func() { p.asked = nil }()
	return strings.Join(p.asked, " ")
}

func proxiedEdge(t *testing.T, p *corporateProxy, scheme string) *edge {
	if world == nil {
		t.Skip("needs root, to make network namespaces")
	}
	ln, port := listen(t, nil)
	e := newCustomEdge(t, bound(egress.Bearer), defaultLimits(), func(cfg *Config) {
		cfg.Proxy = &httpproxy.Config{HTTPSProxy: fmt.Sprintf("%s://u:pass@127.0.0.1:%d", scheme, port), NoProxy: "x.y.a.test,2001:db8::/32"}
	}, "db.test=10.1.2.3")
	var listener net.Listener = ln
	if scheme == "https" {
		leaf, err := e.worldCA.Leaf("127.0.0.1")
		check(t, err)
		listener = tls.NewListener(ln, &tls.Config{Certificates: []tls.Certificate{*leaf}})
	}
	server := &http.Server{Handler: p, ErrorLog: silent}
	go server.Serve(listener) //nolint:errcheck // It ends with the test.
	t.Cleanup(func() { server.Close() })
	return e
}

func TestHostProxyIsGivenTheJudgedAddress(t *testing.T) {
	for _, scheme := range []string{"http", "https"} {
		t.Run(scheme, func(t *testing.T) {
			p := &corporateProxy{}
			e := proxiedEdge(t, p, scheme)
			s, b, port := e.newSite(spaced), e.newBrowser(true), mirror(t, world)
			equal(t, "a secret", b.get(s.https("a.test", "/"), bearer), "200 "+space(realKey))
			equal(t, "TLS", b.get(s.https("b.test", "/"), bearer), "200 "+space(standIn))
			equal(t, "a greeting", e.reach("b.test", port), publicV4)
			equal(t, "tunnels", p.take(), strings.Repeat(" "+publicV4, 3)[1:])

			equal(t, "NO_PROXY by name", e.reach("x.y.a.test", port), publicV4)
			equal(t, "NO_PROXY by range", e.reach("v6.test", port), publicV6)
			equal(t, "an opened private host", e.reach("db.test", port), "10.1.2.3")
			equal(t, "a private one", e.reach(e.rig.pointAt("172.16.0.9"), port), "reset")
			e.rig.publish("com NS ns.test")
			equal(t, "a name that does not exist", e.ask("udp", publicV4, "gone.example", dns.TypeA).Rcode, dns.RcodeNameError)
			equal(t, "more tunnels", p.take(), "")

			equal(t, "a closed port", e.reach(publicV4, 9), "reset")
			reason := e.awaitEvent("the failure", func(ev egress.Event) bool { return ev.DstPort == 9 }).Reason
			equal(t, "its reason", reason, "the host's proxy: answered 502 Bad Gateway for "+publicV4+":9")
		})
	}
}

func TestHostProxyWithRulesAndNoPublicDNS(t *testing.T) {
	p := &corporateProxy{strict: true}
	e := proxiedEdge(t, p, "http")
	port := mirror(t, world)
	equal(t, "a name that the host knows", e.reach("b.test", port), publicV4)
	equal(t, "one that only the proxy does", e.reach("far.example", port), publicV4)
	equal(t, "tunnels", p.take(), publicV4+" b.test far.example")
	b := e.newBrowser(false)
	equal(t, "plain HTTP", b.get("http://far.example/x"), "200 forwarded http://far.example/x")
	has(t, b.get("http://far.example/x", "Host: localhost"), "403 ")
	for _, name := range []string{"intranet", "metadata.google.internal", "a.localhost", "127.1", "0x7f.0x1"} {
		equal(t, name, e.ask("udp", publicV4, name, dns.TypeA).Rcode, dns.RcodeNameError)
	}
	p.take()
	e.set(allow("a.test"))
	equal(t, "an unlisted name", e.reach("far.example", port), "reset")
	equal(t, "tunnels for it", p.take(), "")
}
