package gateway

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

// strayHead is enough of a packet for the longest IP header and the UDP ports.
const strayHead = 64

// listenStray opens a socket that gets a copy of each datagram that is not DNS.
// The kernel refuses those by itself; the copy is for the log.
func listenStray() (*net.IPConn, error) {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LDX | unix.BPF_B | unix.BPF_MSH},      // the size of the IP header
		{Code: unix.BPF_LD | unix.BPF_H | unix.BPF_IND, K: 2}, // the destination port
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: dnsPort, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K},
		{Code: unix.BPF_RET | unix.BPF_K, K: strayHead},
	}
	lc := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		var setErr error
		err := c.Control(func(fd uintptr) {
			setErr = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
		})
		return errors.Join(err, setErr)
	}}
	conn, err := lc.ListenPacket(context.Background(), "ip4:17", "0.0.0.0")
	if err != nil {
		return nil, fmt.Errorf("open a raw socket: %w", err)
	}
	return conn.(*net.IPConn), nil
}

// strayLoop logs refused datagrams: of a run to one place, one a second. In a
// flood it falls behind, and the kernel drops the copies.
func (l *Link) strayLoop() {
	pace := rate.NewLimiter(200, 200)
	packet := make([]byte, strayHead)
	var last netip.AddrPort
	var lastAt time.Time
	for pace.Wait(l.ctx) == nil {
		n, _, _, _, err := l.stray.ReadMsgIP(packet, nil)
		ports := int(packet[0]&0x0f) * 4
		if err != nil || n < max(ports, 20)+4 || netip.AddrFrom4([4]byte(packet[12:])) != GuestAddr {
			continue
		}
		dst := netip.AddrPortFrom(netip.AddrFrom4([4]byte(packet[16:])), binary.BigEndian.Uint16(packet[ports+2:]))
		if dst.Port() != dnsPort && (dst != last || time.Since(lastAt) >= time.Second) {
			last, lastAt = dst, time.Now()
			l.refuse(l.blocked(dst, egress.MatchProtocol, "UDP is blocked, but for DNS"))
		}
	}
}
