package gateway

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/singleflight"
)

const (
	maxCached = 4096
	// maxCacheAge is short because guests cannot flush the cache.
	maxCacheAge = 30 * time.Second
	// missCacheAge is how long a name is known to have no address.
	missCacheAge = 2 * time.Second
	// maxAddrs bounds the addresses kept for a name, in each family.
	maxAddrs = 8
	// familyWait is how long IPv4 addresses wait for the IPv6 ones. Some
	// resolvers never answer AAAA.
	familyWait = 250 * time.Millisecond
)

// resolution is what is known of a name. With no addresses, rcode tells a name
// that has none from one that does not exist and from a failure.
type resolution struct {
	addrs   []netip.Addr
	rcode   int
	expires time.Time
}

// resolver finds the real addresses of names, for all sandboxes.
type resolver struct {
	pinned   map[string][]netip.Addr
	upstream *upstream
	flights  singleflight.Group

	mu    sync.Mutex
	cache map[string]resolution
}

func newResolver(pinned map[string][]netip.Addr) *resolver {
	return &resolver{
		pinned:   pinned,
		upstream: &upstream{confFile: "/etc/resolv.conf", hostsFile: "/etc/hosts"},
		cache:    map[string]resolution{},
	}
}

// local returns the addresses that --resolve or the host's hosts file gives name.
func (r *resolver) local(name string) []netip.Addr {
	if addrs := r.pinned[name]; len(addrs) > 0 {
		return addrs
	}
	return r.upstream.settings().hosts[name]
}

// lookup resolves a canonical name. The caller must not change the addresses.
func (r *resolver) lookup(ctx context.Context, name string) resolution {
	if addrs := r.local(name); len(addrs) > 0 {
		return resolution{addrs: addrs}
	}
	r.mu.Lock()
	res := r.cache[name]
	r.mu.Unlock()
	if time.Now().Before(res.expires) {
		return res
	}
	flight := r.flights.DoChan(name, func() (any, error) {
		// Other sandboxes may be waiting too, so only upstreamTimeout ends this.
		res := r.fetch(context.WithoutCancel(ctx), name)
		r.remember(name, res)
		return res, nil
	})
	select {
	case done := <-flight:
		return done.Val.(resolution)
	case <-ctx.Done():
		return resolution{rcode: dns.RcodeServerFailure}
	}
}

func (r *resolver) remember(name string, res resolution) {
	if !time.Now().Before(res.expires) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for victim := range r.cache { // in random order
		if len(r.cache) < maxCached {
			break
		}
		delete(r.cache, victim)
	}
	r.cache[name] = res
}

// fetch asks for both families and alternates them, IPv4 first.
func (r *resolver) fetch(ctx context.Context, name string) resolution {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pending := make(chan resolution, 1)
	go func() { pending <- r.fetchFamily(ctx, name, dns.TypeAAAA) }()
	v4 := r.fetchFamily(ctx, name, dns.TypeA)
	if len(v4.addrs) > 0 || v4.rcode == dns.RcodeNameError {
		defer time.AfterFunc(familyWait, cancel).Stop()
	}
	v6 := <-pending
	switch {
	case len(v4.addrs) == 0 && len(v6.addrs) > 0:
		if v4.rcode == dns.RcodeServerFailure {
			v6.expires = time.Time{} // the host may have no IPv6, so ask again next time
		}
		return v6
	case len(v4.addrs) == 0 && v4.rcode == dns.RcodeSuccess && v6.rcode == dns.RcodeServerFailure:
		return v6
	case len(v6.addrs) == 0:
		return v4
	}
	both := resolution{expires: v4.expires}
	if v6.expires.Before(both.expires) {
		both.expires = v6.expires
	}
	for i := range maxAddrs {
		for _, family := range [][]netip.Addr{v4.addrs, v6.addrs} {
			if i < len(family) {
				both.addrs = append(both.addrs, family[i])
			}
		}
	}
	return both
}

func (r *resolver) fetchFamily(ctx context.Context, name string, qtype uint16) resolution {
	records, rcode := r.upstream.query(ctx, name, qtype)
	res := resolution{rcode: rcode}
	if rcode == dns.RcodeServerFailure {
		return res
	}
	age := maxCacheAge
	for _, rr := range records {
		age = min(age, time.Duration(rr.Header().Ttl)*time.Second)
		var ip []byte
		switch rr := rr.(type) {
		case *dns.A:
			ip = rr.A
		case *dns.AAAA:
			ip = rr.AAAA
		}
		if addr, ok := netip.AddrFromSlice(ip); ok && rcode == dns.RcodeSuccess && len(res.addrs) < maxAddrs {
			res.addrs = appendNew(res.addrs, addr.Unmap())
		}
	}
	if len(res.addrs) == 0 {
		age = missCacheAge
	}
	res.expires = time.Now().Add(age)
	return res
}
