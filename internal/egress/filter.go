package egress

import (
	"fmt"
	"net/netip"
	"slices"
)

// Decision is what the rules say of a connection or a request.
type Decision struct {
	Allowed bool
	Match   string // one of the Match constants
	Reason  string // names the rule, if not allowed
}

// Filter applies Rules. It never changes, and its zero value allows everything.
// Names given to it must be canonical.
type Filter struct {
	domains     []string
	allow, deny ranges
	listed      bool // allow_out is not empty
	http        []httpMatcher
}

// Compile checks the rules and readies them for use.
func (r Rules) Compile() (*Filter, error) {
	r, err := r.Normalize()
	if err != nil {
		return nil, err
	}
	f := &Filter{allow: newRanges(r.AllowOut), deny: newRanges(r.DenyOut), listed: len(r.AllowOut) > 0}
	for _, entry := range r.AllowOut {
		if _, isRange := parseRange(entry); !isRange {
			f.domains = append(f.domains, entry)
		}
	}
	for _, rule := range r.HTTP {
		f.http = append(f.http, newHTTPMatcher(rule))
	}
	return f, nil
}

// Judge decides on a connection to addr, made by name unless that is empty. With
// an invalid addr it tells whether the name may be looked up at all: a query is
// a message to whoever owns the domain.
func (f *Filter) Judge(name string, addr netip.Addr) Decision {
	if f.Lists(name) {
		return Decision{Allowed: true, Match: MatchDomain}
	}
	addr = addr.WithZone("").Unmap()
	if _, ok := f.allow.find(addr); ok {
		return Decision{Allowed: true, Match: MatchCIDR}
	}
	what := name
	if name == "" {
		what = addr.String()
	}
	for _, form := range []netip.Addr{addr, EmbeddedIPv4(addr)} {
		if entry, ok := f.deny.find(form); ok {
			reason := fmt.Sprintf("%s is blocked by %s in the sandbox's deny_out", what, entry)
			if f.listed {
				reason += ", and is not in its allow_out"
			}
			return Decision{Match: MatchCIDR, Reason: reason}
		}
	}
	if f.listed {
		return Decision{Match: MatchImplicitDeny, Reason: what + " is not in the sandbox's allow_out"}
	}
	return Decision{Allowed: true, Match: MatchDefault}
}

// Lists reports whether a domain in allow_out covers name.
func (f *Filter) Lists(name string) bool {
	return slices.ContainsFunc(f.domains, func(domain string) bool { return covers(domain, name) })
}

// ranges is the addresses of one list.
type ranges struct {
	list []netip.Prefix
	// all is set if they cover IPv4. A guest has no other family, so that means
	// everything, IPv6 hosts and names not yet looked up included.
	all bool
}

var allIPv4 = netip.MustParsePrefix("0.0.0.0/0")

func newRanges(entries []string) ranges {
	var r ranges
	for _, entry := range entries {
		if prefix, ok := parseRange(entry); ok {
			r.list = append(r.list, prefix)
		}
	}
	slices.SortFunc(r.list, func(a, b netip.Prefix) int { return a.Addr().Compare(b.Addr()) })
	var next uint64 // the first IPv4 address not yet covered
	for _, p := range r.list {
		b := p.Addr().As16()
		if first := uint64(b[12])<<24 | uint64(b[13])<<16 | uint64(b[14])<<8 | uint64(b[15]); p.Addr().Is4() && first <= next {
			next = max(next, first+1<<(32-p.Bits()))
		}
	}
	r.all = next == 1<<32
	return r
}

func (r ranges) find(addr netip.Addr) (netip.Prefix, bool) {
	for _, p := range r.list {
		if p.Contains(addr) {
			return p, true
		}
	}
	return allIPv4, r.all
}

var (
	// endsInIPv4 lists the NAT64, IPv4-compatible and IPv4-translated forms.
	endsInIPv4 = []netip.Prefix{
		netip.MustParsePrefix("64:ff9b::/96"), netip.MustParsePrefix("::/96"), netip.MustParsePrefix("::ffff:0:0:0/96"),
	}
	sixToFour = netip.MustParsePrefix("2002::/16")
)

// EmbeddedIPv4 returns the IPv4 address that addr leads to, or else addr.
func EmbeddedIPv4(addr netip.Addr) netip.Addr {
	b := addr.As16()
	switch {
	case addr.IsLoopback() || addr.IsUnspecified():
		return addr
	case slices.ContainsFunc(endsInIPv4, func(p netip.Prefix) bool { return p.Contains(addr) }):
		return netip.AddrFrom4([4]byte(b[12:]))
	case sixToFour.Contains(addr):
		return netip.AddrFrom4([4]byte(b[2:6]))
	}
	return addr
}
