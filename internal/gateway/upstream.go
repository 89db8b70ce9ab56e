package gateway

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

const (
	// upstreamTimeout covers one question, over all servers and attempts.
	upstreamTimeout = 8 * time.Second
	attemptTimeout  = 2 * time.Second
	// settingsAge is how soon a change to the host's files is noticed.
	settingsAge = 5 * time.Second
)

// upstream asks the host's name servers. net.Resolver will not do: it reports a
// name that does not exist and one that lacks the record alike, and hides TTLs.
// The host's search domains are not used.
type upstream struct {
	confFile, hostsFile string

	mu      sync.Mutex
	current hostSettings
	readAt  time.Time
}

type hostSettings struct {
	servers []string
	hosts   map[string][]netip.Addr
}

func (u *upstream) settings() hostSettings {
	u.mu.Lock()
	defer u.mu.Unlock()
	if time.Since(u.readAt) < settingsAge {
		return u.current
	}
	// As in the C library, a missing file is an empty one.
	hosts, _ := os.ReadFile(u.hostsFile)
	text, _ := os.ReadFile(u.confFile)
	u.current, u.readAt = hostSettings{hosts: parseHosts(string(hosts))}, time.Now()
	if conf, err := dns.ClientConfigFromReader(strings.NewReader(trim(string(text)))); err == nil {
		for _, server := range conf.Servers {
			if _, err := netip.ParseAddr(server); err == nil {
				u.current.servers = append(u.current.servers, net.JoinHostPort(server, conf.Port))
			}
		}
	}
	if len(u.current.servers) == 0 {
		u.current.servers = []string{"127.0.0.1:53"}
	}
	return u.current
}

func parseHosts(text string) map[string][]netip.Addr {
	hosts := map[string][]netip.Addr{}
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		fields := strings.Fields(trim(line))
		if len(fields) < 2 {
			continue
		}
		addr, ok := parseAddr(fields[0])
		for _, name := range fields[1:] {
			if name = egress.CanonicalName(name); ok && egress.ValidName(name) {
				hosts[name] = appendNew(hosts[name], addr)
			}
		}
	}
	return hosts
}

// query returns the answer section and one of NOERROR, NXDOMAIN and SERVFAIL.
func (u *upstream) query(ctx context.Context, name string, qtype uint16) ([]dns.RR, int) {
	ctx, cancel := context.WithTimeout(ctx, upstreamTimeout)
	defer cancel()
	servers := u.settings().servers
	for range 2 {
		silent := false
		for _, server := range servers {
			q := new(dns.Msg).SetQuestion(dns.Fqdn(name), qtype).SetEdns0(maxDatagram, false)
			reply, err := askServer(ctx, "udp", server, q)
			if err == nil && reply.Rcode == dns.RcodeFormatError {
				q.Extra = nil // a server from before EDNS
				reply, err = askServer(ctx, "udp", server, q)
			}
			// A datagram that was cut short, by the server or by our buffer, may
			// come with an error.
			if reply != nil && (reply.Truncated || err != nil) {
				reply, err = askServer(ctx, "tcp", server, q)
			}
			if err != nil {
				silent = true
			} else if reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError {
				return reply.Answer, reply.Rcode
			}
		}
		if !silent {
			break
		}
	}
	return nil, dns.RcodeServerFailure
}

func askServer(ctx context.Context, network, server string, q *dns.Msg) (*dns.Msg, error) {
	client := dns.Client{Net: network, Timeout: attemptTimeout}
	conn, err := client.DialContext(ctx, server)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })() // the client heeds only deadlines
	reply, _, err := client.ExchangeWithConnContext(ctx, q, conn)
	if err != nil || reply.Rcode == dns.RcodeFormatError {
		return reply, err
	}
	if want := q.Question[0]; !reply.Response || len(reply.Question) != 1 ||
		reply.Question[0].Qtype != want.Qtype || !strings.EqualFold(reply.Question[0].Name, want.Name) {
		return nil, errors.New("reply to another question")
	}
	return reply, nil
}
