package sniff

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
)

type recorder struct {
	net.Conn
	sent bytes.Buffer
}

func (r *recorder) Write(p []byte) (int, error) { return r.sent.Write(p) }
func (r *recorder) Read([]byte) (int, error)    { return 0, io.EOF }

func clientHello(name string, protocols ...string) []byte {
	var r recorder
	_ = tls.Client(&r, &tls.Config{ServerName: name, NextProtos: protocols, CurvePreferences: []tls.CurveID{tls.X25519}}).Handshake()
	return r.sent.Bytes()
}

func TestPeek(t *testing.T) {
	for text, want := range map[string]Protocol{
		"GET / HTTP/1.1\r\n": HTTP, "\r\nPROPFIND /a HTTP/1.0\n": HTTP, "get\t/  http/1.1 \r\n": HTTP, "PRI * HTTP/2.0\r\n": HTTP,
		"GET /" + strings.Repeat("x", 5000): HTTP, strings.Repeat("\n", 5000): HTTP, "\x16\x03": TLS,
		"SSH-2.0-OpenSSH_10.0 Debian\r\n": Other, "GET key\r\n": Other, "\x00": Other, "\x16\x01": Other, "{": Other, strings.Repeat("x", 5000): Other,
	} {
		for _, source := range []io.Reader{strings.NewReader(text), iotest.OneByteReader(strings.NewReader(text))} {
			in := bufio.NewReader(source)
			got, err := Peek(in)
			if rest, _ := io.ReadAll(in); got != want || err != nil || string(rest) != text {
				t.Errorf("%.40q: %v, %v", text, got, err)
			}
		}
	}
}

func TestHelloInManyRecords(t *testing.T) {
	whole := clientHello("a.test", "spdy", "http/1.1", "h2")
	var split []byte
	for _, b := range whole[5:] {
		split = append(split, 22, 3, 1, 0, 1, b)
	}
	for _, wire := range [][]byte{whole, split} {
		hello, err := ReadHello(bytes.NewReader(wire))
		if protocols, web := hello.Web(); err != nil || hello.ServerName != "a.test" || !web || strings.Join(protocols, " ") != "h2 http/1.1" {
			t.Errorf("got %+v, %v", hello, err)
		}
		if _, err := ReadHello(bytes.NewReader(wire[:len(wire)-1])); err == nil {
			t.Error("part of a hello was taken for one")
		}
	}
}

func FuzzHello(f *testing.F) {
	f.Add(clientHello("a.test", "h2"))
	f.Add(clientHello("b.test"))
	f.Fuzz(func(t *testing.T, wire []byte) {
		whole, err := ReadHello(bytes.NewReader(wire))
		slow, slowErr := ReadHello(iotest.OneByteReader(bytes.NewReader(wire)))
		if (err == nil) != (slowErr == nil) || whole.ServerName != slow.ServerName {
			t.Fatalf("%+v, %v at once, but %+v, %v in pieces", whole, err, slow, slowErr)
		}
	})
}

// What net/http takes for a request must not pass for another protocol.
func FuzzPeek(f *testing.F) {
	f.Add([]byte("GET / HTTP/1.1\r\nHost: a\r\n\r\n"))
	f.Add([]byte("SSH-2.0-x\r\n"))
	f.Fuzz(func(t *testing.T, wire []byte) {
		in := bufio.NewReader(bytes.NewReader(wire))
		protocol, _ := Peek(in)
		if _, err := http.ReadRequest(in); err == nil && protocol != HTTP && len(wire) < in.Size() {
			t.Fatalf("a request passed for %v", protocol)
		}
	})
}
