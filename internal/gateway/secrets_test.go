package gateway

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"sync"
	"testing"

	"github.com/andybalholm/brotli"
	"github.com/coder/websocket"
	"github.com/klauspost/compress/zstd"

	"github.com/torpor-sandbox/torpor/internal/ca"
	"github.com/torpor-sandbox/torpor/internal/egress"
)

const (
	realKey = "real-0123456789abcdef"
	standIn = "stand-in-ZYXWVUTSRQPONMLKJIH"
	bearer  = "Authorization: Bearer " + standIn
)

func bound(authType string, change ...func(*egress.Binding)) egress.Policy {
	b := egress.Binding{SecretID: "s1", StandIns: []string{standIn}, Hosts: []string{"a.test"}, Auth: egress.Auth{Type: authType}, Value: realKey}
	for _, f := range change {
		f(&b)
	}
	return egress.Policy{Bindings: []egress.Binding{b}}
}

// spaced tells what credential came, in a form that is not scrubbed.
func spaced(w http.ResponseWriter, r *http.Request) {
	got := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	if user, password, ok := r.BasicAuth(); ok {
		got = user + ":" + password
	}
	fmt.Fprint(w, space(got))
}

func space(s string) string { return strings.Join(strings.Split(s, ""), " ") }

func (e *edge) connectTLS(host string, port int, sni string, protocols ...string) *tls.Conn {
	return tls.Client(e.mustConnect(host, port), &tls.Config{ServerName: sni, RootCAs: e.trusted, NextProtos: protocols})
}

func TestSecretGoesOnlyToItsHostOverVerifiedTLS(t *testing.T) {
	eachVersion(t, func(t *testing.T, h2 bool) {
		policy := bound(egress.Bearer)
		policy.Rules.HTTP = httpRules(t, "deny DELETE x.y.a.test")
		e := newEdge(t, policy)
		s, b := e.newSite(spaced), e.newBrowser(h2)

		reply := b.open("GET", s.https("a.test", "/v1?q=1"), nil, bearer)
		equal(t, "what the host got", readAll(t, reply.Body), space(realKey))
		equal(t, "HTTP/2", reply.ProtoMajor == 2, h2)
		row := e.logged(func(ev egress.Event) bool { return ev.Kind == egress.KindRequest })[0]
		equal(t, "the audit row", fmt.Sprintln(row.Sandbox, row.SecretID, row.Method, row.Host, row.Path, row.Status, row.UpstreamStatus, row.ErrorCode),
			"box s1 GET a.test /v1 200 200 \n")
		equal(t, "another token", b.get(s.https("a.test", "/"), "Authorization: Bearer own"), "200 o w n")
		equal(t, "connections for both", s.conns.Load(), 1)

		equal(t, "without TLS", b.get(s.http("a.test", "/"), bearer), "200 "+space(standIn))
		reply = b.open("GET", s.https("b.test", "/"), nil, bearer)
		equal(t, "at another host", readAll(t, reply.Body), space(standIn))
		root := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: reply.TLS.VerifiedChains[0][1].Raw})
		equal(t, "that host's root", string(root), string(e.worldCA.PEM()))

		seen := s.requests.Load()
		has(t, b.get(s.https("x.y.a.test", "/"), bearer), "403 ", egress.HostMismatch)
		has(t, b.get(s.https("a.test", "/"), bearer, "Host: b.test"), "403 ", egress.HostMismatch)
		equal(t, "refused requests that got through", s.requests.Load(), seen)

		stranger, err := ca.New()
		check(t, err)
		for _, authority := range []*ca.Authority{stranger, e.rig.ca} {
			impostor := e.newSiteOf(authority, spaced)
			has(t, b.get(impostor.https("a.test", "/"), bearer), "502 ", egress.UpstreamUntrusted)
			equal(t, "requests at an impostor", impostor.requests.Load(), 0)
		}

		e.mu.Lock()
		e.policies["other"] = bound(egress.Bearer, func(b *egress.Binding) { b.StandIns = []string{"its-own-stand-in"} })
		e.mu.Unlock()
		neighbour := &edge{guest: e.rig.newGuest(), trusted: e.trusted}
		neighbour.SetSandbox("other")
		equal(t, "from another sandbox", neighbour.newBrowser(h2).get(s.https("a.test", "/"), bearer), "200 "+space(standIn))

		if all := fmt.Sprint(e.logged(func(egress.Event) bool { return true }), e.rig.logged()); strings.Contains(all, realKey) {
			t.Errorf("a log holds the value: %s", all)
		}
	})
}

func TestSecretInHandWrittenRequests(t *testing.T) {
	e := newEdge(t, bound(egress.Basic))
	s := e.newSite(spaced)
	auth := "Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte("me:"+standIn)) + "\r\n\r\n"
	ask := func(sni string, pieces ...string) string {
		conn := e.connectTLS("a.test", s.secure, sni)
		for _, piece := range pieces {
			send(t, conn, piece)
		}
		reply, err := http.ReadResponse(bufio.NewReader(conn), nil)
		check(t, err)
		return readAll(t, reply.Body)
	}
	equal(t, "in pieces", ask("a.test", "GE", "T / HTTP/1.1\r\nHost: A.test.\r\n"+auth[:30], auth[30:]), space("me:"+realKey))
	equal(t, "HTTP/1.0", ask("a.test", "GET / HTTP/1.0\r\n"+auth), space("me:"+realKey))
	has(t, ask("b.test", "GET / HTTP/1.1\r\nHost: a.test\r\n"+auth), egress.HostMismatch)
	has(t, ask("a.test", "GET https://b.test/ HTTP/1.1\r\nHost: a.test\r\n"+auth), egress.HostMismatch)
	has(t, ask("a.test", "CONNECT a.test:22 HTTP/1.1\r\nHost: a.test\r\n"+auth), "must be for a path")
	equal(t, "requests", s.requests.Load(), 2)
}

func TestSecretChangesHoldFromTheNextRequest(t *testing.T) {
	eachVersion(t, func(t *testing.T, h2 bool) {
		e := newEdge(t, egress.Policy{})
		s, b := e.newSite(func(w http.ResponseWriter, r *http.Request) {
			if spaced(w, r); r.URL.Path == "/feed" {
				http.NewResponseController(w).Flush()
				<-r.Context().Done()
			}
		}), e.newBrowser(h2)
		ln, port := listen(t, world)
		inside, outside := e.mustConnect("a.test", port), accept(t, ln)
		send(t, inside, "SSH-2.0-x\r\n")
		hear(t, outside, "SSH-2.0-x\r\n")
		equal(t, "at first", b.get(s.https("a.test", "/"), bearer), "200 "+space(standIn))

		e.set(bound(egress.Bearer))
		say(t, inside, outside)
		eventually(t, "the client to see its idle connection end", func() bool {
			reply, err := b.Get(s.https("a.test", "/"))
			return err == nil && reply.Body.Close() == nil
		})
		equal(t, "attached", b.get(s.https("a.test", "/"), bearer), "200 "+space(realKey))
		e.set(bound(egress.Bearer, func(b *egress.Binding) { b.Value, b.StandIns = "rotated-value", []string{"of-a-fork", standIn} }))
		equal(t, "rotated", b.get(s.https("a.test", "/"), bearer), "200 "+space("rotated-value"))

		feed := e.newBrowser(h2).open("GET", s.https("a.test", "/feed"), nil, bearer)
		for _, code := range []string{egress.TokenRevoked, egress.CredentialRevoked} {
			e.set(bound(egress.Bearer, func(b *egress.Binding) { b.Value, b.Refusal = "", code }))
			has(t, e.newBrowser(h2).get(s.https("a.test", "/"), bearer), "403 ", code)
			e.awaitEvent(code, func(ev egress.Event) bool { return ev.ErrorCode == code && ev.Status == 403 && ev.SecretID == "s1" })
		}
		if _, err := io.ReadAll(feed.Body); err == nil {
			t.Error("a stream outlived the secret that opened it")
		}
	})
}

func TestOtherProtocolsReachASecretsHost(t *testing.T) {
	e := newEdge(t, bound(egress.Bearer))
	ln, port := listen(t, world)
	inside, outside := e.mustConnect("a.test", port), accept(t, ln)
	say(t, outside, inside)
	say(t, inside, outside)
	inside, outside = e.mustConnect("a.test", port), accept(t, ln)
	long := "SSH-2.0-x\r\n" + strings.Repeat("y", 10000)
	send(t, inside, long)
	hear(t, outside, long)
	say(t, outside, inside)

	for _, protocols := range [][]string{nil, {"postgresql"}} {
		for _, hostFirst := range []bool{true, false} {
			client := e.connectTLS("a.test", port, "a.test", protocols...)
			server := tls.Server(accept(t, ln), serverTLS(e.worldCA, protocols...))
			var wg sync.WaitGroup
			wg.Go(func() { _ = server.Handshake() }) // a read reports it
			check(t, client.Handshake())
			wg.Wait()
			from, to := client, server
			if hostFirst {
				from, to = server, client
			}
			send(t, from, "* OK\r\n")
			hear(t, to, "* OK\r\n")
			say(t, to, from)
			check(t, from.CloseWrite())
			equal(t, "the rest", readAll(t, to), "")
		}
	}
}

func compressor(coding string, w io.Writer) interface {
	io.WriteCloser
	Flush() error
} {
	switch coding {
	case "br":
		return brotli.NewWriter(w)
	case "zstd":
		z, _ := zstd.NewWriter(w, zstd.WithEncoderConcurrency(1))
		return z
	}
	return gzip.NewWriter(w)
}

func TestEchoesAreScrubbed(t *testing.T) {
	eachVersion(t, func(t *testing.T, h2 bool) {
		e := newEdge(t, bound(egress.Bearer))
		filler := strings.Repeat("x", 100000)
		s, b := e.newSite(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Link", realKey)
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Set("X-"+realKey, "1")
			switch coding := r.URL.Path[1:]; coding {
			case "short":
				fmt.Fprint(w, "<", realKey, ">")
			case "long":
				w.Header().Set("Content-Length", fmt.Sprint(len(filler+realKey)))
				fmt.Fprint(w, filler, realKey)
			case "trailer":
				w.Header().Set("Trailer", "Sum")
				fmt.Fprint(w, "body")
				w.Header().Set("Sum", realKey)
			case "cut":
				fmt.Fprint(w, "<", realKey[:15])
				http.NewResponseController(w).Flush()
				panic(http.ErrAbortHandler)
			default:
				w.Header().Set("Content-Encoding", coding)
				z := compressor(coding, w)
				fmt.Fprint(z, "<", realKey, ">")
				z.Close()
			}
		}), e.newBrowser(h2)
		for path, want := range map[string]string{
			"short": "<" + standIn + ">", "long": filler + standIn, "trailer": "body",
			"gzip": "<" + standIn + ">", "br": "<" + standIn + ">", "zstd": "<" + standIn + ">",
		} {
			for _, fields := range [][]string{{bearer, "Accept-Encoding: gzip, br"}, nil} { // a host may remember the value
				reply := b.open("GET", s.https("a.test", "/"+path), nil, fields...)
				equal(t, path, readAll(t, reply.Body) == want, true)
				equal(t, "its coding", reply.Header.Get("Content-Encoding"), "")
				equal(t, "its header", reply.Header.Get("Link"), standIn)
				if all := fmt.Sprint(reply.Header, reply.Trailer); strings.Contains(strings.ToLower(all), realKey) || path == "trailer" && reply.Trailer.Get("Sum") != standIn {
					t.Errorf("%s: %s", path, all)
				}
			}
		}
		has(t, b.get(s.https("a.test", "/compress"), bearer), "502 ", egress.Unscrubbable)
		if got, err := io.ReadAll(b.open("GET", s.https("a.test", "/cut"), nil, bearer).Body); err == nil || len(got) > 1 {
			t.Errorf("a reply that was cut short gave %q, %v", got, err)
		}

		var hint string
		req, err := http.NewRequestWithContext(httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			Got1xxResponse: func(_ int, h textproto.MIMEHeader) error { hint = h.Get("Link"); return nil },
		}), http.MethodHead, s.https("a.test", "/long"), nil)
		check(t, err)
		reply, err := b.Do(req)
		check(t, err)
		reply.Body.Close()
		equal(t, "an early hint", hint, standIn)
		equal(t, "the length after HEAD", int(reply.ContentLength), len(filler+realKey))
	})
}

func TestBasicEchoComesBackAsItWasSent(t *testing.T) {
	e := newEdge(t, bound(egress.Basic, func(b *egress.Binding) { b.Auth.Username = "x-access-token" }))
	s := e.newSite(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header.Get("Authorization")) })
	sent := "Basic " + base64.StdEncoding.EncodeToString([]byte("me:"+standIn))
	equal(t, "the echo", e.newBrowser(true).get(s.https("a.test", "/"), "Authorization: "+sent), "200 "+sent)
}

func TestMalformedReplyIsNotQuoted(t *testing.T) {
	e := newEdge(t, bound(egress.Bearer))
	s := e.newSite(func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n", realKey[:15], "\x01", realKey[15:], "\r\n\r\n")
			conn.Close()
		}
	})
	got := e.newBrowser(false).get(s.https("a.test", "/"), bearer)
	if has(t, got, "502 ", egress.UpstreamFailed); strings.Contains(got, realKey[:10]) {
		t.Errorf("the error quotes the value: %s", got)
	}
}

// Each step waits for the one before, so anything that buffers would hang.
func TestStreamsAreNotBuffered(t *testing.T) {
	eachVersion(t, func(t *testing.T, h2 bool) {
		e := newEdge(t, bound(egress.Bearer))
		s, b := e.newSite(func(w http.ResponseWriter, r *http.Request) {
			control := http.NewResponseController(w)
			_ = control.EnableFullDuplex() // HTTP/2 always is
			out, flush := io.Writer(w), func() error { return nil }
			if coding := r.URL.Path[1:]; coding != "" {
				w.Header().Set("Content-Encoding", coding)
				z := compressor(coding, w)
				defer z.Close()
				out, flush = z, z.Flush
			}
			control.Flush()
			for in := bufio.NewScanner(r.Body); in.Scan(); control.Flush() {
				_, _ = io.WriteString(out, strings.NewReplacer("$", "\n\n", "[", realKey[:9], "]", realKey[9:]).Replace(in.Text()))
				_ = flush()
			}
		}), e.newBrowser(h2)
		for _, coding := range []string{"", "gzip", "br", "zstd"} {
			body, upload := io.Pipe()
			reply := b.open("POST", s.https("a.test", "/"+coding), body, bearer)
			for _, step := range [][2]string{{"data: 1$", "data: 1\n\n"}, {"word", "word"}, {" [", " "}, {"]$", standIn + "\n\n"}} {
				send(t, upload, step[0]+"\n")
				hear(t, reply.Body, step[1])
			}
			upload.Close()
			equal(t, "the rest", readAll(t, reply.Body), "")
		}
	})
}

func TestUploads(t *testing.T) {
	eachVersion(t, func(t *testing.T, h2 bool) {
		e := newEdge(t, bound(egress.Bearer))
		s, b := e.newSite(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/refuse" {
				http.Error(w, "too large", http.StatusRequestEntityTooLarge)
				return
			}
			sum := sha256.New()
			_, _ = io.Copy(sum, r.Body)
			w.Header().Set("Connection", "close")
			fmt.Fprintf(w, "%x %d %v", sum.Sum(nil), r.ContentLength, r.Header["User-Agent"])
		}), e.newBrowser(h2)
		data := bytes.Repeat([]byte(standIn), 100000)
		for _, expect := range []string{"X-None: 1", "Expect: 100-continue"} {
			reply := b.open("PUT", s.https("a.test", "/"), bytes.NewReader(data), bearer, expect, "User-Agent: ")
			equal(t, "the upload", readAll(t, reply.Body), fmt.Sprintf("%x %d []", sha256.Sum256(data), len(data)))
		}
		endless, upload := io.Pipe()
		defer upload.Close()
		reply := b.open("PUT", s.https("a.test", "/refuse"), struct{ io.ReadCloser }{endless}, bearer, "Expect: 100-continue")
		equal(t, "a refusal before the end", readAll(t, reply.Body), "too large\n")
	})
}

func TestWebSocket(t *testing.T) {
	e := newEdge(t, bound(egress.Bearer))
	s := e.newSite(func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover, CompressionThreshold: 1})
		if err != nil {
			return
		}
		defer conn.CloseNow() //nolint:errcheck // The peer is gone by then.
		conn.SetReadLimit(-1)
		for kind, text, err := conn.Read(r.Context()); err == nil; kind, text, err = conn.Read(r.Context()) {
			_ = conn.Write(r.Context(), kind, fmt.Appendf(text, " %s %s", r.Header.Get("Authorization"), space(r.Header.Get("Authorization")[7:])))
		}
	})
	conn, _, err := websocket.Dial(t.Context(), s.https("a.test", "/"), &websocket.DialOptions{
		HTTPClient: e.newBrowser(true).Client, HTTPHeader: http.Header{"Authorization": {"Bearer " + standIn}}, CompressionMode: websocket.CompressionContextTakeover,
	})
	check(t, err)
	defer conn.CloseNow() //nolint:errcheck // It is closed by then.
	conn.SetReadLimit(-1)
	for _, text := range []string{"hi", strings.Repeat("x", 65520), strings.Repeat("x", 300000)} {
		check(t, conn.Write(t.Context(), websocket.MessageText, []byte(text)))
		_, got, err := conn.Read(t.Context())
		check(t, err)
		equal(t, "the echo", strings.TrimPrefix(string(got), text), " Bearer "+standIn+" "+space(realKey))
	}
	e.set(egress.Policy{})
	if _, _, err := conn.Read(t.Context()); err == nil {
		t.Error("the socket outlived its secret")
	}
}

func TestRequestsInFlightAreCapped(t *testing.T) {
	lim := defaultLimits()
	lim.linkRequests = 2
	e := newCustomEdge(t, bound(egress.Bearer), lim, func(*Config) {})
	s, b := e.newSite(func(w http.ResponseWriter, r *http.Request) {
		http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}), e.newBrowser(true)
	first := b.open("GET", s.https("a.test", "/"), nil)
	b.open("GET", s.https("a.test", "/"), nil)
	has(t, b.get(s.https("a.test", "/")), "429 ", "limit of 2")
	e.Suspend()
	if _, err := io.ReadAll(first.Body); err == nil {
		t.Error("a stream that a pause cut short looked whole")
	}
	e.awaitOpen(0)
}
