package gateway

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

func TestAnswers(t *testing.T) {
	r := newRig(t, "Pinned.test.=10.1.2.3")
	r.publish("web.test A "+publicV4, "web.test AAAA "+publicV6, "web.test HTTPS 1 . ipv4hint="+publicV4,
		"mail.test MX 10 web.test.", "mail.test TXT hello", "mail.test NS ns.test.", "_x._tcp.test SRV 1 2 3 web.test.",
		"short.corp.test A "+publicV4)
	g := r.newGuest()
	web := g.lookup("web.test")
	if !syntheticRange.Contains(netip.MustParseAddr(web)) || g.lookup("pinned.test") == web {
		t.Errorf("web.test is %s, and pinned.test is %s", web, g.lookup("pinned.test"))
	}
	reverse, err := dns.ReverseAddr(web)
	check(t, err)
	for question, want := range map[string]string{
		"web.test A": "NOERROR " + web, "WEB.test A": "NOERROR " + web,
		"web.test AAAA": "NOERROR", "web.test HTTPS": "NOERROR", "web.test TXT": "NOERROR",
		"mail.test A": "NOERROR", "pinned.test MX": "NOERROR",
		"mail.test MX": "NOERROR 10 web.test.", "mail.test TXT": `NOERROR "hello"`, "mail.test NS": "NOERROR ns.test.",
		"_x._tcp.test SRV": "NOERROR 1 2 3 web.test.",
		"none.test A":      "NXDOMAIN", "none.test AAAA": "NXDOMAIN", "none.test TXT": "NXDOMAIN", "short A": "NXDOMAIN",
		"broken.test A": "SERVFAIL", "broken.test AAAA": "SERVFAIL", "broken.test MX": "SERVFAIL",
		reverse + " PTR": "NOERROR web.test.", "3.2.1.10.in-addr.arpa PTR": "NXDOMAIN",
		`new\010line.test A`: "NXDOMAIN", "web.test ANY": "NOTIMP",
	} {
		name, qtype, _ := strings.Cut(question, " ")
		for _, network := range []string{"udp", "tcp"} {
			for _, server := range []string{GatewayAddr.String(), silentV4, "10.1.2.3"} {
				reply := g.ask(network, server, name, dns.StringToType[qtype])
				got := dns.RcodeToString[reply.Rcode]
				for _, rr := range reply.Answer {
					got += " " + strings.TrimPrefix(rr.String(), rr.Header().String())
				}
				equal(t, fmt.Sprint(question, " over ", network, " to ", server), got, want)
			}
		}
	}
	if open, last := g.Activity(); open != 0 || !last.IsZero() {
		t.Errorf("DNS counted as activity: %d, %v", open, last)
	}
}

func TestLargeAnswerMovesToTCP(t *testing.T) {
	r := newRig(t)
	var records []string
	for i := range 40 {
		records = append(records, fmt.Sprintf("big.test TXT %0200d", i))
	}
	r.publish(records...)
	g := r.newGuest()
	equal(t, "truncated", g.ask("udp", publicV4, "big.test", dns.TypeTXT).Truncated, true)
	equal(t, "records", len(g.ask("tcp", publicV4, "big.test", dns.TypeTXT).Answer), 40)
}

func TestCacheIsSharedAndBounded(t *testing.T) {
	r := newRig(t)
	r.publish("web.test A " + publicV4)
	port := mirror(t, world)
	for range 2 {
		equal(t, "reached", r.newGuest().reach("web.test", port), publicV4)
	}
	equal(t, "upstream queries", r.timesAsked("web.test. A"), 1)
	for i := range 2 * maxCached {
		r.resolver.remember(fmt.Sprint(i), resolution{expires: time.Now().Add(time.Hour)})
	}
	equal(t, "cached", len(r.resolver.cache), maxCached)
}

func TestQueryLimits(t *testing.T) {
	lim := defaultLimits()
	lim.linkQueries, lim.queries, lim.linkStreams = 2, 3, 1
	r := newLimitedRig(t, lim)
	g := r.newGuest()
	rcode := func() int { return g.ask("udp", publicV4, "listed.test", dns.TypeA).Rcode }

	g.queries.TryAcquire(2)
	equal(t, "at the sandbox's limit", rcode(), dns.RcodeServerFailure)
	g.queries.Release(2)
	r.queries.TryAcquire(3)
	equal(t, "at the host's limit", rcode(), dns.RcodeServerFailure)
	r.queries.Release(3)
	for range 10 {
		equal(t, "with room", rcode(), dns.RcodeSuccess)
		eventually(t, "the query's place", func() bool { return g.queries.TryAcquire(2) })
		g.queries.Release(2)
	}

	first, err := g.connect(publicV4, dnsPort)
	check(t, err)
	equal(t, "a second DNS connection", g.reach(publicV4, dnsPort), "reset")
	equal(t, "refusals", r.Refused(), 3)
	g.Suspend()
	wantReset(t, first)
}

func TestDNSSurvivesJunkAndAFailingDisk(t *testing.T) {
	g := newRig(t).newGuest()
	dir := filepath.Join(t.TempDir(), "missing")
	check(t, g.UseNames(filepath.Join(dir, "names")))
	conn, err := g.dial("udp", publicV4, dnsPort)
	check(t, err)
	for _, size := range []int{0, 1, 12, 9000} {
		_, err := conn.Write([]byte(strings.Repeat("\x01", size)))
		check(t, err)
	}
	addr := g.lookup("listed.test")

	check(t, os.Mkdir(dir, 0o700))
	g.Suspend()
	name, _ := loadNames(t, maxNames, filepath.Join(dir, "names")).name(netip.MustParseAddr(addr))
	equal(t, "saved at the pause", name, "listed.test")
}

func TestParseHosts(t *testing.T) {
	got := parseHosts("\ufeff10.0.0.1\tA.test. b # c\r\n# 10.0.0.2 d\n::1 b\nnonsense e\n10.0.0.3\n")
	equal(t, "hosts", fmt.Sprint(got), "map[a.test:[10.0.0.1] b:[10.0.0.1 ::1]]")
}

func FuzzParseHosts(f *testing.F) {
	f.Add("10.0.0.1 a b # c\r\n::1 d")
	f.Fuzz(func(t *testing.T, text string) {
		for name, addrs := range parseHosts(text) {
			if !egress.ValidName(name) || len(addrs) == 0 || !addrs[0].IsValid() {
				t.Errorf("%q has %v", name, addrs)
			}
		}
	})
}

func FuzzAnswer(f *testing.F) {
	for _, name := range []string{"pinned.test.", "1.0.18.198.in-addr.arpa.", "."} {
		for _, qtype := range []uint16{dns.TypeA, dns.TypePTR, dns.TypeTXT} {
			packed, err := new(dns.Msg).SetQuestion(name, qtype).SetEdns0(4096, true).Pack()
			check(f, err)
			f.Add(packed)
		}
	}
	g := New(Config{Resolve: map[string][]netip.Addr{"pinned.test": {netip.MustParseAddr(publicV4)}}})
	g.resolver.upstream.confFile, g.resolver.upstream.hostsFile = os.DevNull, os.DevNull
	l := &Link{g: g, names: newNameTable(8, nil)}
	ended, cancel := context.WithCancel(f.Context())
	cancel()
	f.Fuzz(func(t *testing.T, packed []byte) {
		if os.Getenv(roleEnv) == "" {
			t.Skip("needs root, to keep queries inside a network namespace")
		}
		q := parseQuery(packed)
		if q == nil {
			return
		}
		reply := l.answer(ended, q)
		if _, err := reply.Pack(); err != nil || reply.Id != q.Id || !reply.Response {
			t.Errorf("reply %v: %v", reply, err)
		}
		for _, rr := range reply.Answer {
			if a, ok := rr.(*dns.A); ok && !syntheticRange.Contains(netip.MustParseAddr(a.A.String())) {
				t.Errorf("gave out %v", a)
			}
		}
	})
}
