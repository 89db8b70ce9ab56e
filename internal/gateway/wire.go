package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/netns"
)

// A running guest outlives the server that wired it, so a later release must
// be able to adopt a namespace with these values.
const (
	guestIface   = "eth0"
	gatewayIface = "gw0"
	loIndex      = 1
	dnsPort      = 53
	// mtu is large because gVisor pays by the packet. No packet leaves the link,
	// so the path beyond does not matter.
	mtu = 65000
)

// TapName is the interface that a monitor attaches to.
const TapName = gatewayIface

// The hardware addresses of the two ends.
var (
	GuestMAC   = net.HardwareAddr{0x02, 0x74, 0x70, 0, 0, 2}
	GatewayMAC = net.HardwareAddr{0x02, 0x74, 0x70, 0, 0, 1}
)

var proxyAddr = netip.MustParseAddrPort("127.0.0.1:1")

// wire builds a link in the calling thread's namespace, which must be new.
//
// Both ends of the veth stay here. The engine takes over eth0 and removes its
// address from the kernel. gw0 has no address, so gVisor leaves it alone, and
// the routes that serve it are in the local table, which gVisor does not copy.
func wire() error {
	if err := tune(); err != nil {
		return err
	}
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open netlink: %w", err)
	}
	defer h.Close()

	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.MTU = guestIface, GuestMAC, mtu
	attrs.NumTxQueues, attrs.NumRxQueues = 1, 1 // the default allocates per CPU, then waits for RCU to shrink
	guest := netlink.NewVeth(attrs)
	guest.PeerName, guest.PeerHardwareAddr = gatewayIface, GatewayMAC
	if err := h.LinkAdd(guest); err != nil {
		return fmt.Errorf("add veth pair (the kernel needs the veth module): %w", err)
	}
	gw, err := h.LinkByName(gatewayIface)
	if err != nil {
		return fmt.Errorf("find %s: %w", gatewayIface, err)
	}
	gwIndex := gw.Attrs().Index
	// The order matters: a router cannot be added once its address is local.
	if err := errors.Join(
		h.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loIndex}}),
		h.LinkSetUp(guest),
		h.LinkSetUp(gw),
		h.AddrAdd(guest, &netlink.Addr{IPNet: ipNet(GuestAddr, 30)}),
		h.RouteAdd(&netlink.Route{LinkIndex: guest.Index, Dst: everywhere, Gw: GatewayAddr.AsSlice()}),
		h.NeighAdd(neighbour(guest.Index, GatewayAddr, GatewayMAC)),
		h.NeighAdd(neighbour(gwIndex, GuestAddr, GuestMAC)),
		// This one waits behind eth0's own local route until the engine takes eth0.
		h.RouteAdd(&netlink.Route{
			Table: unix.RT_TABLE_LOCAL, LinkIndex: gwIndex, Dst: ipNet(GuestAddr, 32), Scope: netlink.SCOPE_LINK, Priority: 1,
		}),
		// Only in the local table does this let the kernel send resets and ICMP
		// errors from any address, which it must when no server is running.
		h.RouteAdd(local(everywhere)),
		h.RouteAdd(local(ipNet(GatewayAddr, 32))), // else eth0's subnet hides it at first
	); err != nil {
		return fmt.Errorf("set addresses and routes: %w", err)
	}
	if err := divert(gwIndex); err != nil {
		return err
	}
	return errors.Join(awaitUp(guestIface), awaitUp(gatewayIface))
}

// wireTap builds a link whose gw0 is a tap, with the guest's kernel at its far
// end. That kernel sets its own address, and knows the gateway's MAC without asking.
func wireTap() error {
	if err := tune(); err != nil {
		return err
	}
	tap, err := makeTap()
	if err != nil {
		return fmt.Errorf("add a tap device (the kernel needs the tun module): %w", err)
	}
	if err := errors.Join(
		netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loIndex}}),
		netlink.LinkSetHardwareAddr(tap, GatewayMAC),
		netlink.LinkSetUp(tap),
		netlink.NeighAdd(neighbour(tap.Index, GuestAddr, GuestMAC)),
		netlink.RouteAdd(&netlink.Route{Table: unix.RT_TABLE_LOCAL, LinkIndex: tap.Index, Dst: ipNet(GuestAddr, 32), Scope: netlink.SCOPE_LINK}),
		netlink.RouteAdd(local(everywhere)),
		netlink.RouteAdd(local(ipNet(GatewayAddr, 32))),
	); err != nil {
		return fmt.Errorf("set addresses and routes: %w", err)
	}
	return divert(tap.Index)
}

// makeTap makes a tap to which only the namespace's own user can attach.
func makeTap() (*netlink.Tuntap, error) {
	user, err := netns.User()
	if err != nil {
		return nil, err
	}
	tap := &netlink.Tuntap{
		LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR,
		Owner: uint32(user), Group: uint32(user),
	}
	tap.Name = TapName
	return tap, netlink.LinkAdd(tap)
}

func tune() error {
	for _, s := range [][2]string{
		{"ipv6/conf/default/disable_ipv6", "1"}, // for the veth; lo exists already and keeps ::1
		{"ipv4/icmp_ratemask", "0"},             // every stray datagram gets its "port unreachable"
	} {
		if err := os.WriteFile("/proc/sys/net/"+s[0], []byte(s[1]), 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

var everywhere = ipNet(netip.IPv4Unspecified(), 0)

func local(dst *net.IPNet) *netlink.Route {
	return &netlink.Route{Table: unix.RT_TABLE_LOCAL, LinkIndex: loIndex, Dst: dst, Scope: netlink.SCOPE_HOST, Type: unix.RTN_LOCAL}
}

// awaitUp waits until an interface can send. The kernel notices a carrier in the
// background and drops packets until then, which would cost a retransmission.
func awaitUp(name string) error {
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return fmt.Errorf("find %s: %w", name, err)
		}
		if link.Attrs().OperState == netlink.OperUp {
			return nil
		}
	}
	return fmt.Errorf("%s did not come up", name)
}

// divert installs this chain, with policy drop:
//
//	iif lo accept
//	iif gw0 ip saddr GuestAddr meta l4proto tcp tproxy to proxyAddr
//	iif gw0 ip saddr GuestAddr meta l4proto tcp accept
//	iif gw0 ip saddr GuestAddr meta l4proto udp accept
//
// What is accepted but has no socket gets a reset or "port unreachable". The
// policy drops forged sources, pings (the kernel would answer for any address),
// and the kernel's copy of each packet that eth0 receives for the guest.
func divert(gwIndex int) error {
	c, err := nftables.New()
	if err != nil {
		return fmt.Errorf("open nftables: %w", err)
	}
	table := c.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "torpor"})
	chain := c.AddChain(&nftables.Chain{
		Table: table, Name: "divert", Type: nftables.ChainTypeFilter, Policy: new(nftables.ChainPolicyDrop),
		Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityMangle,
	})
	from := func(index int) []expr.Any {
		return []expr.Any{
			&expr.Meta{Key: expr.MetaKeyIIF, Register: 1},
			&expr.Cmp{Register: 1, Data: binaryutil.NativeEndian.PutUint32(uint32(index))},
		}
	}
	fromGuest := func(proto byte) []expr.Any {
		return append(from(gwIndex),
			&expr.Payload{Base: expr.PayloadBaseNetworkHeader, Offset: 12, Len: 4, DestRegister: 1},
			&expr.Cmp{Register: 1, Data: GuestAddr.AsSlice()},
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
			&expr.Cmp{Register: 1, Data: []byte{proto}},
		)
	}
	accept := &expr.Verdict{Kind: expr.VerdictAccept}
	for _, rule := range [][]expr.Any{
		append(from(loIndex), accept),
		append(fromGuest(unix.IPPROTO_TCP),
			&expr.Immediate{Register: 1, Data: proxyAddr.Addr().AsSlice()},
			&expr.Immediate{Register: 2, Data: binaryutil.BigEndian.PutUint16(proxyAddr.Port())},
			&expr.TProxy{Family: unix.NFPROTO_IPV4, RegAddr: 1, RegPort: 2},
		),
		append(fromGuest(unix.IPPROTO_TCP), accept),
		append(fromGuest(unix.IPPROTO_UDP), accept),
	} {
		c.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rule})
	}
	if err := c.Flush(); err != nil {
		return fmt.Errorf("add tproxy rule (the kernel needs the nf_tables and nft_tproxy modules): %w", err)
	}
	return nil
}

// checkWired guards against a stale process id, which could lead to any
// namespace, the host's included.
func checkWired() error {
	gw, err := netlink.LinkByName(gatewayIface)
	if err != nil {
		return fmt.Errorf("not a sandbox's namespace: find %s: %w", gatewayIface, err)
	}
	if !bytes.Equal(gw.Attrs().HardwareAddr, GatewayMAC) {
		return fmt.Errorf("not a sandbox's namespace: %s has a foreign address", gatewayIface)
	}
	return nil
}

func ipNet(addr netip.Addr, bits int) *net.IPNet {
	return &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(bits, addr.BitLen())}
}

func neighbour(index int, addr netip.Addr, mac net.HardwareAddr) *netlink.Neigh {
	return &netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: addr.AsSlice(), HardwareAddr: mac}
}
