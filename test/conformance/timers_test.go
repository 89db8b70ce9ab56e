package conformance

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// awaitPause waits until a timer has paused the sandbox.
func awaitPause(t *testing.T, box *testserver.Box, reason string) (state api.Sandbox) {
	t.Helper()
	testserver.Eventually(t, "the sandbox is paused", func() bool {
		state = box.State()
		return state.Status == api.StatusPaused
	})
	wantSame(t, "the reason for the pause", state.PauseReason, reason)
	return state
}

func awaitDeletion(t *testing.T, s *testserver.Server, box *testserver.Box) {
	t.Helper()
	testserver.Eventually(t, "the sandbox is deleted", func() bool {
		_, err := box.Get(t.Context())
		return client.Code(err) == "not_found" && len(s.Guests(box.ID)) == 0
	})
}

func patchTimers(t *testing.T, box *testserver.Box, req api.PatchRequest) {
	t.Helper()
	testserver.Must(t, box.Update(t.Context(), req))
}

// outlast waits until a sandbox made now has been paused by a timer of that
// length, by when any earlier timer that is no longer would have fired.
func outlast(t *testing.T, s *testserver.Server, seconds int) {
	t.Helper()
	awaitPause(t, s.Create(t, api.CreateRequest{TimeoutSeconds: &seconds}), "timeout")
}

func TestTimers(t *testing.T) {
	t.Parallel()
	outside := outsideWorld(t)
	eachEngine(t, testserver.Options{}, func(t *testing.T, s *testserver.Server) {
		// They mostly wait, so they all run at once.
		var wg sync.WaitGroup
		for name, fn := range map[string]func(*testing.T, *testserver.Server){
			"timeout": timersTimeout, "writes": timersWrites, "auto-delete": timersAutoDelete, "patches": timersPatches,
			"idle with a command": func(t *testing.T, s *testserver.Server) { timersIdle(t, s, "exec sleep 600", true) },
			"idle with CPU use":   func(t *testing.T, s *testserver.Server) { timersIdle(t, s, "while :; do sleep .02; ls; done", false) },
			"idle with a connection": func(t *testing.T, s *testserver.Server) {
				timersIdle(t, s, "exec bash -c 'exec cat </dev/tcp/"+outside.echo(t)+"'", false)
			},
		} {
			wg.Go(func() { t.Run(name, func(t *testing.T) { fn(t, s) }) })
		}
		wg.Wait()
	})
}

func timersTimeout(t *testing.T, s *testserver.Server) {
	began := time.Now()
	box := s.Create(t, api.CreateRequest{TimeoutSeconds: new(2)})
	busy := spawnDialogue(t, box, api.ExecRequest{Command: "while :; do sleep .02; done"})
	defer busy.Close()
	for range 2 {
		if state := awaitPause(t, box, "timeout"); state.PausedAt.Before(began.Add(2 * time.Second).Truncate(time.Millisecond)) {
			t.Errorf("active from %v, it was paused at %v", began, state.PausedAt)
		}
		began = time.Now()
		_, err := box.Resume(t.Context())
		testserver.Must(t, err)
	}
}

func timersWrites(t *testing.T, s *testserver.Server) {
	box := s.Create(t, api.CreateRequest{TimeoutSeconds: new(1)})
	// Each write wakes the sandbox, so they run through at least one pause.
	n := 0
	testserver.Eventually(t, "a timer has come between two writes", func() bool {
		for range 5 {
			n++
			_, err := box.WriteFile(t.Context(), fmt.Sprintf("/written/%06d", n), strings.NewReader(fmt.Sprintln(n)), 0)
			testserver.Must(t, err)
			// A command that is slow to start may be caught by the pause, until a resume.
			done := make(chan error, 1)
			go func() {
				_, err := box.Exec(t.Context(), api.ExecRequest{Command: fmt.Sprint("echo ", n, " >>/appended")})
				done <- err
			}()
			testserver.Eventually(t, "the command ends", func() bool {
				_, _ = box.Resume(t.Context())
				return len(done) > 0
			})
			testserver.Must(t, <-done)
		}
		return box.State().LastResume != ""
	})
	patchTimers(t, box, api.PatchRequest{TimeoutSeconds: api.ClearTimer()})
	testserver.Must(t, box.Sleep(t.Context(), api.SleepDisk))
	box.Expect("cat /written/* /appended", strings.TrimSpace(countTo(n)+countTo(n)))
}

func timersIdle(t *testing.T, s *testserver.Server, command string, attached bool) {
	box := s.Create(t, api.CreateRequest{})
	d := spawnDialogue(t, box, api.ExecRequest{Command: "echo started; exec >/dev/null; " + command})
	if d.hear("started"); !attached {
		d.Close()
	}
	patchTimers(t, box, api.PatchRequest{IdleTimeoutSeconds: api.SetTimer(2)})
	outlast(t, s, 4)
	wantSame(t, "the status while in use", box.State().Status, api.StatusActive)
	if d.Close(); !attached {
		testserver.Must(t, box.Signal(t.Context(), d.ProcessID, "SIGKILL"))
	}
	awaitPause(t, box, "idle")
}

func timersAutoDelete(t *testing.T, s *testserver.Server) {
	box := s.Create(t, api.CreateRequest{AutoDeleteSeconds: new(0)})
	testserver.Must(t, box.Pause(t.Context()))
	awaitDeletion(t, s, box)

	box = s.Create(t, api.CreateRequest{AutoDeleteSeconds: new(3600)})
	testserver.Must(t, box.Pause(t.Context()))
	state := box.State()
	wantSame(t, "the time from pause to deletion", state.AutoDeleteAt.Sub(state.PausedAt.Time), time.Hour)
	state, err := box.Resume(t.Context())
	testserver.Must(t, err)
	wantSame(t, "disarmed by a resume", state.AutoDeleteAt.IsZero(), true)
	patchTimers(t, box, api.PatchRequest{AutoDeleteSeconds: api.SetTimer(1)})
	outlast(t, s, 2)
	wantSame(t, "the status of an active sandbox", box.State().Status, api.StatusActive)
	testserver.Must(t, box.Pause(t.Context()))
	awaitDeletion(t, s, box)
}

func timersPatches(t *testing.T, s *testserver.Server) {
	box := s.Create(t, api.CreateRequest{TimeoutSeconds: new(3600), IdleTimeoutSeconds: new(3600)})
	patchTimers(t, box, api.PatchRequest{TimeoutSeconds: api.SetTimer(1)})
	paused := awaitPause(t, box, "timeout")
	wantSame(t, "a timer that was not patched", asJSON(paused.IdleTimeoutSeconds), "3600")

	patchTimers(t, box, api.PatchRequest{AutoDeleteSeconds: api.SetTimer(3600)})
	if at := box.State().AutoDeleteAt; !at.After(paused.PausedAt.Add(time.Hour)) {
		t.Errorf("set while paused, the timer fires at %v; it must count from the patch, not from %v", at, paused.PausedAt)
	}
	off := api.ClearTimer()
	patchTimers(t, box, api.PatchRequest{TimeoutSeconds: off, IdleTimeoutSeconds: off, AutoDeleteSeconds: off})
	state := box.State()
	if state.TimeoutSeconds != nil || state.IdleTimeoutSeconds != nil || state.AutoDeleteSeconds != nil || !state.AutoDeleteAt.IsZero() {
		t.Errorf("with its timers cleared it is %s", asJSON(state))
	}
	box.Sh("true")
	outlast(t, s, 2)
	testserver.Must(t, box.Pause(t.Context()))
	patchTimers(t, box, api.PatchRequest{AutoDeleteSeconds: api.SetTimer(0)})
	awaitDeletion(t, s, box)
}

func TestTimersSurviveRestarts(t *testing.T) {
	t.Parallel()
	eachEngine(t, testserver.Options{Failpoints: true}, func(t *testing.T, s *testserver.Server) {
		// Each server's clock is an hour ahead of the last one's.
		lasting := s.Create(t, api.CreateRequest{TimeoutSeconds: new(86400), IdleTimeoutSeconds: new(86400)})
		for hour, end := range []func(){s.Stop, s.Kill} {
			timed := s.Create(t, api.CreateRequest{TimeoutSeconds: new(1800)})
			timed.StartCounter()
			idle := s.Create(t, api.CreateRequest{IdleTimeoutSeconds: new(1800)})
			doomed := s.Create(t, api.CreateRequest{AutoDeleteSeconds: new(1800)})
			spared := s.Create(t, api.CreateRequest{AutoDeleteSeconds: new(1800)})
			testserver.Must(t, doomed.Pause(t.Context()))
			testserver.Must(t, spared.Pause(t.Context()))
			spared.Sh("true")

			end()
			s.Env = []string{fmt.Sprintf("TORPOR_CLOCK_AHEAD=%dh", hour+1)}
			s.Start()
			awaitPause(t, timed, "timeout")
			awaitPause(t, idle, "idle")
			awaitDeletion(t, s, doomed)
			timed.Expect(testserver.CountCommand, "1")
			wantSame(t, "the status of one whose deletion was cancelled", spared.State().Status, api.StatusActive)
			wantSame(t, "the status of one with time left", lasting.State().Status, api.StatusActive)
			for _, box := range []*testserver.Box{timed, idle, spared} {
				testserver.Must(t, box.Delete(t.Context()))
			}
		}
	})
}
