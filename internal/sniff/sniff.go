// Package sniff tells from a client's first bytes which protocol it speaks and
// which host it asks for.
package sniff

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Protocol is what a client speaks.
type Protocol int

// The protocols that are told apart.
const (
	Other Protocol = iota
	TLS
	HTTP
)

// Peek names the protocol without consuming anything, and reads no further than
// it must. It errs towards HTTP: a lenient server takes lines for requests that a
// strict parser would not. With an error, the protocol is Other.
func Peek(r *bufio.Reader) (Protocol, error) {
	for want := 1; ; want = r.Buffered() + 1 {
		if _, err := r.Peek(want); err != nil {
			return Other, err
		}
		head, _ := r.Peek(r.Buffered())
		if protocol, sure := classify(head, len(head) == r.Size()); sure {
			return protocol, nil
		}
	}
}

// classify is always sure if full is set: no more bytes will fit.
func classify(head []byte, full bool) (_ Protocol, sure bool) {
	const handshakeRecord, majorVersion = 22, 3
	if head[0] == handshakeRecord {
		if len(head) > 1 && head[1] == majorVersion {
			return TLS, true
		}
		return Other, len(head) > 1
	}
	text := bytes.TrimLeft(head, "\r\n \t")
	if len(text) == 0 {
		return HTTP, full
	}
	line, _, whole := bytes.Cut(text, []byte("\n"))
	method, rest := line, []byte(nil)
	if i := bytes.IndexAny(line, " \t"); i >= 0 {
		method, rest = line[:i], bytes.ToUpper(bytes.TrimSpace(line[i:]))
	}
	switch {
	case !httpguts.ValidHeaderFieldName(string(method)):
		return Other, true
	case whole:
		if bytes.HasPrefix(rest[bytes.LastIndexAny(rest, " \t")+1:], []byte("HTTP/")) {
			return HTTP, true
		}
	case full && (len(text) < len(head) || bytes.HasPrefix(rest, []byte("/")) || bytes.HasPrefix(rest, []byte("HTTP"))):
		return HTTP, true
	}
	return Other, whole || full
}

// Hello is what a TLS client asks for.
type Hello struct {
	ServerName string // as sent, so it may be anything
	Protocols  []string
}

// Web returns the versions of HTTP that the client offers, and whether it may
// speak HTTP: one that offers no protocol at all may.
func (h Hello) Web() (protocols []string, ok bool) {
	for _, p := range []string{"h2", "http/1.1"} {
		if slices.Contains(h.Protocols, p) {
			protocols = append(protocols, p)
		}
	}
	return protocols, len(h.Protocols) == 0 || len(protocols) > 0 ||
		slices.ContainsFunc(h.Protocols, func(p string) bool { return strings.HasPrefix(p, "http/") })
}

var errEnough = errors.New("read the hello")

// ReadHello reads a ClientHello, in however many records it comes. It may read
// past the end. crypto/tls does the parsing, and bounds the size.
func ReadHello(r io.Reader) (Hello, error) {
	var hello Hello
	err := tls.Server(readOnly{r: r}, &tls.Config{GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
		hello = Hello{ServerName: info.ServerName, Protocols: info.SupportedProtos}
		return nil, errEnough
	}}).Handshake()
	if errors.Is(err, errEnough) {
		err = nil
	}
	return hello, err
}

// readOnly is as much of a connection as a handshake that is broken off needs.
type readOnly struct {
	net.Conn
	r io.Reader
}

func (c readOnly) Read(p []byte) (int, error) { return c.r.Read(p) }
func (readOnly) Write(p []byte) (int, error)  { return len(p), nil }
