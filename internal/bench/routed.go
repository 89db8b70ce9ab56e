package bench

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/cgroup"
	"github.com/torpor-sandbox/torpor/internal/gateway"
	"github.com/torpor-sandbox/torpor/internal/hostinfo"
	"github.com/torpor-sandbox/torpor/internal/netns"
)

// routedAddr is in a namespace of the benchmark's own, which leads nowhere else.
var routedAddr, routerAddr = netip.MustParseAddr("203.0.113.2"), netip.MustParseAddr("203.0.113.1")

// routeAround has the kernel forward the packets between the server's only guest
// and routedAddr, past the gateway. So the baseline is that very guest, on any
// engine. It returns a way to listen at that address.
func (r *rig) routeAround(s *server) (listen func() net.Listener) {
	link, far := r.linkOf(s), get(netns.New())
	r.later(func() { far.Close() })
	farFile := get(os.Open(far.Path()))
	defer farFile.Close()
	host := func(addr netip.Addr) *net.IPNet { return netlink.NewIPNet(addr.AsSlice()) }
	raise := func(name string, own, peer netip.Addr) (int, error) {
		end, err := netlink.LinkByName(name)
		if err != nil {
			return 0, err
		}
		return end.Attrs().Index, errors.Join(netlink.AddrAdd(end, &netlink.Addr{IPNet: host(own), Peer: host(peer)}), netlink.LinkSetUp(end))
	}
	must(link.Do(func() error {
		own, err := netlink.LinkByName(gateway.TapName)
		if err != nil {
			return err
		}
		veth := netlink.NewVeth(netlink.NewLinkAttrs())
		veth.Name, veth.MTU, veth.PeerName, veth.PeerNamespace = "near", own.Attrs().MTU, "far", netlink.NsFd(farFile.Fd())
		if err := netlink.LinkAdd(veth); err != nil {
			return err
		}
		index, err := raise("near", routerAddr, routedAddr)
		return errors.Join(err, exempt(), os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0),
			// In the local table, which otherwise claims every address.
			netlink.RouteAdd(&netlink.Route{Table: unix.RT_TABLE_LOCAL, LinkIndex: index, Dst: host(routedAddr), Scope: netlink.SCOPE_LINK}))
	}))
	must(far.Do(func() error {
		_, err := raise("far", routedAddr, routerAddr)
		return errors.Join(err, netlink.RouteAdd(&netlink.Route{Dst: host(gateway.GuestAddr), Gw: routerAddr.AsSlice()}))
	}))
	return func() (l net.Listener) {
		must(far.Do(func() (err error) {
			l, err = net.Listen("tcp4", routedAddr.String()+":0")
			return err
		}))
		return l
	}
}

// linkOf opens the network namespace of the server's only guest.
func (r *rig) linkOf(s *server) *netns.NS {
	group := cgroup.At("torpor-" + get(hostinfo.DirKey(s.data)))
	for _, name := range group.Children() {
		for _, pid := range group.Child(name).PIDs() {
			ns, err := netns.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
			if err != nil {
				continue
			}
			r.later(func() { ns.Close() })
			if ns.Do(func() error {
				own, err := netlink.LinkByName(gateway.TapName)
				if err == nil && own.Attrs().HardwareAddr.String() != gateway.GatewayMAC.String() {
					err = os.ErrNotExist
				}
				return err
			}) == nil {
				return ns
			}
		}
	}
	panic(failure{errors.New("the guest's network namespace was not found")})
}

// exempt lets packets to routedAddr, and those that it sends, past the link's only chain.
func exempt() error {
	c, err := nftables.New()
	if err != nil {
		return err
	}
	chains, err := c.ListChains()
	if err != nil || len(chains) != 1 {
		return errors.Join(err, errors.New("the link's chain was not found"))
	}
	name := make([]byte, unix.IFNAMSIZ)
	copy(name, "near")
	for _, match := range [][]expr.Any{
		{&expr.Payload{Base: expr.PayloadBaseNetworkHeader, Offset: 16, Len: 4, DestRegister: 1}, &expr.Cmp{Register: 1, Data: routedAddr.AsSlice()}},
		{&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: name}},
	} {
		c.InsertRule(&nftables.Rule{Table: chains[0].Table, Chain: chains[0], Exprs: append(match, &expr.Verdict{Kind: expr.VerdictAccept})})
	}
	return c.Flush()
}
