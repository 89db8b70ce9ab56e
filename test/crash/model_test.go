package crash

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

// lifecycle is a sandbox as a sequential program would have it.
type lifecycle struct {
	paused, deleted bool
	count           int
	label           string
}

type call struct{ name, label string }

type outcome struct {
	code   string
	status api.Status
	count  int
	label  string
}

// step returns the states that may follow a call with that outcome.
func step(s lifecycle, in call, out outcome) []any {
	only := func(ok bool) []any {
		if ok {
			return []any{s}
		}
		return nil
	}
	before := s
	switch {
	case in.name == "wake":
		// An exec wakes the sandbox first, and again if a pause gets in between.
		s.paused = s.paused && s.deleted
		return []any{before, s}
	case in.name == "count" && out.code != "":
		// A rollback or a delete cut it off, before or after it counted.
		if !s.deleted {
			s.count++
		}
		return []any{before, s}
	case s.deleted || out.code == "not_found":
		return only(s.deleted && out.code == "not_found")
	case in.name == "pause":
		s.paused = true
		return only((out.code == "conflict" && before.paused) || (out.code == "" && !before.paused))
	case in.name == "get":
		passing := out.status == api.StatusPausing || out.status == api.StatusResuming
		return only(out.label == s.label && (passing || (out.status == api.StatusPaused) == s.paused))
	case in.name == "count":
		s.count++
		return only(out.count == s.count)
	case in.name == "sleep":
		s.paused = true
	case in.name == "resume":
		s.paused = false
	case in.name == "rollback":
		s.paused, s.count = false, 0
	case in.name == "patch":
		s.label = in.label
	case in.name == "delete":
		s.deleted = true
	}
	return only(out.code == "")
}

var lifecycleModel = porcupine.NondeterministicModel{
	Init: func() []any { return []any{lifecycle{}} },
	Step: func(state, in, out any) []any { return step(state.(lifecycle), in.(call), out.(outcome)) },
}

// TestConcurrentCallsAreLinearizable races every lifecycle call on one sandbox
// and looks for an order, one at a time, that explains all the answers.
func TestConcurrentCallsAreLinearizable(t *testing.T) {
	s := ts.New(t, ts.Options{})
	names := strings.Fields("pause pause sleep resume resume count count count get get patch rollback snapshot fork")
	for round := range 3 {
		box := s.Create(t, api.CreateRequest{})
		box.Sh("echo 0 >/dev/shm/count")
		origin, err := box.Snapshot(t.Context(), api.SnapshotRequest{})
		ts.Must(t, err)

		var mu sync.Mutex
		var history []porcupine.Operation
		began := time.Now()
		record := func(clientID int, name, label string) {
			op := porcupine.Operation{ClientId: clientID, Call: int64(time.Since(began))}
			out := perform(t, s, box, name, label, origin.ID)
			op.Return, op.Input, op.Output = int64(time.Since(began)), call{name, label}, out
			mu.Lock()
			defer mu.Unlock()
			history = append(history, op)
			if name == "count" {
				op.Input = call{name: "wake"}
				history = append(history, op, op, op)
			}
		}
		var clients sync.WaitGroup
		for id := range 4 {
			random := rand.New(rand.NewPCG(uint64(setting("TORPOR_TEST_SEED", 1)), uint64(round*4+id)))
			clients.Go(func() {
				for i := range 14 {
					name := names[random.IntN(len(names))]
					if id == 0 && i == 12 {
						name = "delete"
					}
					record(id, name, fmt.Sprint(id, "-", i))
				}
			})
		}
		// A command that a pause has caught waits for a resume.
		done := make(chan struct{})
		go func() { clients.Wait(); close(done) }()
		for waiting := true; waiting; {
			select {
			case <-done:
				waiting = false
			case <-time.After(3 * time.Second):
				record(4, "resume", "")
			}
		}
		if !porcupine.CheckOperations(lifecycleModel.ToModel(), history) {
			for _, op := range history {
				t.Logf("%6d %6d client %d %v %+v", op.Call/1e6, op.Return/1e6, op.ClientId, op.Input, op.Output)
			}
			t.Fatal("no order of the calls explains their answers")
		}
		if guests := s.Guests(""); len(guests) > 0 {
			t.Fatalf("%d guests outlive their sandboxes", len(guests))
		}
	}
}

func perform(t *testing.T, s *ts.Server, box *ts.Box, name, label, origin string) (out outcome) {
	var err error
	switch ctx := t.Context(); name {
	case "pause":
		err = box.Pause(ctx)
	case "sleep":
		err = box.Sleep(ctx, api.SleepDisk)
	case "resume":
		_, err = box.Resume(ctx)
	case "rollback":
		_, err = box.Rollback(ctx, origin)
	case "snapshot":
		_, err = box.Snapshot(ctx, api.SnapshotRequest{})
	case "patch":
		err = box.Update(ctx, api.PatchRequest{Metadata: map[string]string{"label": label}})
	case "delete":
		err = box.Delete(ctx)
	case "get":
		var state api.Sandbox
		state, err = box.Get(ctx)
		out.status, out.label = state.Status, state.Metadata["label"]
	case "fork":
		var forks []api.Sandbox
		if forks, err = box.Fork(ctx, api.ForkRequest{}); err == nil {
			err = s.Client.Sandbox(forks[0].ID).Delete(ctx)
		}
	case "count":
		var result api.ExecResult
		result, err = box.Exec(ctx, api.ExecRequest{Command: `cd /dev/shm; flock . sh -c 'read n <count; echo $((n+1)) >count; echo $((n+1))'`})
		out.count, _ = strconv.Atoi(strings.TrimSpace(result.Stdout))
	}
	if out.code = client.Code(err); err != nil && out.code != "conflict" && out.code != "not_found" {
		t.Errorf("%s: %v", name, err)
	}
	return out
}
