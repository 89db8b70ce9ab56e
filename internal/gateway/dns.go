package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

const (
	// maxDatagram is the customary EDNS size, and the largest query read over UDP.
	maxDatagram = 1232
	// syntheticTTL is short so that names in use stay fresh in the name table.
	syntheticTTL = 60
	// streamIdle is how long a DNS connection may take over one query.
	streamIdle = 20 * time.Second
)

// queryLoop serves DNS over UDP. dns.Server is not used because it wakes every
// two seconds.
func (l *Link) queryLoop() {
	buf := make([]byte, maxDatagram)
	oob := make([]byte, unix.CmsgSpace(unix.SizeofInet4Pktinfo))
	for {
		n, oobn, _, from, err := l.udp.ReadMsgUDPAddrPort(buf, oob)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			l.warn("cannot read a sandbox's DNS query", "error", err)
			time.Sleep(retryDelay)
			continue
		}
		q := parseQuery(buf[:n])
		if q == nil || oobn < unix.CmsgLen(unix.SizeofInet4Pktinfo) {
			continue
		}
		// Reply from the address that was asked, the last field of in_pktinfo.
		source := unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: [4]byte(oob[unix.CmsgLen(8):])})
		send := func(reply *dns.Msg) {
			size := dns.MinMsgSize
			if opt := q.IsEdns0(); opt != nil {
				size = int(opt.UDPSize())
			}
			reply.Truncate(size)
			if packed, err := reply.Pack(); err == nil {
				_, _, _ = l.udp.WriteMsgUDPAddrPort(packed, source, from) // the guest asks again
			}
		}
		if !l.beginQuery() {
			send(newReply(q, dns.RcodeServerFailure))
			continue
		}
		l.wg.Go(func() {
			defer l.endQuery()
			send(l.answer(l.ctx, q))
		})
	}
}

// serveStream serves DNS over one TCP connection, a query at a time.
func (l *Link) serveStream(ctx context.Context, guest *net.TCPConn) {
	defer guest.Close()
	defer context.AfterFunc(ctx, func() { guest.Close() })()
	conn := dns.Conn{Conn: guest}
	for {
		_ = guest.SetDeadline(time.Now().Add(streamIdle)) // if closed, the read fails
		packed, err := conn.ReadMsgHeader(nil)
		if err != nil {
			_ = guest.SetLinger(-1) // the last reply may still be queued
			return
		}
		q := parseQuery(packed)
		if q == nil {
			return
		}
		reply := newReply(q, dns.RcodeServerFailure)
		if l.beginQuery() {
			reply = l.answer(ctx, q)
			l.endQuery()
		}
		reply.Truncate(dns.MaxMsgSize)
		if conn.WriteMsg(reply) != nil {
			return
		}
	}
}

func (l *Link) beginQuery() bool {
	if !l.queries.TryAcquire(1) {
		l.refuseQuery("", egress.MatchLimit, fmt.Sprintf("the sandbox is at its limit of %d DNS queries in flight", l.g.limits.linkQueries))
		return false
	}
	if !l.g.queries.TryAcquire(1) {
		l.queries.Release(1)
		l.refuseQuery("", egress.MatchLimit, fmt.Sprintf("the host is at its limit of %d DNS queries in flight", l.g.limits.queries))
		return false
	}
	return true
}

func (l *Link) refuseQuery(name, match, reason string) {
	e := l.blocked(netip.AddrPortFrom(GatewayAddr, dnsPort), match, reason)
	e.Host = name
	l.refuse(e)
}

// recordNoAddress logs what would have been a connection, had the name resolved.
func (l *Link) recordNoAddress(name string, rcode int) {
	reason := "the name has no address"
	if rcode == dns.RcodeServerFailure {
		reason = "the host's name servers failed or did not answer"
	}
	l.journal.record(egress.Event{Kind: egress.KindConnection, Time: time.Now(), Host: name, DstPort: dnsPort, Verdict: egress.Failed, Reason: reason})
}

func (l *Link) endQuery() {
	l.g.queries.Release(1)
	l.queries.Release(1)
}

// parseQuery returns nil for what deserves no reply.
func parseQuery(packed []byte) *dns.Msg {
	q := new(dns.Msg)
	if len(packed) > maxDatagram || q.Unpack(packed) != nil || q.Response {
		return nil
	}
	return q
}

func newReply(q *dns.Msg, rcode int) *dns.Msg {
	reply := new(dns.Msg).SetRcode(q, rcode)
	reply.RecursionAvailable = true
	if q.IsEdns0() != nil {
		reply.SetEdns0(maxDatagram, false)
	}
	return reply
}

// answer replies to one query. Nothing of the guest's message but the name and
// type goes upstream, and that only if the rules allow the name. No real address
// record comes back.
func (l *Link) answer(ctx context.Context, q *dns.Msg) *dns.Msg {
	if len(q.Question) != 1 {
		return newReply(q, dns.RcodeFormatError)
	}
	question := q.Question[0]
	if q.Opcode != dns.OpcodeQuery || question.Qclass != dns.ClassINET {
		return newReply(q, dns.RcodeNotImplemented)
	}
	reply := newReply(q, dns.RcodeSuccess)
	name := egress.CanonicalName(question.Name)
	if name != "" && !egress.ValidName(name) {
		reply.Rcode = dns.RcodeNameError
		return reply
	}
	t := l.current()
	if t == nil {
		return newReply(q, dns.RcodeServerFailure)
	}
	// withheld reports whether the name must not go upstream.
	withheld := func() bool {
		d := t.Judge(name, netip.Addr{})
		if d.Allowed || len(l.g.resolver.local(name)) > 0 {
			return false
		}
		if !slices.Contains([]uint16{dns.TypeAAAA, dns.TypeHTTPS, dns.TypeSVCB}, question.Qtype) { // they come with an A
			l.refuseQuery(name, d.Match, "the name was not looked up: "+d.Reason)
		}
		return true
	}
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: syntheticTTL}
	switch question.Qtype {
	case dns.TypeA, dns.TypeAAAA, dns.TypeHTTPS, dns.TypeSVCB:
		// The last three carry real addresses, so they are always empty.
		// A blocked name gets an address too, where the guest will be told why.
		exists := withheld()
		if !exists {
			res := l.g.lookup(ctx, name)
			reply.Rcode, exists = res.rcode, len(res.addrs) > 0
			if !exists && question.Qtype == dns.TypeA {
				l.recordNoAddress(name, res.rcode)
			}
		}
		if question.Qtype == dns.TypeA && exists && name != "" {
			reply.Answer = []dns.RR{&dns.A{Hdr: header, A: l.names.addr(name).AsSlice()}}
		}
	case dns.TypePTR:
		// Not forwarded: that would list the machines of the host's network.
		if host, ok := l.names.name(reverseAddr(name)); ok {
			reply.Answer = []dns.RR{&dns.PTR{Hdr: header, Ptr: dns.Fqdn(host)}}
		} else {
			reply.Rcode = dns.RcodeNameError
		}
	case dns.TypeTXT, dns.TypeMX, dns.TypeSRV, dns.TypeNS, dns.TypeCNAME, dns.TypeSOA, dns.TypeCAA:
		if len(l.g.resolver.local(name)) > 0 || withheld() {
			break
		}
		reply.Answer, reply.Rcode = l.g.resolver.upstream.query(ctx, name, question.Qtype)
		reply.Answer = slices.DeleteFunc(reply.Answer, func(rr dns.RR) bool {
			return rr.Header().Rrtype != question.Qtype && rr.Header().Rrtype != dns.TypeCNAME
		})
	default:
		reply.Rcode = dns.RcodeNotImplemented
	}
	return reply
}

// reverseAddr returns the address of a name under in-addr.arpa, or else zero.
func reverseAddr(name string) netip.Addr {
	digits, found := strings.CutSuffix(name, ".in-addr.arpa")
	addr, err := netip.ParseAddr(digits)
	if !found || err != nil || !addr.Is4() {
		return netip.Addr{}
	}
	b := addr.As4()
	return netip.AddrFrom4([4]byte{b[3], b[2], b[1], b[0]})
}
