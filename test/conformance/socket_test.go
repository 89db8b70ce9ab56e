package conformance

import (
	"bytes"
	"context"
	"net/http"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// rawSocket is a WebSocket as a browser opens it: its token is a subprotocol.
type rawSocket struct {
	*websocket.Conn
	t       *testing.T
	ctx     context.Context
	process string
	// screen is what a terminal has shown and expect has not yet matched.
	screen string
}

func dialSocket(t *testing.T, s *testserver.Server, box *testserver.Box, path, protocol string) *rawSocket {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testserver.Patience)
	t.Cleanup(cancel)
	conn, resp, err := websocket.Dial(ctx, s.URL+path, &websocket.DialOptions{
		HTTPClient: s.Client.HTTP, HTTPHeader: http.Header{"Origin": {"https://app.example.test"}},
		Subprotocols: []string{protocol, "token." + box.Created.AccessToken}, CompressionMode: websocket.CompressionContextTakeover,
	})
	testserver.Must(t, err)
	t.Cleanup(func() { _ = conn.CloseNow() })
	wantSame(t, "what was negotiated", conn.Subprotocol()+resp.Header.Get("Sec-WebSocket-Extensions"), protocol)
	conn.SetReadLimit(1<<20 - 1)
	return &rawSocket{Conn: conn, t: t, ctx: ctx, process: resp.Header.Get(api.HeaderProcessID)}
}

func (c *rawSocket) text(message string) {
	c.t.Helper()
	testserver.Must(c.t, c.Write(c.ctx, websocket.MessageText, []byte(message)))
}

func (c *rawSocket) binary(message string) {
	c.t.Helper()
	testserver.Must(c.t, c.Write(c.ctx, websocket.MessageBinary, []byte(message)))
}

// gather reads output up to the last event.
func (c *rawSocket) gather() (api.ExecResult, api.Event) {
	c.t.Helper()
	var out [3]bytes.Buffer
	for {
		kind, data, err := c.Read(c.ctx)
		testserver.Must(c.t, err)
		if kind == websocket.MessageBinary {
			out[data[0]].Write(data[1:])
			continue
		}
		last := fromJSON[api.Event](c.t, string(data))
		if !last.Finished || last.ExitCode == nil || out[api.ChannelStdin].Len() > 0 {
			c.t.Fatalf("the socket sent %s", data)
		}
		return api.ExecResult{Stdout: out[1].String(), Stderr: out[2].String(), ExitCode: *last.ExitCode, TimedOut: last.TimedOut}, last
	}
}

// closeCode reads on until the server closes the socket.
func (c *rawSocket) closeCode() websocket.StatusCode {
	for {
		if _, _, err := c.Read(c.ctx); err != nil {
			return websocket.CloseStatus(err)
		}
	}
}

// expect reads until the output has shown want.
func (c *rawSocket) expect(want string) {
	c.t.Helper()
	for !strings.Contains(c.screen, want) {
		_, data, err := c.Read(c.ctx)
		if err != nil {
			c.t.Fatalf("waiting for %q after %q: %v", want, c.screen, err)
		}
		c.screen += string(data)
	}
	_, c.screen, _ = strings.Cut(c.screen, want)
}

func execBySocket(t *testing.T, s *testserver.Server, box *testserver.Box, req api.ExecRequest) api.ExecResult {
	c := dialSocket(t, s, box, "/exec/connect", api.ExecProtocol)
	c.text(asJSON(req))
	result, _ := c.gather()
	wantSame(t, "the close code", c.closeCode(), 1000)
	return result
}

func TestSocket(t *testing.T) {
	eachEngine(t, testserver.Options{}, func(t *testing.T, s *testserver.Server) {
		box := s.Create(t, api.CreateRequest{})
		for name, fn := range map[string]func(*testing.T, *testserver.Server, *testserver.Box){
			"input": socketInput, "signals": socketSignals, "refusals": socketRefusals, "terminal": socketTerminal, "hangup": socketHangup,
		} {
			t.Run(name, func(t *testing.T) { fn(t, s, s.Box(t, box.Created)) })
		}
	})
}

func socketInput(t *testing.T, s *testserver.Server, box *testserver.Box) {
	c := dialSocket(t, s, box, "/exec/connect", api.ExecProtocol)
	c.text(`{"command":"cat"}`)
	for _, message := range []string{"\x00one\xff", "", "\x00", "\x01other", "\x07other", "\x00two"} {
		c.binary(message)
	}
	for _, message := range []string{`{"type":"unknown"}`, `not JSON`, `{"type":"signal","name":"SIGNOPE"}`, `{"type":"resize","cols":1,"rows":1}`, `{"type":"stdin_close"}`} {
		c.text(message)
	}
	got, _ := c.gather()
	wantSame(t, "the result", got, api.ExecResult{Stdout: "one\xfftwo"})

	c = dialSocket(t, s, box, "/exec/connect", api.ExecProtocol)
	c.text(`{"command":"wc -c"}`)
	c.binary(string(make([]byte, 4<<20)))
	c.text(`{"type":"stdin_close"}`)
	got, _ = c.gather()
	wantSame(t, "the size of the largest message", got.Stdout, "4194303\n")
}

func socketSignals(t *testing.T, s *testserver.Server, box *testserver.Box) {
	sleeper := func() *rawSocket {
		c := dialSocket(t, s, box, "/exec/connect", api.ExecProtocol)
		c.text(`{"command":"echo ready; exec sleep 600"}`)
		c.expect("ready")
		return c
	}
	for name, code := range map[string]int{"SIGHUP": 129, "SIGINT": 130, "SIGQUIT": 131, "SIGKILL": 137, "SIGTERM": 143} {
		c := sleeper()
		c.binary(string(make([]byte, 1<<20))) // A signal passes input that is not being read.
		c.text(asJSON(api.Control{Type: "signal", Name: name}))
		got, _ := c.gather()
		wantSame(t, "the exit code after "+name, got.ExitCode, code)
	}

	spared, signalled := sleeper(), sleeper()
	testserver.Must(t, spared.Close(websocket.StatusNormalClosure, ""))
	signalled.text(`{"type":"signal","name":"SIGTERM"}`)
	_ = signalled.Close(websocket.StatusNormalClosure, "")
	wantSame(t, "the exit code of a signal just before a close", exitOf(t, box, signalled.process), 143)
	c := dialSocket(t, s, box, "/processes/"+spared.process+"/connect?offset=2", api.ExecProtocol)
	c.text(`{"type":"signal","name":"SIGINT"}`)
	got, _ := c.gather()
	wantSame(t, "the result after a close", got, api.ExecResult{Stdout: "ady\n", ExitCode: 130})
}

func socketRefusals(t *testing.T, s *testserver.Server, box *testserver.Box) {
	for start, code := range map[string]websocket.StatusCode{``: 1008, `{`: 1008, `{"command":""}`: 1008, `{"command":"true","working_dir":"/missing"}`: 1011} {
		c := dialSocket(t, s, box, "/exec/connect", api.ExecProtocol)
		c.text(start)
		if got, last := c.gather(); got.ExitCode == 0 || last.Code != "bad_request" || last.Error == "" {
			t.Errorf("%q ended with %+v", start, last)
		}
		wantSame(t, "the close code after "+start, c.closeCode(), code)
	}
	c := dialSocket(t, s, box, "/exec/connect", api.ExecProtocol)
	c.binary("\x00early")
	wantSame(t, "the close code after a binary start", c.closeCode(), 1003)

	c = dialSocket(t, s, box, "/exec/connect", api.ExecProtocol)
	c.text(`{"command":"sleep 600"}`)
	_ = c.Write(c.ctx, websocket.MessageBinary, make([]byte, 4<<20+1))
	wantSame(t, "the close code after a large message", c.closeCode(), 1009)
	testserver.Must(t, box.Signal(t.Context(), c.process, "SIGTERM"))
	wantSame(t, "the exit code of its process", exitOf(t, box, c.process), 143)

	wireToken(t, s, box).refused(400, "GET /exec/connect", "", api.ExecProtocol)
	wireToken(t, s, box).refused(404, "GET /processes/missing/connect", "")
	for status, offer := range map[int][]string{400: {api.TerminalProtocol, "token." + box.Created.AccessToken}, 401: {api.ExecProtocol, "token.wrong"}} {
		_, resp, err := websocket.Dial(t.Context(), s.URL+"/exec/connect", &websocket.DialOptions{HTTPClient: s.Client.HTTP, Subprotocols: offer})
		if err == nil || resp == nil || resp.StatusCode != status {
			t.Errorf("offering %q: %v, want %d before the upgrade", offer, err, status)
		}
	}
}

func socketTerminal(t *testing.T, s *testserver.Server, box *testserver.Box) {
	c := dialSocket(t, s, box, "/terminal", api.TerminalProtocol)
	c.binary("echo $(stty size) $TERM\n")
	c.expect("24 80 xterm-256color")
	c.text(`{"type":"resize","cols":132,"rows":43}`)
	c.binary("stty size\n")
	c.expect("43 132")

	foreground := func() {
		c.binary("sleep 7002\n")
		awaitSh(t, box, "pgrep -xf 'sleep 7002' >/dev/null")
	}
	interrupted := func() {
		awaitSh(t, box, "! pgrep -xf 'sleep 7002' >/dev/null")
		c.binary("echo status-$?\n")
		c.expect("status-130")
	}
	foreground()
	c.binary("\x03")
	interrupted()

	foreground()
	c.text(`{"type":"signal","name":"SIGINT"}`)
	interrupted()

	foreground()
	c.binary("\x1a")
	c.expect("Stopped")
	c.binary("bg; jobs\n")
	c.expect("Running")
	testserver.Must(t, box.Sleep(t.Context(), api.SleepDisk))
	c.binary("kill %1; wait %1; echo status-$? $(stty size)\n") // Typing wakes the sandbox.
	c.expect("status-143 43 132")
	c.binary("exit 5\n")
	wantSame(t, "the close code", c.closeCode(), 1000)
	wantSame(t, "the shell's exit code", exitOf(t, box, c.process), 5)
}

func socketHangup(t *testing.T, s *testserver.Server, box *testserver.Box) {
	shell := func() *rawSocket {
		c := dialSocket(t, s, box, "/terminal", api.TerminalProtocol)
		c.binary("kept=$((6*7)); echo $kept\n")
		c.expect("42")
		return c
	}
	lost, closed := shell(), shell()
	testserver.Must(t, lost.CloseNow())
	testserver.Must(t, closed.Close(websocket.StatusNormalClosure, ""))
	wantSame(t, "the exit code after a clean close", exitOf(t, box, closed.process), 129)
	testserver.Must(t, box.WriteStdin(t.Context(), lost.process, strings.NewReader("exit $kept\n"), false))
	wantSame(t, "the exit code after a lost connection", exitOf(t, box, lost.process), 42)
}
