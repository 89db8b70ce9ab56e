package gateway

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/http/httpproxy"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

// probeAge is how long the host is known to lack public DNS.
const probeAge = time.Minute

var (
	errProxy = errors.New("the host's proxy")
	// errPolicy is the refusal of a proxy that has rules of its own.
	errPolicy = errors.New("refused")
)

// hostProxy is the host's way out, if it has none that is direct.
type hostProxy struct {
	set   bool
	find  func(*url.URL) (*url.URL, error)
	roots *x509.CertPool

	mu        sync.Mutex
	publicDNS bool // once seen it stays, so that no guest gains by making DNS fail
	probedAt  time.Time
}

func newHostProxy(cfg httpproxy.Config, roots *x509.CertPool) *hostProxy {
	cfg.HTTPProxy = cmp.Or(cfg.HTTPProxy, cfg.HTTPSProxy)
	return &hostProxy{set: cfg.HTTPProxy != "", find: cfg.ProxyFunc(), roots: roots}
}

// pick returns the proxy for a destination, or nil to dial it directly, as the
// private addresses that the operator has opened always are.
func (p *hostProxy) pick(host string, addrs []netip.Addr, port uint16) (*url.URL, error) {
	if !p.set || slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return contains(blocked, egress.EmbeddedIPv4(addr)) }) {
		return nil, nil
	}
	scheme := "https"
	if port == 80 {
		scheme = "http"
	}
	find := func(host string) (*url.URL, error) {
		return p.find(&url.URL{Scheme: scheme, Host: net.JoinHostPort(host, strconv.Itoa(int(port)))})
	}
	proxy, err := find(host)
	if proxy != nil && addrs[0].IsValid() { // NO_PROXY may hold ranges
		proxy, err = find(addrs[0].String())
	}
	if err != nil || proxy != nil && proxy.Scheme != "http" && proxy.Scheme != "https" {
		// The URL is not quoted, as it may hold a password.
		return nil, fmt.Errorf("%w must be an http or https URL; correct the server's HTTPS_PROXY and HTTP_PROXY", errProxy)
	}
	return proxy, nil
}

// dial asks the proxy for an address that was judged. Only a proxy that refuses
// this, and so has rules of its own, is given the name to look up by itself.
func (p *hostProxy) dial(ctx context.Context, proxy *url.URL, host string, addrs []netip.Addr, port uint16) (uplink, netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	var conn net.Conn
	err := errPolicy
	for _, addr := range addrs[:min(len(addrs), maxRacing)] {
		if !addr.IsValid() {
			break
		}
		if conn, err = p.tunnel(ctx, proxy, netip.AddrPortFrom(addr, port).String()); err == nil {
			return uplink{Conn: conn}, addr, nil
		} else if errors.Is(err, errPolicy) {
			break
		}
	}
	if errors.Is(err, errPolicy) && host != addrs[0].String() {
		conn, err = p.tunnel(ctx, proxy, net.JoinHostPort(host, strconv.Itoa(int(port))))
	}
	outside := uplink{Conn: conn}
	if errors.Is(err, errPolicy) && port == 80 { // most allow tunnels to 443 only
		// The transport is given a connection that has its TLS already.
		outside.forwarder = &url.URL{Scheme: "http", User: proxy.User, Host: proxy.Host}
		outside.Conn, err = p.open(ctx, proxy)
	}
	if err != nil {
		return uplink{}, netip.Addr{}, fmt.Errorf("%w: %w", errProxy, err)
	}
	return outside, addrs[0], nil
}

func (p *hostProxy) open(ctx context.Context, proxy *url.URL) (net.Conn, error) {
	dialer := net.Dialer{KeepAliveConfig: keepAlive}
	port := cmp.Or(proxy.Port(), map[string]string{"http": "80", "https": "443"}[proxy.Scheme])
	conn, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), port))
	if err != nil {
		return nil, err
	}
	resetOnClose(conn.(*net.TCPConn))
	if proxy.Scheme == "http" {
		return conn, nil
	}
	secure := tls.Client(conn, &tls.Config{ServerName: proxy.Hostname(), RootCAs: p.roots})
	if err := secure.HandshakeContext(ctx); err != nil {
		conn.Close()
		return nil, err
	}
	return secure, nil
}

func (p *hostProxy) tunnel(ctx context.Context, proxy *url.URL, target string) (net.Conn, error) {
	conn, err := p.open(ctx, proxy)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err = askTunnel(conn, proxy.User, target)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func askTunnel(conn net.Conn, user *url.Userinfo, target string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: target}, Host: target, Header: http.Header{"User-Agent": {"torpor"}}}
	if user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	// A byte at a time, since the host's greeting may follow.
	var head []byte
	for next := make([]byte, 1); !bytes.HasSuffix(head, []byte("\n\r\n")) && !bytes.HasSuffix(head, []byte("\n\n")); head = append(head, next...) {
		if len(head) > maxHead {
			return errLongHead
		}
		if _, err := io.ReadFull(conn, next); err != nil {
			return err
		}
	}
	reply, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(head)), request)
	switch {
	case err != nil:
		return err
	case reply.StatusCode == http.StatusForbidden || reply.StatusCode == http.StatusMethodNotAllowed:
		return fmt.Errorf("%w %s with %s; if the host can reach it directly, add it to the server's NO_PROXY", errPolicy, target, reply.Status)
	case reply.StatusCode/100 != 2:
		return fmt.Errorf("answered %s for %s", reply.Status, target)
	}
	return nil
}

// lookup is the resolver's, but on a host that has a proxy and no public DNS it
// takes a public-looking name to exist, at an address that only the proxy knows.
func (g *Gateway) lookup(ctx context.Context, name string) resolution {
	res := g.resolver.lookup(ctx, name)
	if len(res.addrs) > 0 || !g.hostProxy.set || !looksPublic(name) {
		return res
	}
	unknown := []netip.Addr{{}}
	if proxy, _ := g.hostProxy.pick(name, unknown, 443); proxy == nil || g.hasPublicDNS(ctx) {
		return res
	}
	return resolution{addrs: unknown}
}

func (g *Gateway) hasPublicDNS(ctx context.Context) bool {
	p := g.hostProxy
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.publicDNS && time.Since(p.probedAt) >= probeAge {
		records, _ := g.resolver.upstream.query(context.WithoutCancel(ctx), "com", dns.TypeNS)
		p.publicDNS, p.probedAt = len(records) > 0, time.Now()
	}
	return p.publicDNS
}

// looksPublic is false for names that a proxy would take for an address or for a neighbour.
func looksPublic(name string) bool {
	dot := strings.LastIndexByte(name, '.')
	top := name[dot+1:]
	return dot > 0 && top[0] >= 'a' && !slices.Contains([]string{"arpa", "corp", "home", "internal", "lan", "local", "localdomain", "localhost"}, top)
}
