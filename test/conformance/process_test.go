package conformance

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func exitOf(t *testing.T, box *testserver.Box, id string) int {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testserver.Patience)
	defer cancel()
	process, err := box.Wait(ctx, id)
	testserver.Must(t, err)
	return *process.ExitCode
}

// seededBytes is the same random data every time.
func seededBytes(size int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), size) }

// dialogue reads a stream's output by lines.
type dialogue struct {
	*client.Stream
	t     *testing.T
	lines *bufio.Reader
	// exit is set once lines has ended.
	exit client.Exit
}

func converse(t *testing.T, stream *client.Stream) *dialogue {
	r, w := io.Pipe()
	d := &dialogue{Stream: stream, t: t, lines: bufio.NewReader(r)}
	go func() {
		ctx, cancel := context.WithTimeout(t.Context(), testserver.Patience)
		defer cancel()
		var err error
		d.exit, err = stream.Wait(ctx, w, w)
		w.CloseWithError(err)
	}()
	return d
}

func (d *dialogue) say(line string) {
	d.t.Helper()
	_, err := io.WriteString(d, line+"\n")
	testserver.Must(d.t, err)
}

func (d *dialogue) hear(want string) {
	d.t.Helper()
	line, err := d.lines.ReadString('\n')
	testserver.Must(d.t, err)
	wantSame(d.t, "the next line", strings.TrimSpace(line), want)
}

func (d *dialogue) end(want client.Exit) {
	d.t.Helper()
	rest, err := io.ReadAll(d.lines)
	testserver.Must(d.t, err)
	wantSame(d.t, "the remaining output", string(rest), "")
	wantSame(d.t, "the exit", d.exit, want)
}

// parrot numbers and repeats its input, and exits with the count.
var parrot = api.ExecRequest{Command: `n=0; while read line; do n=$((n+1)); echo "$n $line"; done; exit $n`, Stdin: true}

func spawnDialogue(t *testing.T, box *testserver.Box, req api.ExecRequest) *dialogue {
	t.Helper()
	stream, err := box.Spawn(t.Context(), req)
	testserver.Must(t, err)
	return converse(t, stream)
}

func TestProcesses(t *testing.T) {
	eachEngine(t, testserver.Options{}, func(t *testing.T, s *testserver.Server) {
		box := s.Create(t, api.CreateRequest{})
		for name, fn := range map[string]func(*testing.T, *testserver.Server, *testserver.Box){
			"background": processBackground, "offsets": processOffsets, "tree": processTree, "binary input": processBinary,
			"spawn": processSpawn, "detach": processDetach, "attached": processAttached, "restart": processRestart,
		} {
			t.Run(name, func(t *testing.T) { fn(t, s, s.Box(t, box.Created)) })
		}
	})
}

func processBackground(t *testing.T, s *testserver.Server, box *testserver.Box) {
	ctx, w := t.Context(), wireToken(t, s, box)
	p, err := box.Start(ctx, api.ExecRequest{Command: "sleep", Args: []string{"600"}})
	testserver.Must(t, err)
	awaitSh(t, box, "test \"$(ps -o args= -p "+asJSON(p.PID)+")\" = 'sleep 600'")
	all, err := box.Processes(ctx)
	testserver.Must(t, err)
	if !slices.ContainsFunc(all, func(q api.Process) bool { return q.ID == p.ID && q.Running && q.Command == "sleep 600" }) {
		t.Errorf("%+v is not among %+v", p, all)
	}
	body, _ := w.want(200, "GET /processes/"+p.ID+"?wait_s=1", "")
	wantSame(t, "running after a wait", fromJSON[api.Process](t, body).Running, true)
	w.refused(400, "GET /processes/"+p.ID+"?wait_s=3601", "", "wait_s")
	testserver.Refused(t, box.WriteStdin(ctx, p.ID, strings.NewReader("x"), false), "conflict", "stdin")
	testserver.Refused(t, box.Signal(ctx, p.ID, "SIGNOPE"), "bad_request", "SIGNOPE")
	testserver.Refused(t, box.Signal(ctx, "missing", "SIGTERM"), "not_found")
	_, err = box.Attach(ctx, "missing", 0)
	testserver.Refused(t, err, "not_found", "missing")

	testserver.Must(t, box.Signal(ctx, p.ID, "usr1"))
	wantSame(t, "the exit code", exitOf(t, box, p.ID), 138)
	testserver.Must(t, box.Signal(ctx, p.ID, "SIGKILL")) // Too late, and harmless.
	p, err = box.Process(ctx, p.ID)
	if err != nil || p.Running || *p.ExitCode != 138 || p.FinishedAt.Before(p.StartedAt.Time) {
		t.Errorf("the finished process is %+v, %v", p, err)
	}
}

func processOffsets(t *testing.T, s *testserver.Server, box *testserver.Box) {
	p, err := box.Start(t.Context(), api.ExecRequest{Command: "seq 500000"})
	testserver.Must(t, err)
	exitOf(t, box, p.ID)
	stream, err := box.Attach(t.Context(), p.ID, 0)
	testserver.Must(t, err)
	var out strings.Builder
	exit, err := stream.Wait(t.Context(), &out, nil)
	testserver.Must(t, err)
	want := countTo(500000)
	if wantSame(t, "the kept output", out.String(), want[exit.Skipped:]); exit.Skipped == 0 || out.Len() < 900<<10 {
		t.Errorf("%d bytes were skipped and %d kept", exit.Skipped, out.Len())
	}
	body, _ := wireToken(t, s, box).want(200, "GET /processes/"+p.ID+"/stream?offset="+asJSON(len(want)-7), "")
	got, _ := gatherEvents(t, body)
	wantSame(t, "the last line", got.Stdout, "500000\n")

	// An offset may lie in output that is yet to come.
	p, err = box.Start(t.Context(), parrot)
	testserver.Must(t, err)
	stream, err = box.Attach(t.Context(), p.ID, int64(len("1 skipped\n")))
	testserver.Must(t, err)
	d := converse(t, stream)
	d.say("skipped\nshown")
	d.hear("2 shown")
	testserver.Must(t, d.CloseStdin())
	d.end(client.Exit{Code: 2})
}

func processTree(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	const both, none = "test $(pgrep -cxf 'sleep 7003') = 2", "! pgrep -xf 'sleep 7003' >/dev/null"
	for signal, code := range map[string]int{"SIGTERM": 143, "SIGKILL": 137} {
		p, err := box.Start(t.Context(), api.ExecRequest{Command: "(setsid sleep 7003 &); sleep 7003"})
		testserver.Must(t, err)
		awaitSh(t, box, both)
		testserver.Must(t, box.Signal(t.Context(), p.ID, signal))
		wantSame(t, "the exit code", exitOf(t, box, p.ID), code)
		awaitSh(t, box, none)
	}
	p, err := box.Start(t.Context(), api.ExecRequest{Command: "setsid sleep 7003 & nohup sleep 7003 &"})
	testserver.Must(t, err)
	exitOf(t, box, p.ID)
	awaitSh(t, box, both)
	p, err = box.Process(t.Context(), p.ID)
	testserver.Must(t, err)
	wantSame(t, "the detached children", p.Detached, 2)
	testserver.Must(t, box.Signal(t.Context(), p.ID, "SIGKILL"))
	awaitSh(t, box, none)
}

func processBinary(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	want, _ := io.ReadAll(seededBytes(24 << 20))
	for name, feed := range map[string]func(*client.Stream) error{
		"the socket": func(stream *client.Stream) error {
			_, err := stream.Write(want)
			return errors.Join(err, stream.CloseStdin())
		},
		"a request": func(stream *client.Stream) error {
			return box.WriteStdin(t.Context(), stream.ProcessID, bytes.NewReader(want), true)
		},
	} {
		d := spawnDialogue(t, box, api.ExecRequest{Command: "cat"})
		fed := make(chan error, 1)
		go func() {
			err := feed(d.Stream)
			if fed <- err; err != nil {
				d.Close()
			}
		}()
		got := make([]byte, len(want)/2)
		_, firstErr := io.ReadFull(d.lines, got)
		// A snapshot cuts the agent's connections in the middle of both directions.
		_, snapshotErr := box.Snapshot(t.Context(), api.SnapshotRequest{})
		rest, err := io.ReadAll(d.lines)
		testserver.Must(t, errors.Join(firstErr, snapshotErr, err, <-fed))
		wantSame(t, "input through "+name+" comes back whole", bytes.Equal(append(got, rest...), want), true)
	}
}

func processSpawn(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	// The id is good as soon as Spawn returns.
	for range 20 {
		d := spawnDialogue(t, box, api.ExecRequest{Command: "sleep 600"})
		testserver.Must(t, box.Signal(t.Context(), d.ProcessID, "SIGKILL"))
		d.end(client.Exit{Code: 137})
	}
	for _, req := range []api.ExecRequest{{Command: "true", WorkingDir: "/missing"}, {}, {Command: strings.Repeat("x", 5<<20)}} {
		stream, err := box.Spawn(t.Context(), req)
		if err == nil {
			_, err = stream.Wait(t.Context(), nil, nil)
		}
		testserver.Refused(t, err, "bad_request")
	}

	d := spawnDialogue(t, box, api.ExecRequest{
		Command:  "stty -echo; trap 'stty size' WINCH; stty size; while :; do sleep .05; done",
		Terminal: api.TerminalSize{Cols: 100, Rows: 30},
	})
	d.hear("30 100")
	testserver.Must(t, d.Resize(api.TerminalSize{Cols: 50, Rows: 10}))
	d.hear("10 50")
	testserver.Must(t, d.Signal("SIGKILL"))
	d.end(client.Exit{Code: 137})
}

func processDetach(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	for _, depth := range []api.Sleep{api.SleepMemory, api.SleepDisk} {
		d := spawnDialogue(t, box, parrot)
		d.say("before")
		d.hear("1 before")
		d.Close()
		if _, err := io.ReadAll(d.lines); !errors.Is(err, client.ErrDetached) {
			t.Errorf("Wait after Close: %v", err)
		}
		testserver.Must(t, box.WriteStdin(t.Context(), d.ProcessID, strings.NewReader("unseen\n"), false))
		testserver.Must(t, box.Sleep(t.Context(), depth))
		_, err := box.Resume(t.Context())
		testserver.Must(t, err)
		stream, err := box.Attach(t.Context(), d.ProcessID, 0)
		testserver.Must(t, err)
		d = converse(t, stream)
		d.say("after")
		testserver.Must(t, d.CloseStdin())
		for _, line := range []string{"1 before", "2 unseen", "3 after"} {
			d.hear(line)
		}
		d.end(client.Exit{Code: 3})
	}
}

func processAttached(t *testing.T, s *testserver.Server, box *testserver.Box) {
	d := spawnDialogue(t, box, parrot)
	events := wireToken(t, s, box).open("GET /processes/"+d.ProcessID+"/stream", "")
	d.say("before")
	d.hear("1 before")
	testserver.Must(t, box.Sleep(t.Context(), api.SleepDisk))
	time.Sleep(time.Second) // A listener that woke it would do so at once.
	wantSame(t, "the status with two listeners", box.State().Status, api.StatusPaused)
	d.say("after")
	d.hear("2 after")
	testserver.Must(t, d.CloseStdin())
	d.end(client.Exit{Code: 2})
	body, err := io.ReadAll(events.Body)
	testserver.Must(t, err)
	got, _ := gatherEvents(t, string(body))
	wantSame(t, "the second listener's result", got, api.ExecResult{Stdout: "1 before\n2 after\n", ExitCode: 2})
}

func processRestart(t *testing.T, s *testserver.Server, box *testserver.Box) {
	d := spawnDialogue(t, box, parrot)
	d.say("first")
	d.hear("1 first")
	waited := make(chan string, 1)
	go func() {
		p, err := box.Wait(t.Context(), d.ProcessID)
		if err != nil {
			waited <- err.Error()
		}
		waited <- asJSON(p.ExitCode)
	}()
	for i, end := range []func(){s.Stop, s.Kill} {
		box.Sh("sleep .2") // Lets Wait's request arrive.
		end()
		s.Start()
		testserver.Must(t, box.WriteStdin(t.Context(), d.ProcessID, strings.NewReader("again\n"), false))
		d.hear(asJSON(i+2) + " again")
	}
	testserver.Must(t, d.CloseStdin())
	d.end(client.Exit{Code: 3})
	wantSame(t, "what Wait returned", <-waited, "3")
}
