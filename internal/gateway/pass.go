package gateway

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"sync"

	"github.com/torpor-sandbox/torpor/internal/egress"
	"github.com/torpor-sandbox/torpor/internal/sniff"
)

const (
	// maxHead bounds a request's line and header.
	maxHead = 64 << 10
	// maxClaims bounds the other hosts that one connection is known to have asked for.
	maxClaims = 8
	// unreadable stands for a host that cannot be told. No rule lists it.
	unreadable = "a host that cannot be read"
)

// pass relays a connection unchanged. early is what has been read from the guest.
func (f *flow) pass(ctx context.Context, early []byte, outside net.Conn) {
	if err := f.amend(func() { f.unread = true }); err != nil {
		f.end(err)
		return
	}
	watch := func() error { return f.watch(early, outside) }
	if tcp, ok := outside.(*net.TCPConn); ok {
		f.relay(ctx, tcp, watch)
	} else if guest := f.guestSide(); relayStreams(guest, outside, watch) {
		guest.finish(outside)
	}
}

// watch passes on the guest's bytes for as long as they name hosts, in a TLS
// hello or in one HTTP request after another, and ends the flow at a host that
// is not allowed. It leaves the rest of the stream unread.
func (f *flow) watch(early []byte, outside net.Conn) error {
	lag := &lagReader{f: f, src: io.MultiReader(bytes.NewReader(early), f.guest), dst: outside}
	in := bufio.NewReader(lag)
	for more := true; more; {
		lag.budget = maxHead
		protocol, _ := sniff.Peek(in)
		var err error
		switch more = false; protocol {
		case sniff.TLS:
			lag.hold = true // a router may act on part of a hello
			hello, readErr := sniff.ReadHello(in)
			_, web := hello.Web()
			err = lag.claim(hello.ServerName, web, readErr)
		case sniff.HTTP:
			more, err = lag.request(in)
		}
		if err != nil {
			f.end(err)
			return err
		}
	}
	if lag.err != nil && !errors.Is(lag.err, io.EOF) {
		return lag.err
	}
	if err := lag.flush(); err != nil {
		return err
	}
	n, err := io.CopyN(outside, lag.src, max(0, int64(len(early))-lag.read))
	f.sent.Add(n)
	return err
}

// lagReader passes on what it reads, but only once it is asked for more. So the
// bytes that complete a head stay here until that is judged, and yet a protocol
// that only looks like the start of one never waits.
type lagReader struct {
	f       *flow
	src     io.Reader
	dst     io.Writer
	pending []byte
	read    int64
	budget  int // the bytes that the present head may yet take
	hold    bool
	err     error // of either connection
}

var errLongHead = errors.New("the head is too long")

func (r *lagReader) Read(p []byte) (n int, err error) {
	if r.budget <= 0 {
		return 0, errLongHead
	}
	if r.err == nil && !r.hold {
		r.err = r.flush()
	}
	if r.err == nil {
		n, r.err = r.src.Read(p)
		r.pending = append(r.pending, p[:n]...)
		r.budget, r.read = r.budget-n, r.read+int64(n)
	}
	return n, r.err
}

func (r *lagReader) flush() error {
	if len(r.pending) == 0 {
		return nil
	}
	n, err := r.dst.Write(r.pending)
	r.f.sent.Add(int64(n))
	r.pending = r.pending[:0]
	return err
}

// request follows one HTTP request, and reports whether another may come.
func (r *lagReader) request(in *bufio.Reader) (more bool, _ error) {
	req, err := http.ReadRequest(in)
	if err != nil {
		return false, r.claim("", true, err)
	}
	if err := r.claim(hostOnly(req.Host), true, nil); err != nil {
		if why, ok := errors.AsType[*refusal](err); ok {
			why.method, why.path = req.Method, req.URL.EscapedPath()
			r.f.interject(why)
		}
		return false, err
	}
	if req.ProtoMajor != 1 { // the preface of HTTP/2
		return false, nil
	}
	r.budget = int(^uint(0) >> 1)
	if _, err := io.Copy(io.Discard, req.Body); err != nil {
		return false, r.claim("", true, err)
	}
	return true, nil
}

// claim notes the host that the guest asked for. err is from reading that.
func (r *lagReader) claim(host string, web bool, err error) error {
	if err != nil && r.err != nil && (len(r.pending) == 0 || !errors.Is(r.err, io.EOF)) {
		return nil //nolint:nilerr // The connection broke, which the relay deals with.
	}
	f := r.f
	host = egress.CanonicalName(host)
	_, isAddr := parseAddr(host)
	return f.amend(func() {
		f.web = f.web || web
		switch {
		case err != nil:
			host = unreadable
		case host == "" || host == f.name || isAddr:
			return // the address's default site
		case !egress.ValidName(host):
			host = unreadable
		}
		if !slices.Contains(f.claims, host) {
			f.claims = append(f.claims[max(0, len(f.claims)+1-maxClaims):], host)
		}
	})
}

func hostOnly(authority string) string {
	if host, _, err := net.SplitHostPort(authority); err == nil {
		return host
	}
	return authority
}

// relayStreams is relay for connections that are more than a socket. It reports
// whether both ended cleanly; if not, it has closed them. first may be nil.
func relayStreams(guest, outside net.Conn, first func() error) (clean bool) {
	var broke sync.Once
	clean = true
	carry := func(dst, src net.Conn, err error) {
		if err == nil {
			_, err = io.CopyBuffer(struct{ io.Writer }{dst}, struct{ io.Reader }{src}, make([]byte, 16<<10))
		}
		if err == nil {
			err = closeWrite(dst)
		}
		if err != nil {
			broke.Do(func() {
				clean = false
				beneath(guest).Close()
				beneath(outside).Close()
			})
		}
	}
	var wg sync.WaitGroup
	wg.Go(func() { carry(guest, outside, nil) })
	var err error
	if first != nil {
		err = first()
	}
	carry(outside, guest, err)
	wg.Wait()
	return clean
}
