package gateway

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

// blocked lists the ranges that are not the public internet.
var blocked = prefixes(
	"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16",
	"172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/4", "240.0.0.0/4",
	"168.63.129.16/32", // Azure's host agent
	"192.0.0.0/24",     // protocol assignments, and an Oracle metadata address
	"::/127", "fc00::/7", "fe80::/10", "fec0::/10", "ff00::/8",
	// Local NAT64 and Teredo lead to IPv4 addresses that cannot be told for sure.
	"64:ff9b:1::/48", "2001::/32",
)

// target is one address that the gateway is about to dial for a guest.
type target struct {
	name string // empty if the guest connected to a bare address
	addr netip.AddrPort
}

// policy is the operator's word on what guests may reach. A sandbox's own rules
// can only narrow it.
type policy struct {
	allow  []netip.Prefix
	pinned map[string][]netip.Addr
}

// judge is asked about every address before it is dialled. host lists the
// host's own addresses. The error is written for the operator.
func (p policy) judge(t target, host []netip.Prefix) error {
	addr := t.addr.Addr().WithZone("").Unmap()
	if slices.Contains(p.pinned[t.name], addr) {
		return nil
	}
	final := egress.EmbeddedIPv4(addr)
	var what string
	switch {
	case contains(host, addr) && !contains(p.allow, addr):
		final, what = addr, "an address of this host"
	case contains(p.allow, final):
		return nil
	case contains(host, final):
		what = "an address of this host"
	case contains(blocked, final):
		what = "not a public address"
	default:
		return nil
	}
	return fmt.Errorf("%s is %s; to let every sandbox reach it, start the server with --allow-private %s",
		final, what, netip.PrefixFrom(final, final.BitLen()))
}

// hostAddrs lists the addresses of the host's interfaces. It is asked for each
// connection: a cache would leave a new address open for a while.
func hostAddrs() ([]netip.Prefix, error) {
	list, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for try := 0; errors.Is(err, netlink.ErrDumpInterrupted) && try < 5; try++ {
		list, err = netlink.AddrList(nil, netlink.FAMILY_ALL)
	}
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	host := make([]netip.Prefix, 0, len(list))
	for _, a := range list {
		if a.IPNet == nil {
			continue
		}
		addr, _ := netip.AddrFromSlice(a.IP)
		addr = addr.Unmap()
		bits := addr.BitLen()
		if a.LinkIndex == loIndex && addr.Is4() {
			// On lo, Linux answers for the whole subnet.
			bits, _ = a.Mask.Size()
		}
		host = append(host, netip.PrefixFrom(addr, bits))
	}
	return host, nil
}

func contains(list []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(list, func(p netip.Prefix) bool { return p.Contains(addr) })
}

func prefixes(texts ...string) []netip.Prefix {
	list := make([]netip.Prefix, len(texts))
	for i, text := range texts {
		list[i] = netip.MustParsePrefix(text)
	}
	return list
}
