package gateway

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/torpor-sandbox/torpor/internal/egress"
	"github.com/torpor-sandbox/torpor/internal/sniff"
)

const handshakeTimeout = 30 * time.Second

// silent takes what net/http would say about a guest's or a host's bad manners.
var silent = log.New(io.Discard, "", 0)

// h2Limits bounds what either peer of an intercepted connection can make the gateway hold.
var h2Limits = http.HTTP2Config{
	MaxConcurrentStreams: 100, StrictMaxConcurrentRequests: true, MaxReadFrameSize: 64 << 10, MaxReceiveBufferPerStream: 1<<20 - 1,
}

// shakeHands answers a guest's hello as the host that it asks for, with one of protocols.
func (f *flow) shakeHands(ctx context.Context, guest net.Conn, hello sniff.Hello, protocols []string) (*tls.Conn, error) {
	if f.l.g.ca == nil {
		return nil, errors.New("the gateway has no certificate authority")
	}
	name := cmp.Or(egress.CanonicalName(hello.ServerName), f.host())
	if !egress.ValidName(name) {
		name = f.host()
	}
	leaf, err := f.l.g.ca.Leaf(name)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	conn := tls.Server(guest, &tls.Config{
		Certificates: []tls.Certificate{*leaf}, NextProtos: protocols, SessionTicketsDisabled: true,
		// This leg never leaves the host, so it is spared what is for the open network.
		CurvePreferences: []tls.CurveID{tls.X25519, tls.CurveP256, tls.CurveP384}, DynamicRecordSizingDisabled: true,
	})
	return conn, conn.HandshakeContext(ctx)
}

// serveHTTP serves conn, which lies over guest, until it ends and its handlers have returned.
func serveHTTP(ctx context.Context, guest *guestSide, conn net.Conn, handler http.HandlerFunc) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var handlers sync.RWMutex
	h2 := h2Limits
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			handlers.RLock()
			defer handlers.RUnlock()
			if ctx.Err() != nil {
				panic(http.ErrAbortHandler)
			}
			handler(w, r)
		}),
		BaseContext:    func(net.Listener) context.Context { return ctx },
		MaxHeaderBytes: maxHead, HTTP2: &h2, ErrorLog: silent, DisableGeneralOptionsHandler: true,
	}
	_ = server.Serve(&oneListener{conn: conn, guest: guest})
	cancel()
	handlers.Lock()
	defer handlers.Unlock()
}

// oneListener gives out one connection, and fails once that is done with.
type oneListener struct {
	conn  net.Conn
	guest *guestSide
}

func (l *oneListener) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		<-l.guest.released
		err = net.ErrClosed
	}
	return conn, err
}

func (l *oneListener) Close() error   { return nil }
func (l *oneListener) Addr() net.Addr { return l.guest.LocalAddr() }
