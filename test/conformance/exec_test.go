package conformance

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// A transport runs a command and gathers its output.
type transport func(t *testing.T, s *testserver.Server, box *testserver.Box, req api.ExecRequest) api.ExecResult

var transports = map[string]transport{"rest": execByREST, "sse": execBySSE, "socket": execBySocket}

func execByREST(t *testing.T, s *testserver.Server, box *testserver.Box, req api.ExecRequest) api.ExecResult {
	body, _ := wireToken(t, s, box).want(200, "POST /exec", asJSON(req))
	return fromJSON[api.ExecResult](t, body)
}

func execBySSE(t *testing.T, s *testserver.Server, box *testserver.Box, req api.ExecRequest) api.ExecResult {
	body, header := wireToken(t, s, box).want(200, "POST /exec/stream", asJSON(req))
	for name, want := range map[string]string{"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"} {
		wantSame(t, name, header.Get(name), want)
	}
	result, last := gatherEvents(t, body)
	wantSame(t, "the stream's error", last.Error, "")
	return result
}

// gatherEvents checks the framing of a whole stream of events, and adds them up.
func gatherEvents(t *testing.T, body string) (_ api.ExecResult, last api.Event) {
	t.Helper()
	var stdout, stderr strings.Builder
	for block := range strings.SplitSeq(strings.TrimSuffix(body, "\n\n"), "\n\n") {
		if block == ": keepalive" {
			continue
		}
		line, ok := strings.CutPrefix(block, "data: ")
		if !ok || last.Finished || strings.ContainsAny(line, "\r\n\u0085\u2028\u2029") {
			t.Fatalf("a malformed or late event: %.200q", block)
		}
		if last = fromJSON[api.Event](t, line); last.Timestamp.IsZero() {
			t.Fatalf("an event with no time: %.200q", block)
		}
		stdout.WriteString(last.Stdout)
		stderr.WriteString(last.Stderr)
	}
	if !last.Finished || last.ExitCode == nil || !strings.HasSuffix(body, "\n\n") {
		t.Fatalf("the stream ended with %+v", last)
	}
	return api.ExecResult{Stdout: stdout.String(), Stderr: stderr.String(), ExitCode: *last.ExitCode, TimedOut: last.TimedOut}, last
}

// awaitSh waits until a shell line succeeds.
func awaitSh(t *testing.T, box *testserver.Box, line string) {
	t.Helper()
	testserver.Eventually(t, line, func() bool { return box.Sh("if "+line+"; then echo yes; fi") == "yes" })
}

// countTo is what seq prints.
func countTo(n int) string {
	var text []byte
	for i := range n {
		text = append(strconv.AppendInt(text, int64(i+1), 10), '\n')
	}
	return string(text)
}

// Counting to here prints just over 50 MB.
const fiftyMB = 6_400_000

func TestExec(t *testing.T) {
	eachEngine(t, testserver.Options{Args: []string{"--exec-timeout=2m"}}, func(t *testing.T, s *testserver.Server) {
		box := s.Create(t, api.CreateRequest{EnvVars: map[string]string{"LANG": "sandbox", "BOTH": "sandbox"}})
		for name, run := range transports {
			t.Run(name, func(t *testing.T) {
				execBasics(t, s, s.Box(t, box.Created), run)
			})
		}
		for name, fn := range map[string]func(*testing.T, *testserver.Server, *testserver.Box){
			"text": execText, "refusals": execRefusals, "large output": execLarge, "client leaves": execClientLeaves,
			"concurrent": execConcurrent, "agent": execAgent, "leaks": execLeaks,
		} {
			t.Run(name, func(t *testing.T) { fn(t, s, s.Box(t, box.Created)) })
		}
	})
}

func execBasics(t *testing.T, s *testserver.Server, box *testserver.Box, run transport) {
	type req = api.ExecRequest
	for _, c := range []struct {
		req  req
		want api.ExecResult
	}{
		{req{Command: "echo out; echo err >&2; exit 7"}, api.ExecResult{Stdout: "out\n", Stderr: "err\n", ExitCode: 7}},
		{req{Command: "echo $(id -u) $PWD $HOME $USER $(umask)"}, api.ExecResult{Stdout: "0 /home/user /home/user user 0022\n"}},
		{req{Command: "echo $LANG $BOTH", Env: map[string]string{"BOTH": "command"}}, api.ExecResult{Stdout: "sandbox command\n"}},
		{req{Command: "printf", Args: []string{"%s|", "$HOME", "a b", ""}}, api.ExecResult{Stdout: "$HOME|a b||"}},
		{req{Command: "pwd", WorkingDir: "/etc"}, api.ExecResult{Stdout: "/etc\n"}},
		{req{Command: "no-such-program 2>/dev/null"}, api.ExecResult{ExitCode: 127}},
		{req{Command: "kill -TERM $$"}, api.ExecResult{ExitCode: 143}},
		{req{Command: "kill -KILL $$"}, api.ExecResult{ExitCode: 137}},
		{req{Command: "yes | head -1"}, api.ExecResult{Stdout: "y\n"}},
		{req{Command: "ls /proc/$$/fd"}, api.ExecResult{Stdout: "0\n1\n2\n"}},
		{req{Command: `printf '\342\202'; sleep .1; printf '\254'`}, api.ExecResult{Stdout: "€"}},
		{req{Command: "sleep 300 & echo $! >/tmp/child; echo ok"}, api.ExecResult{Stdout: "ok\n"}},
	} {
		wantSame(t, c.req.Command, run(t, s, box, c.req), c.want)
	}
	box.Sh("kill $(cat /tmp/child)")

	got := run(t, s, box, req{Command: "trap '' TERM; (setsid sleep 7001 &); while :; do echo more; sleep .1; done", TimeoutS: 1})
	if got.ExitCode != 124 || !got.TimedOut {
		t.Errorf("a command that outran its limit ended with %+v", got)
	}
	awaitSh(t, box, "! pgrep -xf 'sleep 7001' >/dev/null")

	// More than a pipe holds, written to the streams of a command that has ended.
	run(t, s, box, req{Command: "rm -f /tmp/go /tmp/wrote; (until test -e /tmp/go; do sleep .05; done; seq 300000 && echo >&2 && touch /tmp/wrote) &"})
	box.Sh("touch /tmp/go")
	awaitSh(t, box, "test -e /tmp/wrote")
}

func execText(t *testing.T, s *testserver.Server, box *testserver.Box) {
	req := api.ExecRequest{Command: `cat; printf 'a\377b\0\r"\\\302\205\342\200\250\342\200\251\342\202'`}
	for _, run := range []transport{execByREST, execBySSE} {
		wantSame(t, "odd text", run(t, s, box, req).Stdout, "a\ufffdb\x00\r\"\\\u0085\u2028\u2029\ufffd\ufffd")
	}
}

func execRefusals(t *testing.T, s *testserver.Server, box *testserver.Box) {
	w := wireToken(t, s, box)
	longest := ":" + strings.Repeat(" ", 128<<10-2)
	w.want(200, "POST /exec", asJSON(api.ExecRequest{Command: longest}))
	w.want(200, "POST /exec", `{"command":"true","args":null,"env":null,"working_dir":null,"timeout_s":null}`)
	for body, word := range map[string]string{
		``: "command is required", `{"command":"a\u0000"}`: "NUL", `{"command":"` + longest + ` "}`: "128 KiB",
		`{"command":"true","timeout_s":-2}`: "timeout_s", `{"command":"true","working_dir":"/missing"}`: "/missing",
		`{"command":"missing","args":["x"]}`: "PATH", `{"command":"/etc/passwd","args":["x"]}`: "permission denied",
		`{"command":"true","env":{"A=":""}}`: "env", `{"command":"true","terminal":{"cols":1}}`: "rows",
	} {
		for _, route := range []string{"POST /exec", "POST /exec/stream", "POST /processes"} {
			w.refused(400, route, body, word)
		}
	}
}

func execLarge(t *testing.T, s *testserver.Server, box *testserver.Box) {
	req, want := api.ExecRequest{Command: fmt.Sprintf("seq %d; exit 3", fiftyMB), TimeoutS: api.NoTimeout}, countTo(fiftyMB)
	wantSame(t, "the stream", execBySSE(t, s, box, req), api.ExecResult{Stdout: want, ExitCode: 3})

	body, _ := wireToken(t, s, box).want(200, "POST /exec", asJSON(req))
	got := fromJSON[api.ExecResult](t, body)
	if !got.Truncated || got.ExitCode != 3 || !strings.Contains(got.Stderr, "truncated") || !strings.HasPrefix(want, got.Stdout) ||
		len(body) < 8<<20 || len(body) > 8<<20+512 {
		t.Errorf("a reply of %d bytes, exit code %d, truncated %v, stderr %q", len(body), got.ExitCode, got.Truncated, got.Stderr)
	}

	// This reader takes nothing until the writer has come to a stop.
	stream, err := box.Spawn(t.Context(), req)
	testserver.Must(t, err)
	written := ""
	testserver.Eventually(t, "the writer waits", func() bool {
		before := written
		written = box.Sh("sleep .2; grep wchar /proc/$(pgrep -x seq)/io")
		return written == before
	})
	var out strings.Builder
	exit, err := stream.Wait(t.Context(), &out, nil)
	testserver.Must(t, err)
	wantSame(t, "the exit", exit, client.Exit{Code: 3})
	wantSame(t, "what a slow reader got", out.String(), want)
}

func execClientLeaves(t *testing.T, s *testserver.Server, box *testserver.Box) {
	// The output is more than is kept, so a reader that is not let go would block it.
	const command = "touch /tmp/$N-began; until test -e /tmp/left; do sleep .05; done; seq 900000; touch /tmp/$N-done"
	req := func(name string) api.ExecRequest {
		return api.ExecRequest{Command: command, Env: map[string]string{"N": name}, TimeoutS: api.NoTimeout}
	}
	ctx, leave := context.WithCancel(t.Context())
	var rest sync.WaitGroup
	rest.Go(func() { _, _ = box.Exec(ctx, req("rest")) })
	events := wireToken(t, s, box).open("POST /exec/stream", asJSON(req("sse")))
	stream, err := box.Spawn(t.Context(), req("socket"))
	testserver.Must(t, err)
	awaitSh(t, box, "test $(ls /tmp/*-began | wc -l) = 3")
	leave()
	rest.Wait()
	events.Body.Close()
	stream.Close()
	box.Sh("touch /tmp/left")
	awaitSh(t, box, "test $(ls /tmp/*-done | wc -l) = 3")
}

// execMany runs commands a few at once, and checks that each gets its own output.
func execMany(t *testing.T, box *testserver.Box, workers, each int) {
	var wg sync.WaitGroup
	for worker := range workers {
		wg.Go(func() {
			for i := range each {
				word := fmt.Sprint(worker, "-", i)
				got, err := box.Exec(t.Context(), api.ExecRequest{Command: "echo " + word})
				if err != nil || got != (api.ExecResult{Stdout: word + "\n"}) {
					t.Errorf("echo %s: %+v, %v", word, got, err)
					return
				}
			}
		})
	}
	wg.Wait()
}

func execConcurrent(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	execMany(t, box, 100, 1)
}

// execLeaks runs TORPOR_TEST_EXECS commands, by default up to 1,000.
func execLeaks(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	usage := func() (descriptors, cgroups, zombies, kib int) {
		_, err := fmt.Sscan(box.Sh(`ls /proc/1/fd | wc -l; find /sys/fs/cgroup -type d | wc -l
			ps -eo stat | grep -c Z; awk '/VmRSS/ {print $2}' /proc/1/status`), &descriptors, &cgroups, &zombies, &kib)
		testserver.Must(t, err)
		return descriptors, cgroups, zombies, kib
	}
	count, err := strconv.Atoi(cmp.Or(os.Getenv("TORPOR_TEST_EXECS"), strconv.Itoa(box.Rounds(1000))))
	testserver.Must(t, err)
	execMany(t, box, 4, box.Rounds(50))
	descriptors, cgroups, _, kib := usage()
	execMany(t, box, 4, count/4)
	testserver.Eventually(t, "the agent holds no more than before", func() bool {
		d, c, z, k := usage()
		t.Logf("descriptors %d to %d, cgroups %d to %d, KiB %d to %d, zombies %d", descriptors, d, cgroups, c, kib, k, z)
		return d <= descriptors+4 && c <= cgroups && z == 0 && k <= kib+8<<10
	})
	all, err := box.Processes(t.Context())
	if err != nil || len(all) > 100 {
		t.Errorf("%d commands are remembered, %v", len(all), err)
	}
}

func execAgent(t *testing.T, s *testserver.Server, _ *testserver.Box) {
	box := s.Create(t, api.CreateRequest{})
	box.StartCounter()
	box.Sh("for s in KILL STOP TERM INT HUP QUIT ABRT SEGV USR1 TSTP; do kill -s $s 1; done 2>/dev/null; true")
	box.Expect(testserver.CountCommand, "1")
	box.Sh("touch /dev/shm/memory; kill -9 -1; true")
	box.Expect("ls /dev/shm/memory", "/dev/shm/memory")

	// A well-formed hello, which the agent would answer if it took the call.
	box.Expect(`python3 - <<'END'
import socket, struct
hello = b'{"op":"hello","args":{}}'
for host in "127.0.0.1", "169.254.77.2":
    try:
        s = socket.create_connection((host, 49983))
        s.sendall(struct.pack(">II", len(hello), 0) + hello)
        print(len(s.recv(100)))
    except ConnectionError:
        print(0)
END`, "0\n0")
	testserver.Must(t, box.Delete(t.Context()))
}

// The limits here are the server's clocks, so the test mostly waits.
func TestExecClocks(t *testing.T) {
	t.Parallel()
	eachEngine(t, testserver.Options{Args: []string{"--exec-timeout=1s"}}, func(t *testing.T, s *testserver.Server) {
		box := s.Create(t, api.CreateRequest{})
		w := wireToken(t, s, box)
		quiet := w.open("POST /exec/stream", `{"command":"sleep 600","timeout_s":-1}`)
		silent := dialSocket(t, s, box, "/exec/connect", api.ExecProtocol)

		slow := api.ExecRequest{Command: "sleep 600"}
		wantSame(t, "the default limit by REST", execByREST(t, s, box, slow).ExitCode, 124)
		wantSame(t, "the default limit by SSE", execBySSE(t, s, box, slow).ExitCode, 124)
		slow.Command = "sleep 2"
		wantSame(t, "the exit code by WebSocket", execBySocket(t, s, box, slow).ExitCode, 0)
		result, err := box.Exec(t.Context(), slow)
		testserver.Must(t, err)
		wantSame(t, "the exit code by the SDK", result.ExitCode, 0)

		sleeper := s.Create(t, api.CreateRequest{})
		limited, err := sleeper.Start(t.Context(), api.ExecRequest{Command: "sleep .5; read line; sleep .5", Stdin: true, TimeoutS: 6})
		testserver.Must(t, err)
		testserver.Must(t, sleeper.Sleep(t.Context(), api.SleepDisk))
		time.Sleep(7 * time.Second)
		testserver.Must(t, sleeper.WriteStdin(t.Context(), limited.ID, strings.NewReader("\n"), false))
		limited, err = sleeper.Wait(t.Context(), limited.ID)
		testserver.Must(t, err)
		wantSame(t, "the exit code after a pause longer than the limit", *limited.ExitCode, 0)

		wantSame(t, "the close of a socket that sent nothing", silent.closeCode(), 1008)
		lines := bufio.NewReader(quiet.Body)
		line, err := lines.ReadString('\n')
		testserver.Must(t, err)
		wantSame(t, "a quiet stream's first line", line, ": keepalive\n")

		testserver.Must(t, box.Delete(t.Context()))
		rest, err := io.ReadAll(lines)
		testserver.Must(t, err)
		if !regexp.MustCompile(`"code":"exec_failed".*"exit_code":[1-9].*"finished":true.*\n\n$`).Match(rest) {
			t.Errorf("the stream of a deleted sandbox ended with %q", rest)
		}
	})
}
