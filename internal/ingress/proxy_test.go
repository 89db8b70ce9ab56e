package ingress

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

const (
	localHost  = "3000-" + sandboxID + ".localhost:7700"
	publicHost = "3000-" + sandboxID + ".a.test"
	goodLink   = api.QueryPreviewToken + "=good"
)

// rig is a proxy to one app, behind a private port that the token "good" opens.
type rig struct {
	*testing.T
	app, front *httptest.Server
	proxy      *Proxy
	revoked    atomic.Bool
}

func newRig(t *testing.T, app http.HandlerFunc) *rig {
	r := &rig{T: t, app: httptest.NewServer(app)}
	r.proxy = NewProxy(Names{Domain: "a.test", PreviewDomain: "a.test"}, r, slog.Default())
	r.proxy.recheck = 20 * time.Millisecond
	r.front = httptest.NewUnstartedServer(r.proxy)
	r.front.Config.ErrorLog = log.New(r, "", 0)
	r.front.Start()
	t.Cleanup(func() {
		r.front.Close()
		r.app.Close()
	})
	return r
}

func (r *rig) Write(line []byte) (int, error) {
	r.Errorf("the server logged: %s", line)
	return len(line), nil
}

func (r *rig) Preview(_ context.Context, _ string, _ int, token string) (time.Time, error) {
	if token != "good" || r.revoked.Load() {
		return time.Time{}, fault.New(fault.Unauthorized, "private")
	}
	return time.Now().Add(time.Minute), nil
}

func (r *rig) Dial(context.Context, string, int) (io.ReadWriteCloser, error) {
	return net.Dial("tcp", r.app.Listener.Addr().String())
}

// open sends the head of a request exactly as it is written.
func (r *rig) open(line, host string, headers ...string) net.Conn {
	conn, err := net.Dial("tcp", r.front.Listener.Addr().String())
	if err != nil {
		r.Fatal(err)
	}
	r.Cleanup(func() { _ = conn.Close() })
	fmt.Fprintf(conn, "%s HTTP/1.1\r\n%s\r\n\r\n", line, strings.Join(append(headers, "Host: "+host), "\r\n"))
	return conn
}

func (r *rig) read(conn net.Conn) (*http.Response, string) {
	r.Helper()
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		r.Fatal(err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return resp, string(body)
}

func (r *rig) ask(line, host string, headers ...string) (*http.Response, string) {
	r.Helper()
	return r.read(r.open(line, host, headers...))
}

func TestWhoIsLetIn(t *testing.T) {
	r := newRig(t, func(http.ResponseWriter, *http.Request) {})
	const cookie, sibling = "Cookie: " + secureCookie + "=good", "Sec-Fetch-Site: same-site"
	for _, test := range []struct {
		status  int
		line    string
		headers []string
	}{
		{401, "GET /", nil},
		{401, "GET /?" + api.QueryPreviewToken + "=bad", nil},
		{200, "POST /?" + goodLink, nil},
		{200, "POST /", []string{api.HeaderPreviewToken + ": good", sibling}},
		{200, "POST /", []string{cookie}},
		{200, "POST /", []string{cookie, "Sec-Fetch-Site: same-origin", "Origin: null"}},
		{200, "GET /", []string{cookie, "Origin: https://" + publicHost}},
		{200, "GET /", []string{cookie, sibling, "Sec-Fetch-Mode: navigate"}},
		{401, "POST /", []string{cookie, sibling, "Sec-Fetch-Mode: navigate"}},
		{401, "GET /", []string{cookie, sibling, "Sec-Fetch-Mode: no-cors"}},
		{401, "GET /", []string{cookie, "Origin: https://3001-" + sandboxID + ".a.test"}},
		{401, "GET /", []string{cookie, "Origin: null"}},
		// A sibling can set this one.
		{401, "GET /", []string{"Cookie: " + plainCookie + "=good"}},
	} {
		if resp, _ := r.ask(test.line, publicHost, test.headers...); resp.StatusCode != test.status {
			t.Errorf("%+v: got %s", test, resp.Status)
		}
	}
	if resp, _ := r.ask("GET /", localHost, "Cookie: "+plainCookie+"=good"); resp.StatusCode != http.StatusOK {
		t.Errorf("under localhost, the plain cookie got %s", resp.Status)
	}
}

func TestLinkBecomesCookie(t *testing.T) {
	r := newRig(t, func(http.ResponseWriter, *http.Request) {})
	resp, _ := r.ask("GET //example.com/a%2Fb?x=1&"+goodLink+"&y=%zz", publicHost)
	if to := resp.Header.Get("Location"); to != "https://"+publicHost+"//example.com/a%2Fb?x=1&y=%zz" {
		t.Errorf("redirected to %s", to)
	}
	if c := resp.Cookies(); len(c) != 1 || !c[0].Secure || !c[0].HttpOnly || c[0].Domain != "" || c[0].MaxAge < 1 || c[0].MaxAge > 61 {
		t.Errorf("set the cookies %v", c)
	}
	resp, _ = r.ask("GET /?"+api.QueryPreviewToken+"=old", publicHost, "Cookie: "+secureCookie+"=good")
	if resp.StatusCode != http.StatusFound || len(resp.Cookies()) > 0 {
		t.Errorf("an old link with a good cookie got %s and %v", resp.Status, resp.Cookies())
	}
}

func TestWhatCrosses(t *testing.T) {
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
		w.Header()["Set-Cookie"] = []string{
			"a=1; Path=/; Domain=a.test;  dOMAIN = .a.test; HttpOnly", "Domain=2", secureCookie + "=x", "=" + plainCookie + "=x",
		}
		w.Header().Set("Clear-Site-Data", `"cookies"`)
		fmt.Fprint(w, req.RequestURI, " ", req.Host, " ", req.Header)
	})
	resp, seen := r.ask("POST /?a&"+goodLink+"&b=", publicHost, api.HeaderPreviewToken+": good", "X-Forwarded-For: 192.0.2.1",
		"Cookie: "+secureCookie+`=good; json={"a": 1}`, "Cookie: b=2; "+plainCookie+"=good")
	want := "/?a&b= " + publicHost + ` map[Connection:[close] Content-Length:[0] Cookie:[json={"a": 1}; b=2] X-Forwarded-For:[127.0.0.1] X-Forwarded-Host:[` + publicHost + "] X-Forwarded-Proto:[https]]"
	if seen != want {
		t.Errorf("the app saw %s\nwant %s", seen, want)
	}
	if !slices.Equal(resp.Header["Set-Cookie"], []string{"a=1; Path=/; HttpOnly", "Domain=2"}) || resp.Header.Get("Clear-Site-Data") != "" {
		t.Errorf("the browser got %v", resp.Header)
	}
}

func TestAppThatMisbehaves(t *testing.T) {
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, map[string]string{
			"/junk": "<script>\r\n", "/long": "HTTP/1.1 200 OK\r\nA: " + strings.Repeat("a", 1<<20) + "\r\n\r\n",
		}[req.URL.Path])
	})
	for _, path := range []string{"/junk", "/long", "/silent"} {
		resp, said := r.ask("POST "+path+"?"+goodLink, localHost)
		if resp.StatusCode != http.StatusBadGateway || !strings.HasPrefix(resp.Header.Get("Content-Type"), "text/plain") || !strings.Contains(said, "port 3000") {
			t.Errorf("%s: %s, %q", path, resp.Status, said)
		}
	}
}

func TestAppThatDropsUsedConnections(t *testing.T) {
	r := newRig(t, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
		_, _ = conn.Read(make([]byte, 1))
		_ = conn.Close()
	})
	for _, method := range []string{"GET", "GET", "POST", "POST", "GET"} {
		if resp, said := r.ask(method+" /", localHost, api.HeaderPreviewToken+": good"); resp.StatusCode != http.StatusOK {
			t.Fatalf("%s: %s", method, said)
		}
	}
}

// The connection must be fit for the next request, or closed.
func TestBodyThatIsNotRead(t *testing.T) {
	r := newRig(t, func(http.ResponseWriter, *http.Request) {})
	r.app.Close()
	for _, size := range []int{5, 100_000, 1 << 20} {
		conn := r.open("POST /?"+goodLink, localHost, fmt.Sprint("Content-Length: ", size))
		go fmt.Fprintf(conn, "%sGET / HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n", strings.Repeat("x", size), localHost)
		if replies, _ := io.ReadAll(conn); !strings.HasPrefix(string(replies), "HTTP/1.1 502") || strings.Contains(string(replies), "HTTP/1.1 400") {
			t.Errorf("with %d bytes: %s", size, replies)
		}
	}
}

func (r *rig) awaitUsers(want int) {
	for ; ; time.Sleep(time.Millisecond) {
		users := 0
		r.proxy.gates.mu.Lock()
		if g := r.proxy.gates.byID[sandboxID]; g != nil {
			users = g.users
		}
		r.proxy.gates.mu.Unlock()
		if users == want {
			return
		}
	}
}

func TestRevokingFreesStalledClients(t *testing.T) {
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
		for _, err := io.Copy(io.Discard, req.Body); err == nil; {
			_, err = w.Write(make([]byte, 1<<20))
		}
	})
	r.open("POST /?"+goodLink, localHost)
	r.open("POST /?"+goodLink, localHost, "Content-Length: 10")
	r.awaitUsers(2)
	time.Sleep(100 * time.Millisecond) // For the buffers to fill.
	r.revoked.Store(true)
	r.awaitUsers(0)
}

func TestCrowdWaitsItsTurn(t *testing.T) {
	r := newRig(t, func(http.ResponseWriter, *http.Request) {})
	ctx, cancel := context.WithCancel(t.Context())
	var leave func()
	for range maxActive {
		leave, _ = r.proxy.gates.enter(ctx, sandboxID)
	}
	first := r.open("POST /?"+goodLink, localHost)
	for range maxWaiting - 1 {
		go r.proxy.gates.enter(ctx, sandboxID) //nolint:errcheck // It is cancelled.
	}
	r.awaitUsers(maxActive + maxWaiting)
	if resp, _ := r.ask("POST /?"+goodLink, localHost); resp.StatusCode != http.StatusTooManyRequests {
		t.Errorf("past the limit: %s", resp.Status)
	}
	if resp, _ := r.ask("POST /?"+goodLink, strings.Replace(localHost, "-0b", "-1b", 1)); resp.StatusCode != http.StatusOK {
		t.Errorf("another sandbox: %s", resp.Status)
	}
	cancel()
	r.awaitUsers(maxActive + 1)
	leave()
	if resp, _ := r.read(first); resp.StatusCode != http.StatusOK {
		t.Errorf("after waiting: %s", resp.Status)
	}
}

func FuzzCutToken(f *testing.F) {
	for _, seed := range []string{"", "a=1&&b", goodLink + "&" + goodLink, "superserve%5Fpreview_token=a&x=%zz", api.QueryPreviewToken} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, query string) {
		_, rest := cutToken(query)
		before, _ := url.ParseQuery(query)
		after, _ := url.ParseQuery(rest)
		if before.Del(api.QueryPreviewToken); before.Encode() != after.Encode() {
			t.Fatalf("%q became %q", query, rest)
		}
	})
}

func FuzzConfine(f *testing.F) {
	for _, seed := range []string{"a=1; Domain=a.test", "a=1;domain", "a=\";Domain=x\"", ";", secureCookie + "=1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, line string) {
		resp := &http.Response{Header: http.Header{"Set-Cookie": {line}}}
		_ = confine(resp)
		for _, cookie := range resp.Cookies() {
			if cookie.Domain != "" || cookie.Name == secureCookie || cookie.Name == plainCookie {
				t.Fatalf("%q became %v", line, cookie)
			}
		}
	})
}
