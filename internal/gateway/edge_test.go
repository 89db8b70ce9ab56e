package gateway

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/torpor-sandbox/torpor/internal/ca"
	"github.com/torpor-sandbox/torpor/internal/egress"
)

// edge is a rig with a source, a sink, a CA and one sandbox. The world has a CA
// of its own, which the host trusts.
type edge struct {
	*guest
	rig     *rig
	worldCA *ca.Authority
	trusted *x509.CertPool // by the guest

	mu       sync.Mutex
	policies map[string]egress.Policy
	events   []egress.Event
}

func newEdge(t *testing.T, policy egress.Policy) *edge {
	return newCustomEdge(t, policy, defaultLimits(), func(*Config) {})
}

func newCustomEdge(t *testing.T, policy egress.Policy, lim limits, customize func(*Config), flags ...string) *edge {
	t.Helper()
	own, err := ca.New()
	check(t, err)
	e := &edge{policies: map[string]egress.Policy{"box": policy}, trusted: x509.NewCertPool()}
	e.worldCA, err = ca.New()
	check(t, err)
	e.trusted.AppendCertsFromPEM(e.worldCA.PEM())
	e.rig = newCustomRig(t, lim, func(cfg *Config) {
		cfg.Source, cfg.Sink, cfg.CA, cfg.Roots = e, e, own, e.trusted.Clone()
		customize(cfg)
	}, flags...)
	e.trusted.AppendCertsFromPEM(e.rig.RootPEM())
	e.rig.publish("a.test A "+publicV4, "b.test A "+publicV4, "x.y.a.test A "+publicV4, "v6.test AAAA "+publicV6,
		"both.test A "+publicV4, "both.test AAAA "+publicV6, "nat64.test AAAA 64:ff9b::"+publicV4, "a.test TXT hello", "b.test TXT hello")
	e.guest = e.rig.newGuest()
	e.SetSandbox("box")
	return e
}

func (e *edge) Policy(_ context.Context, sandbox string) (egress.Policy, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	policy, ok := e.policies[sandbox]
	if !ok {
		return policy, errors.New("no such sandbox")
	}
	return policy, nil
}

func (e *edge) Record(event egress.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.events = append(e.events, event)
}

func (e *edge) set(policy egress.Policy) {
	e.t.Helper()
	e.mu.Lock()
	e.policies["box"] = policy
	e.mu.Unlock()
	check(e.t, e.rig.Refresh("box"))
}

func (e *edge) logged(match func(egress.Event) bool) []egress.Event {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(e.events), func(event egress.Event) bool { return !match(event) })
}

// awaitEvent returns the latest event that matches.
func (e *edge) awaitEvent(what string, match func(egress.Event) bool) egress.Event {
	e.t.Helper()
	var found []egress.Event
	eventually(e.t, "the log to show "+what, func() bool {
		found = e.logged(match)
		return len(found) > 0
	})
	return found[len(found)-1]
}

func allow(entries ...string) egress.Policy {
	return egress.Policy{Rules: egress.Rules{AllowOut: entries}}
}

func deny(entries ...string) egress.Policy {
	return egress.Policy{Rules: egress.Rules{DenyOut: entries}}
}

// site is a web server in the world, for any name.
type site struct {
	plain, secure int
	requests      atomic.Int32
	conns         atomic.Int32
}

func (e *edge) newSite(handler http.HandlerFunc) *site { return e.newSiteOf(e.worldCA, handler) }

func (e *edge) newSiteOf(authority *ca.Authority, handler http.HandlerFunc) *site {
	s := &site{}
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s.requests.Add(1)
			handler(w, r)
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				s.conns.Add(1)
			}
		},
		TLSConfig: serverTLS(authority, "h2", "http/1.1"), ErrorLog: silent,
	}
	var plain, secure net.Listener
	plain, s.plain = listen(e.t, world)
	secure, s.secure = listen(e.t, world)
	go server.Serve(plain)             //nolint:errcheck // It ends with the test.
	go server.ServeTLS(secure, "", "") //nolint:errcheck // So does this.
	e.t.Cleanup(func() { server.Close() })
	return s
}

func serverTLS(authority *ca.Authority, protocols ...string) *tls.Config {
	return &tls.Config{NextProtos: protocols, GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		return authority.Leaf(hello.ServerName)
	}}
}

func (s *site) http(host, path string) string {
	return fmt.Sprintf("http://%s:%d%s", host, s.plain, path)
}
func (s *site) https(host, path string) string {
	return fmt.Sprintf("https://%s:%d%s", host, s.secure, path)
}

func greet(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, "hello from ", hostOnly(r.Host)) }

// browser is an HTTP client in the guest.
type browser struct {
	*http.Client
	t *testing.T
}

func (e *edge) newBrowser(h2 bool) browser {
	transport := &http.Transport{
		DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
			host, port, _ := net.SplitHostPort(address)
			n, _ := strconv.Atoi(port)
			return e.connect(host, n)
		},
		TLSClientConfig: &tls.Config{RootCAs: e.trusted, NextProtos: []string{"http/1.1"}}, ForceAttemptHTTP2: h2, DisableCompression: true,
	}
	if h2 {
		transport.TLSClientConfig.NextProtos = nil
	}
	e.t.Cleanup(transport.CloseIdleConnections)
	return browser{&http.Client{Transport: transport}, e.t}
}

func eachVersion(t *testing.T, test func(t *testing.T, h2 bool)) {
	t.Run("HTTP1", func(t *testing.T) { test(t, false) })
	t.Run("HTTP2", func(t *testing.T) { test(t, true) })
}

// open takes header fields as "Name: value".
func (b browser) open(method, url string, body io.Reader, fields ...string) *http.Response {
	b.t.Helper()
	req, err := http.NewRequestWithContext(b.t.Context(), method, url, body)
	check(b.t, err)
	for _, field := range fields {
		if name, value, _ := strings.Cut(field, ": "); name == "Host" {
			req.Host = value
		} else {
			req.Header.Add(name, value)
		}
	}
	reply, err := b.Do(req)
	check(b.t, err)
	b.t.Cleanup(func() { reply.Body.Close() })
	return reply
}

// fetch returns the status and the body, with a space between.
func (b browser) fetch(method, url string, fields ...string) string {
	b.t.Helper()
	reply := b.open(method, url, nil, fields...)
	return fmt.Sprint(reply.StatusCode, " ", readAll(b.t, reply.Body))
}

func (b browser) get(url string, fields ...string) string {
	b.t.Helper()
	return b.fetch(http.MethodGet, url, fields...)
}

func (e *edge) mustConnect(host string, port int) *net.TCPConn {
	e.t.Helper()
	conn, err := e.connect(host, port)
	check(e.t, err)
	return conn
}

func readAll(t *testing.T, r io.Reader) string {
	t.Helper()
	text, err := io.ReadAll(r)
	check(t, err)
	return string(text)
}

func send(t *testing.T, w io.Writer, text string) {
	t.Helper()
	_, err := io.WriteString(w, text)
	check(t, err)
}

func hear(t *testing.T, r io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(r, got)
	check(t, err)
	equal(t, "what came", string(got), want)
}

func has(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%q lacks %q", got, part)
		}
	}
}
