package gateway

import (
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/http/httpproxy"

	"github.com/torpor-sandbox/torpor/internal/ca"
	"github.com/torpor-sandbox/torpor/internal/egress"
)

// Config holds the operator's exceptions. The zero value has none.
type Config struct {
	// AllowPrivate lists ranges that guests may reach although they are private
	// or the host's own.
	AllowPrivate []netip.Prefix
	// Resolve fixes the addresses of names. Guests may reach those addresses,
	// private or not, by that name.
	Resolve map[string][]netip.Addr
	// Logger receives refusals. Nil means slog.Default().
	Logger *slog.Logger
	// Source gives each sandbox its rules and secrets. With none, every link may
	// reach every public address.
	Source Source
	// Sink receives the network log. It may be nil.
	Sink Sink
	// CA signs for the hosts that are intercepted. With none, TLS to them fails.
	CA *ca.Authority
	// Roots verify those hosts, and an https proxy. Nil means the host's trust store.
	Roots *x509.CertPool
	// Proxy is the way out. Nil means HTTPS_PROXY, HTTP_PROXY and NO_PROXY.
	Proxy *httpproxy.Config
}

// ParseConfig reads the values of --allow-private (CIDR or IP) and --resolve
// (NAME=IP). Its error names every bad value.
func ParseConfig(allowPrivate, resolve []string) (Config, error) {
	var cfg Config
	var errs []error
	for _, value := range allowPrivate {
		prefix, ok := parsePrefix(value)
		if !ok {
			errs = append(errs, fmt.Errorf("--allow-private %q: want a range or an address, such as 10.0.0.0/8 or 192.168.1.20", value))
			continue
		}
		cfg.AllowPrivate = append(cfg.AllowPrivate, prefix)
	}
	for _, value := range resolve {
		rawName, rawAddr, found := strings.Cut(value, "=")
		name := egress.CanonicalName(trim(rawName))
		addr, ok := parseAddr(rawAddr)
		_, nameIsAddr := parseAddr(name)
		switch {
		case !found || nameIsAddr:
			errs = append(errs, fmt.Errorf("--resolve %q: want NAME=IP, such as db.internal=10.0.0.5", value))
		case !egress.ValidName(name):
			errs = append(errs, fmt.Errorf("--resolve %q: %q is not a host name; use ASCII letters, digits, hyphens and dots, with no wildcard or port", value, name))
		case !ok:
			errs = append(errs, fmt.Errorf("--resolve %q: %q is not an IP address; give one address, with no port, and repeat the flag for more", value, trim(rawAddr)))
		default:
			if cfg.Resolve == nil {
				cfg.Resolve = map[string][]netip.Addr{}
			}
			cfg.Resolve[name] = appendNew(cfg.Resolve[name], addr)
		}
	}
	if len(errs) > 0 {
		return Config{}, errors.Join(errs...)
	}
	return cfg, nil
}

// normalized returns a copy in the form that lookups compare against.
func (c Config) normalized() Config {
	out := c
	out.AllowPrivate, out.Resolve = nil, map[string][]netip.Addr{}
	if out.Logger == nil {
		out.Logger = slog.Default()
	}
	if out.Proxy == nil {
		out.Proxy = httpproxy.FromEnvironment()
	}
	for _, prefix := range c.AllowPrivate {
		out.AllowPrivate = append(out.AllowPrivate, canonicalPrefix(prefix))
	}
	for name, addrs := range c.Resolve {
		if name = egress.CanonicalName(name); !egress.ValidName(name) {
			continue // the empty name would stand for every bare address
		}
		for _, addr := range addrs {
			out.Resolve[name] = appendNew(out.Resolve[name], addr.Unmap())
		}
	}
	return out
}

func trim(s string) string {
	return strings.TrimSpace(strings.TrimPrefix(strings.TrimSpace(s), "\ufeff"))
}

func parseAddr(s string) (netip.Addr, bool) {
	s = trim(s)
	if strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]") {
		s = s[1 : len(s)-1]
	}
	addr, err := netip.ParseAddr(s)
	return addr.Unmap(), err == nil && addr.Zone() == ""
}

func parsePrefix(s string) (netip.Prefix, bool) {
	if rawAddr, bits, found := strings.Cut(s, "/"); found {
		prefix, err := netip.ParsePrefix(trim(rawAddr) + "/" + trim(bits))
		return canonicalPrefix(prefix), err == nil
	}
	addr, ok := parseAddr(s)
	return netip.PrefixFrom(addr, addr.BitLen()), ok
}

func canonicalPrefix(p netip.Prefix) netip.Prefix {
	if p.Addr().Is4In6() && p.Bits() >= 96 {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	return p.Masked()
}

func appendNew(addrs []netip.Addr, addr netip.Addr) []netip.Addr {
	if slices.Contains(addrs, addr) {
		return addrs
	}
	return append(addrs, addr)
}
