package gateway

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"
)

const (
	// dialTimeout covers all the addresses of one connection.
	dialTimeout = 30 * time.Second
	// fallbackDelay is the head start that an address has over the next.
	fallbackDelay = 250 * time.Millisecond
	// maxRacing bounds the sockets that one connection holds while it dials.
	maxRacing = 4
)

// proxy carries one connection of the guest to dst, and reports whether it got
// through. If not, the guest sees a reset.
func (l *Link) proxy(ctx context.Context, guest *net.TCPConn, dst netip.AddrPort) bool {
	defer guest.Close()
	addrs := l.route(ctx, dst)
	if len(addrs) == 0 {
		return false
	}
	outside, err := dialFirst(ctx, addrs)
	if err != nil {
		l.log.Load().Debug("a sandbox's connection failed", "error", err)
		return false
	}
	l.mu.Lock()
	l.last = time.Now()
	l.mu.Unlock()
	relay(ctx, guest, outside)
	return true
}

// route returns the addresses that dst stands for and the guest may reach.
func (l *Link) route(ctx context.Context, dst netip.AddrPort) []netip.AddrPort {
	addrs := []netip.Addr{dst.Addr().Unmap()}
	name, named := l.names.name(addrs[0])
	if named {
		if addrs = l.g.resolver.lookup(ctx, name).addrs; len(addrs) == 0 {
			if ctx.Err() == nil {
				l.warn("a sandbox connected to a name that no longer resolves", "name", name)
			}
			return nil
		}
	}
	host, err := hostAddrs()
	if err != nil {
		l.refuse(err, "to", dst)
		return nil
	}
	var allowed []netip.AddrPort
	var reason error
	for _, addr := range addrs {
		t := target{name: name, addr: netip.AddrPortFrom(addr, dst.Port())}
		if err := l.g.policy.judge(t, host); err == nil {
			allowed = append(allowed, t.addr)
		} else if reason == nil {
			reason = err
		}
	}
	switch {
	case len(allowed) > 0:
	case named:
		l.refuse(reason, "name", name, "port", dst.Port())
	case syntheticRange.Contains(addrs[0]):
		l.refuse(errors.New("the address stands for no name that this sandbox looked up; it must look the name up again"), "to", dst)
	default:
		l.refuse(reason, "to", dst)
	}
	return allowed
}

// dialFirst tries addrs in order, overlapping the attempts, and returns the
// first connection made.
func dialFirst(ctx context.Context, addrs []netip.AddrPort) (*net.TCPConn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	type result struct {
		conn *net.TCPConn
		err  error
	}
	results := make(chan result)
	racing := 0
	defer func() {
		cancel()
		for ; racing > 0; racing-- {
			if r := <-results; r.err == nil {
				r.conn.Close()
			}
		}
	}()
	var errs []error
	for len(addrs) > 0 || racing > 0 {
		var next <-chan time.Time
		if len(addrs) > 0 && racing < maxRacing {
			addr := addrs[0]
			dialer := net.Dialer{KeepAliveConfig: keepAlive}
			if addrs = addrs[1:]; len(addrs) > 0 {
				next = time.After(fallbackDelay)
			}
			if len(addrs) >= maxRacing {
				// Make way for the addresses that wait for this one's place.
				dialer.Timeout = dialTimeout / 6
			}
			racing++
			go func() {
				conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, addr)
				results <- result{conn, err}
			}()
		}
		select {
		case <-next:
		case r := <-results:
			racing--
			if r.err == nil {
				return r.conn, nil
			}
			errs = append(errs, r.err)
		}
	}
	return nil, errors.Join(errs...)
}
