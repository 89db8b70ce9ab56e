package testserver

import (
	"context"
	"crypto/tls"
	_ "embed" // For webApp.
	"net"
	"net/http"
	"strings"
)

//go:embed webapp.py
var webApp string

// The ports of StartWebApp.
const (
	WebPort     = 3000
	WebPortIPv6 = 3001
	EchoPort    = 4000
)

// StartWebApp starts the servers of webapp.py, and returns once they listen.
func (b *Box) StartWebApp() {
	b.t.Helper()
	_, err := b.WriteFile(b.t.Context(), "/tmp/webapp.py", strings.NewReader(webApp), 0)
	Must(b.t, err)
	b.Sh("python3 /tmp/webapp.py")
}

// Visitor returns a client that takes every name for 127.0.0.1 and follows no
// redirect. config may be nil.
func Visitor(config *tls.Config) *http.Client {
	return &http.Client{
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			TLSClientConfig: config, ForceAttemptHTTP2: true,
			DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
				_, port, _ := net.SplitHostPort(address)
				return new(net.Dialer).DialContext(ctx, network, "127.0.0.1:"+port)
			},
		},
	}
}
