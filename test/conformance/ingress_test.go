package conformance

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/sync/errgroup"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// TestIngress shares one sandbox, whose servers listen only on its localhost.
func TestIngress(t *testing.T) {
	eachEngine(t, testserver.Options{}, func(t *testing.T, s *testserver.Server) {
		box := s.Create(t, api.CreateRequest{})
		box.StartWebApp()
		for _, test := range []struct {
			name string
			run  func(site)
		}{
			{"public preview", testPublicPreview}, {"private preview", testPrivatePreview}, {"preview streams", testPreviewStreams},
			{"tunnel", testTunnel}, {"tunnel limit", testTunnelLimit}, {"pause, snapshot and rollback", testIngressOverTime},
			{"sftp", testAgentSFTP}, {"idle", testIngressIsUse},
		} {
			t.Run(test.name, func(t *testing.T) {
				visitor := testserver.Visitor(nil)
				defer visitor.CloseIdleConnections()
				test.run(site{t, s, s.Box(t, box.Created), visitor})
			})
		}
	})
}

type site struct {
	*testing.T
	server  *testserver.Server
	box     *testserver.Box
	visitor *http.Client
}

func (s site) publish(port int, access api.Access) string {
	published, err := s.box.Publish(s.Context(), port, access)
	testserver.Must(s, err)
	return published.URL
}

// get checks the status of a reply. headers are names and values.
func (s site) get(status int, url string, headers ...string) (*http.Response, string) {
	s.Helper()
	req, err := http.NewRequestWithContext(s.Context(), http.MethodGet, url, nil)
	testserver.Must(s, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	resp, err := s.visitor.Do(req)
	testserver.Must(s, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != status {
		s.Fatalf("GET %s: %s, %v, want %d\n%s", url, resp.Status, err, status, body)
	}
	return resp, string(body)
}

// socket opens the app's WebSocket, and checks that the app saw the preview's own Host.
func (s site) socket(url, query string, header http.Header) *websocket.Conn {
	s.Helper()
	conn, _, err := websocket.Dial(s.Context(), url+"/socket"+query, &websocket.DialOptions{HTTPClient: s.visitor, HTTPHeader: header})
	testserver.Must(s, err)
	s.Cleanup(func() { _ = conn.CloseNow() })
	if _, host, err := conn.Read(s.Context()); "http://"+string(host) != url {
		s.Fatalf("the WebSocket at %s had the Host %q, %v", url, host, err)
	}
	return conn
}

func (s site) converse(conn *websocket.Conn) {
	s.Helper()
	testserver.Must(s, conn.Write(s.Context(), websocket.MessageText, []byte("hello")))
	if _, said, err := conn.Read(s.Context()); string(said) != "hello" {
		s.Fatalf("the echo was %q, %v", said, err)
	}
}

func (s site) dialEcho() *client.Tunnel {
	s.Helper()
	tunnel, err := s.box.Dial(s.Context(), testserver.EchoPort)
	testserver.Must(s, err)
	s.Cleanup(func() { _ = tunnel.Close() })
	return tunnel
}

func (s site) awaitNoConnections() {
	s.Helper()
	testserver.Eventually(s, "the guest has no connection to its echo server", func() bool {
		return s.box.Sh(`cat /proc/net/tcp | grep -c ':0FA0 01' || true`) == "0"
	})
}

func testPublicPreview(s site) {
	url := s.publish(testserver.WebPort, api.AccessPublic)
	var seen struct {
		Path    string
		Headers map[string]string
	}
	// The API's routes and key mean nothing here.
	const path = "/sandboxes//a%2Fb/../c?x=%zz;y&x=1+2"
	_, body := s.get(200, url+path, api.HeaderAPIKey, s.server.Key)
	testserver.Must(s, json.Unmarshal([]byte(body), &seen))
	if seen.Path != path || "http://"+seen.Headers["host"] != url || seen.Headers["x-forwarded-for"] != "127.0.0.1" {
		s.Fatalf("the app saw %+v", seen)
	}
	s.get(200, s.publish(testserver.WebPortIPv6, api.AccessPublic))
	if _, body := s.get(502, s.publish(3999, api.AccessPublic)); !strings.Contains(body, "nothing listens on port 3999") {
		s.Fatalf("a port with no server said %q", body)
	}
	for _, port := range []string{"4000", "49983"} {
		s.get(404, strings.Replace(url, "3000", port, 1))
	}

	// More requests at once than a sandbox has room for, where that is quick.
	crowd := 150
	if s.box.Machine() {
		crowd = 10
	}
	var group errgroup.Group
	for range crowd {
		group.Go(func() error {
			resp, err := s.visitor.Get(url)
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			if body, _ := io.ReadAll(resp.Body); resp.StatusCode != http.StatusOK {
				return errors.New(string(body))
			}
			return nil
		})
	}
	testserver.Must(s, group.Wait())
	testserver.Must(s, s.box.Unpublish(s.Context(), testserver.WebPort))
	s.get(404, url)
}

func testPrivatePreview(s site) {
	url, other := s.publish(testserver.WebPort, api.AccessPrivate), s.publish(testserver.WebPortIPv6, api.AccessPrivate)
	token, err := s.box.PreviewToken(s.Context(), testserver.WebPort, api.TokenRequest{})
	testserver.Must(s, err)
	s.get(401, url)
	s.get(401, other, token.Header, token.Token)
	s.get(401, url, token.Header, s.box.Created.AccessToken)
	if _, seen := s.get(200, url, token.Header, token.Token); strings.Contains(seen, token.Token) {
		s.Fatalf("the app saw the token: %s", seen)
	}
	resp, _ := s.get(302, token.SignedURL)
	cookie := resp.Cookies()[0].Name + "=" + resp.Cookies()[0].Value
	s.get(200, resp.Header.Get("Location"), "Cookie", cookie)

	if _, resp, _ := websocket.Dial(s.Context(), url+"/socket", &websocket.DialOptions{HTTPClient: s.visitor}); resp.StatusCode != http.StatusUnauthorized {
		s.Fatalf("a WebSocket with no token got %s", resp.Status)
	}
	sockets := []*websocket.Conn{
		s.socket(url, "?"+token.QueryParam+"="+token.Token, nil),
		s.socket(url, "", http.Header{token.Header: {token.Token}}),
		s.socket(url, "", http.Header{"Cookie": {cookie}, "Origin": {url}}),
	}
	for _, conn := range sockets {
		s.converse(conn)
	}

	next, err := s.box.RotatePreviewToken(s.Context(), testserver.WebPort, api.TokenRequest{})
	testserver.Must(s, err)
	s.get(401, url, "Cookie", cookie)
	s.get(401, token.SignedURL)
	s.get(200, url, next.Header, next.Token)
	for _, conn := range sockets {
		if _, said, err := conn.Read(s.Context()); err == nil {
			s.Fatalf("a WebSocket outlived its token, and said %q", said)
		}
	}
}

func testPreviewStreams(s site) {
	url := s.publish(testserver.WebPort, api.AccessPublic)
	resp, err := s.visitor.Get(url + "/events")
	testserver.Must(s, err)
	defer resp.Body.Close()
	events := bufio.NewReader(resp.Body)
	if line, err := events.ReadString('\n'); line != "first\n" {
		s.Fatalf("the stream began with %q, %v", line, err)
	}
	s.get(200, url+"/go")
	if rest, err := io.ReadAll(events); err != nil || string(rest) != "second\n" {
		s.Fatalf("the stream ended with %q, %v", rest, err)
	}

	// The app answers while the body is still coming.
	data := randomData(6 << 20)
	resp, err = s.visitor.Post(url, "", bytes.NewReader(data))
	testserver.Must(s, err)
	defer resp.Body.Close()
	if echoed, err := io.ReadAll(resp.Body); err != nil || !bytes.Equal(echoed, data) {
		s.Fatalf("%d of %d bytes came back, %v", len(echoed), len(data), err)
	}
}

func randomData(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return data
}

func testTunnel(s site) {
	for _, port := range []int{0, -1, agentrpc.Port, 65536, 65536 + agentrpc.Port} {
		_, err := s.box.Dial(s.Context(), port)
		testserver.Refused(s, err, "bad_request", "from 1 to 65535")
	}
	_, err := s.box.Dial(s.Context(), 3999)
	testserver.Refused(s, err, "conflict", "nothing listens")

	tunnel := s.dialEcho()
	testserver.Must(s, tunnel.SetReadDeadline(time.Now()))
	if _, err := tunnel.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		s.Fatalf("a read past its deadline gave %v", err)
	}
	testserver.Must(s, tunnel.SetDeadline(time.Time{}))
	_, err = io.WriteString(tunnel, "hello ")
	testserver.Must(s, errors.Join(err, tunnel.CloseWrite()))
	if said, err := io.ReadAll(tunnel); err != nil || string(said) != "hello bye" {
		s.Fatalf("after half a close came %q, %v", said, err)
	}

	tunnel = s.dialEcho()
	_, _ = io.WriteString(tunnel, "reset")
	_, err = io.ReadAll(tunnel)
	testserver.Refused(s, err, "conflict", "broke off")
}

func testTunnelLimit(s site) {
	if s.box.Machine() && os.Getenv("TORPOR_TEST_LONG") == "" {
		s.Skip("the limit is the host's, and slow to reach in an emulated machine; set TORPOR_TEST_LONG=1")
	}
	var tunnels []*client.Tunnel
	var err error
	for err == nil && len(tunnels) < 300 {
		var tunnel *client.Tunnel
		if tunnel, err = s.box.Dial(s.Context(), testserver.EchoPort); err == nil {
			tunnels = append(tunnels, tunnel)
		}
	}
	testserver.Refused(s, err, "rate_limited", "224")
	s.box.Expect("echo commands still run", "commands still run")
	for _, tunnel := range tunnels {
		_ = tunnel.Close()
	}
	s.awaitNoConnections()
}

func testIngressOverTime(s site) {
	url := s.publish(testserver.WebPort, api.AccessPublic)
	private := s.publish(testserver.WebPortIPv6, api.AccessPrivate)
	socket, tunnel, leaving := s.socket(url, "", nil), s.dialEcho(), s.dialEcho()

	// Neither a refused request nor a closed connection wakes it.
	testserver.Must(s, s.box.Sleep(s.Context(), "disk"))
	s.get(401, private)
	s.get(404, strings.Replace(url, "3000", "4000", 1))
	_ = leaving.Close()
	if status := s.box.State().Status; status != api.StatusPaused {
		s.Fatalf("the sandbox is %s", status)
	}
	s.get(200, url)
	s.converse(socket)
	testserver.Must(s, s.box.Pause(s.Context()))
	s.converse(socket)

	// Snapshots cut the calls in flight, at any byte.
	var snapshot api.Snapshot
	var sent bytes.Buffer
	var group errgroup.Group
	done := make(chan struct{})
	group.Go(func() (err error) {
		defer close(done)
		for i := 0; i < 3 && err == nil; i++ {
			snapshot, err = s.box.Snapshot(s.Context(), api.SnapshotRequest{})
		}
		return err
	})
	group.Go(func() error {
		for {
			select {
			case <-done:
				return tunnel.CloseWrite()
			case <-time.After(time.Millisecond):
			}
			if _, err := io.MultiWriter(tunnel, &sent).Write(randomData(20_000)); err != nil {
				return err
			}
		}
	})
	echoed, err := io.ReadAll(tunnel)
	testserver.Must(s, errors.Join(err, group.Wait()))
	if string(echoed) != sent.String()+"bye" {
		s.Fatalf("%d bytes were sent, and %d others came back", sent.Len(), len(echoed))
	}
	s.converse(socket)

	// What returns from a snapshot keeps none of the connections of that time.
	tunnel = s.dialEcho()
	_, err = s.box.Rollback(s.Context(), snapshot.ID)
	testserver.Must(s, err)
	_, err = io.ReadAll(tunnel)
	testserver.Refused(s, err, "conflict", "rolled back")
	s.awaitNoConnections()
	s.get(200, url)
}

func testAgentSFTP(s site) {
	testserver.RequirePrograms(s, "ssh", "sftp")
	dir := s.TempDir()
	config, err := s.server.CLI("ssh-config").Output()
	testserver.Must(s, errors.Join(err, os.WriteFile(dir+"/config", config, 0o600), os.WriteFile(dir+"/note", []byte("hello"), 0o600)))
	sftp := exec.CommandContext(s.Context(), "sftp", "-F", "config", "-b", "-", s.box.ID+".torpor")
	sftp.Dir, sftp.Stdin = dir, strings.NewReader("put note")
	if output, err := sftp.CombinedOutput(); err != nil {
		s.Fatalf("sftp: %v\n%s", err, output)
	}
	s.box.Expect("cat note", "hello")
}

func testIngressIsUse(s site) {
	tunnel := s.dialEcho()
	testserver.Must(s, s.box.Update(s.Context(), api.PatchRequest{IdleTimeoutSeconds: api.SetTimer(1)}))
	time.Sleep(3 * time.Second)
	if status := s.box.State().Status; status != api.StatusActive {
		s.Fatalf("with a connection open the sandbox is %s", status)
	}
	// The proxy's own spare connection must not keep it awake.
	s.get(200, s.publish(testserver.WebPort, api.AccessPublic))
	_ = tunnel.Close()
	testserver.Eventually(s, "it pauses", func() bool { return s.box.State().Status == api.StatusPaused })
}
