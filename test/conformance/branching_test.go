package conformance

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

func snapshotOf(t *testing.T, box *ts.Box, req api.SnapshotRequest) api.Snapshot {
	t.Helper()
	snap, err := box.Snapshot(t.Context(), req)
	ts.Must(t, err)
	return snap
}

func TestSnapshots(t *testing.T) {
	eachEngine(t, ts.Options{}, func(t *testing.T, s *ts.Server) {
		t.Run("at every depth, and outliving the source", func(t *testing.T) {
			source := s.Create(t, api.CreateRequest{
				EnvVars: map[string]string{"A": "inherited", "B": "old"}, TimeoutSeconds: new(900), MemoryMiB: new(512), Metadata: map[string]string{"k": "v"},
			})
			source.StartCounter()
			var snaps []api.Snapshot
			for i, depth := range []api.Sleep{"", api.SleepMemory, api.SleepDisk, api.SleepStore} {
				source.Sh(fmt.Sprintf("%s; echo %d >file", ts.CountCommand, i))
				if depth != "" {
					ts.Must(t, source.Sleep(t.Context(), depth))
				}
				snaps = append(snaps, snapshotOf(t, source, api.SnapshotRequest{}))
				if state := source.State(); state.Sleep != depth {
					t.Fatalf("a snapshot moved its source from %q to %q", depth, state.Sleep)
				}
			}
			ts.Must(t, source.Delete(t.Context()))
			listed, total, err := s.Client.Snapshots(t.Context(), client.SnapshotOptions{SandboxID: source.ID, Page: client.Page{Limit: 3}})
			if err != nil || total != 4 || len(listed) != 3 || listed[0].ID != snaps[3].ID {
				t.Fatalf("%d of %d snapshots, %v", len(listed), total, err)
			}
			for i, snap := range snaps {
				if snap.Kind != api.SnapshotKindFull || snap.SizeBytes == 0 || snap.ReadyAt == nil || snap.Resources.MemoryMiB != 512 {
					t.Fatalf("%+v", snap)
				}
				child := s.Create(t, api.CreateRequest{FromSnapshot: snap.ID, EnvVars: map[string]string{"B": "new"}})
				ts.Must(t, s.Client.DeleteSnapshot(t.Context(), snap.ID))
				ts.Must(t, child.Sleep(t.Context(), api.SleepDisk))
				child.Expect("cat file; echo $A $B; "+ts.CountCommand, fmt.Sprintf("%d\ninherited new\n%d", i, i+2))
				if c := child.Created; c.SourceSnapshotID != snap.ID || *c.TimeoutSeconds != 900 || c.MemoryMiB != 512 || len(c.Metadata) > 0 {
					t.Fatalf("%+v", c)
				}
			}
		})

		t.Run("of files alone", func(t *testing.T) {
			source := s.Create(t, api.CreateRequest{})
			source.Sh("echo unsynced >file; sleep 1000 &")
			files, full := snapshotOf(t, source, api.SnapshotRequest{Kind: api.SnapshotKindFiles}), snapshotOf(t, source, api.SnapshotRequest{})
			child := s.Create(t, api.CreateRequest{FromSnapshot: files.ID, MemoryMiB: new(2048)})
			child.Expect("pgrep -c sleep; cat file", "0\nunsynced")
			wantMemory(t, child, 2048)
			_, err := s.Client.Create(t.Context(), api.CreateRequest{Name: "x", FromSnapshot: full.ID, MemoryMiB: new(2048)})
			ts.Refused(t, err, "bad_request", "memory_mib")
			_, err = child.Rollback(t.Context(), full.ID)
			ts.Refused(t, err, "conflict", "size")
		})

		t.Run("keys, names and refusals", func(t *testing.T) {
			source := s.Create(t, api.CreateRequest{})
			req := api.SnapshotRequest{Name: "first", IdempotencyKey: "once"}
			made := make(chan api.Snapshot, 3)
			for range 3 {
				go func() { snap, _ := source.Snapshot(t.Context(), req); made <- snap }()
			}
			snap := <-made
			if b, c := <-made, <-made; snap.ID == "" || b.ID != snap.ID || c.ID != snap.ID {
				t.Fatalf("one key made %q, %q and %q", snap.ID, b.ID, c.ID)
			}
			if renamed, err := s.Client.RenameSnapshot(t.Context(), snap.ID, "second"); err != nil || *renamed.Name != "second" {
				t.Fatalf("%+v, %v", renamed, err)
			}
			ts.Must(t, s.Client.DeleteSnapshot(t.Context(), snap.ID))
			_, err := source.Snapshot(t.Context(), req)
			ts.Refused(t, err, "gone")
			_, err = s.Client.Create(t.Context(), api.CreateRequest{Name: "x", FromSnapshot: snap.ID})
			ts.Refused(t, err, "not_found")
			_, err = source.Snapshot(t.Context(), api.SnapshotRequest{Kind: "all", Name: strings.Repeat("n", 65)})
			ts.Refused(t, err, "bad_request", "kind", "name")
		})

		t.Run("a damaged disk is found before use", func(t *testing.T) {
			source := s.Create(t, api.CreateRequest{})
			source.StartCounter()
			snap := snapshotOf(t, source, api.SnapshotRequest{})
			s.Create(t, api.CreateRequest{FromSnapshot: snap.ID})
			ts.Must(t, flipByte(filepath.Join(s.Data, "snapshots", snap.ID, "disk.img")))
			_, err := s.Client.Create(t.Context(), api.CreateRequest{Name: "x", FromSnapshot: snap.ID})
			ts.Refused(t, err, "internal_error", snap.ID, "damaged")
			_, err = source.Rollback(t.Context(), snap.ID)
			ts.Refused(t, err, "internal_error", "damaged")
			source.Expect(ts.CountCommand, "1")
		})

		t.Run("fifty during heavy output leave no gap or repeat", func(t *testing.T) {
			source := s.Create(t, api.CreateRequest{})
			stream, err := source.Spawn(t.Context(), api.ExecRequest{Command: "seq 1000000000000"})
			ts.Must(t, err)
			lines, ended := &sequence{}, make(chan error, 1)
			go func() { _, err := stream.Wait(t.Context(), lines, nil); ended <- err }()
			for i := range source.Rounds(50) {
				snap := snapshotOf(t, source, api.SnapshotRequest{})
				if i%10 == 0 || os.Getenv("TORPOR_TEST_LONG") != "" {
					child := s.Create(t, api.CreateRequest{FromSnapshot: snap.ID})
					child.Expect("echo works", "works")
					ts.Must(t, child.Delete(t.Context()))
				}
				ts.Must(t, s.Client.DeleteSnapshot(t.Context(), snap.ID))
			}
			ts.Must(t, source.Signal(t.Context(), stream.ProcessID, "SIGKILL"))
			if err := <-ended; err != nil || lines.last < 1000 {
				t.Fatalf("after line %d: %v", lines.last, err)
			}
		})
	})
}

// sequence takes the lines 1, 2, 3 and so on, and nothing else.
type sequence struct {
	last    int
	pending []byte
}

func (s *sequence) Write(p []byte) (int, error) {
	for s.pending = append(s.pending, p...); ; s.last++ {
		line, rest, whole := bytes.Cut(s.pending, []byte("\n"))
		if !whole {
			return len(p), nil
		}
		if n, _ := strconv.Atoi(string(line)); n != s.last+1 {
			return 0, fmt.Errorf("the next line is %q", line)
		}
		s.pending = rest
	}
}

func TestForks(t *testing.T) {
	eachEngine(t, ts.Options{Args: []string{"--memory-mib=1024"}}, func(t *testing.T, s *ts.Server) {
		source := s.Create(t, api.CreateRequest{Name: "source", Metadata: map[string]string{"role": "source"}})
		source.StartCounter()
		source.Sh("echo before >file")
		terminal, err := source.Spawn(t.Context(), api.ExecRequest{Command: "read line; echo got $line", Terminal: api.TerminalSize{Cols: 80, Rows: 24}})
		ts.Must(t, err)

		forks, err := source.Fork(t.Context(), api.ForkRequest{Count: new(8), Metadata: map[string]string{"role": "fork"}, TimeoutSeconds: new(600)})
		ts.Must(t, err)
		const identity = "hostname; head -c 16 /dev/urandom | base64; cat /proc/sys/kernel/random/uuid"
		seen := map[string]bool{}
		for i, state := range append(forks, source.Created) {
			box := s.Box(t, state)
			box.Expect(fmt.Sprintf("cat file; echo %d >file; %s", i, ts.CountCommand), "before\n1")
			for _, value := range append(strings.Fields(box.Sh(identity)), state.AccessToken, state.Name) {
				if seen[value] {
					t.Fatalf("two sandboxes share %q", value)
				}
				seen[value] = true
			}
		}
		for _, fork := range forks {
			if fork.Status != api.StatusActive || fork.SourceSandboxID != source.ID || fork.Metadata["role"] != "fork" || *fork.TimeoutSeconds != 600 {
				t.Fatalf("%+v", fork)
			}
		}
		if status := statusWithToken(t, s, forks[0].ID, source.Created.AccessToken); status != 401 {
			t.Fatalf("the source's token on a fork: %d", status)
		}

		var shown bytes.Buffer
		_, _ = terminal.Write([]byte("hello\n"))
		if _, err := terminal.Wait(t.Context(), &shown, nil); err != nil || !strings.Contains(shown.String(), "got hello") {
			t.Fatalf("the source's terminal shows %q, %v", shown.String(), err)
		}

		// Only some of these would fit, so none is made. Machines share the memory that they inherit.
		source.Sh(`python3 -c 'import time; data = b"x" * (200 << 20); open("/tmp/full", "w"); time.sleep(1000)' >/dev/null 2>&1 &
			until [ -e /tmp/full ]; do sleep 0.1; done`)
		tooMany := 6
		if source.Machine() {
			tooMany = 100
		}
		_, err = source.Fork(t.Context(), api.ForkRequest{Count: &tooMany})
		ts.Refused(t, err, "host_capacity")
		if _, total, _ := s.Client.List(t.Context(), client.ListOptions{}); total != 9 || len(s.Guests("")) != 9 {
			t.Fatalf("%d sandboxes and %d guests after a refused fork", total, len(s.Guests("")))
		}
		_, err = source.Fork(t.Context(), api.ForkRequest{Count: new(101)})
		ts.Refused(t, err, "bad_request", "count")

		ts.Must(t, source.Delete(t.Context()))
		first := s.Box(t, forks[0])
		ts.Must(t, first.Sleep(t.Context(), api.SleepStore))
		grandchildren, err := first.Fork(t.Context(), api.ForkRequest{})
		ts.Must(t, err)
		s.Box(t, grandchildren[0]).Expect("cat file; "+ts.CountCommand, "0\n2")

		lineage, err := s.Client.Lineage(t.Context())
		if err != nil || len(lineage) != 10 || lineage[0].Status != "deleted" || lineage[9].ParentID != first.ID {
			t.Fatalf("%+v, %v", lineage, err)
		}
	})
}

func statusWithToken(t *testing.T, s *ts.Server, id, token string) int {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, s.URL+"/processes", nil)
	ts.Must(t, err)
	req.Header.Set(api.HeaderSandboxID, id)
	req.Header.Set(api.HeaderAccessToken, token)
	resp, err := s.Client.HTTP.Do(req)
	ts.Must(t, err)
	defer resp.Body.Close()
	return resp.StatusCode
}

func TestRollback(t *testing.T) {
	eachEngine(t, ts.Options{Args: []string{"--sink-after=0s"}}, func(t *testing.T, s *ts.Server) {
		box := s.Create(t, api.CreateRequest{})
		box.StartCounter()
		name := box.Sh("echo good >file; hostname")
		good := snapshotOf(t, box, api.SnapshotRequest{})
		ts.Must(t, box.Update(t.Context(), api.PatchRequest{Metadata: map[string]string{"set": "later"}}))

		for _, depth := range []api.Sleep{"", api.SleepMemory, api.SleepStore} {
			box.Sh("echo bad >file; touch stray; " + ts.CountCommand)
			stream, err := box.Spawn(t.Context(), api.ExecRequest{Command: "touch started; sleep 1000"})
			ts.Must(t, err)
			box.Sh("until [ -e started ]; do sleep 0.02; done")
			ts.Eventually(t, "the snapshot has sunk", func() bool {
				snap, _ := s.Client.GetSnapshot(t.Context(), good.ID)
				return snap.Sleep == api.SleepStore
			})
			if depth != "" {
				ts.Must(t, box.Sleep(t.Context(), depth))
			}
			state, err := box.Rollback(t.Context(), good.ID)
			if err != nil || state.Status != api.StatusActive || state.AccessToken != box.Created.AccessToken || state.Metadata["set"] != "later" {
				t.Fatalf("%+v, %v", state, err)
			}
			box.Expect("cat file; ls; "+ts.CountCommand, "good\nfile\n1")
			_, err = stream.Wait(t.Context(), nil, nil)
			ts.Refused(t, err, "exec_failed", "rolled back")
		}

		// Keeping the best branch is a rollback to its snapshot.
		best := s.Create(t, api.CreateRequest{FromSnapshot: good.ID})
		best.Sh("echo best >file")
		_, err := box.Rollback(t.Context(), snapshotOf(t, best, api.SnapshotRequest{}).ID)
		ts.Must(t, err)
		box.Expect("cat file; hostname", "best\n"+name)
	})
}
