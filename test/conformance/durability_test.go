package conformance

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestPauseAndResume(t *testing.T) {
	eachEngine(t, ts.Options{Args: []string{"--frozen=1h"}}, func(t *testing.T, s *ts.Server) {
		t.Run("twenty rounds keep unsynced files and memory", func(t *testing.T) {
			box := s.Create(t, api.CreateRequest{})
			box.StartCounter()
			depths := []api.Sleep{api.SleepMemory, api.SleepDisk, api.SleepMemory, api.SleepDisk, api.SleepStore}
			for round := 1; round <= max(box.Rounds(20), len(depths)); round++ {
				box.Sh(fmt.Sprintf("echo %d >/tmp/round-%[1]d", round))
				depth := depths[round%len(depths)]
				ts.Must(t, box.Sleep(t.Context(), depth))
				if state := box.State(); state.Status != api.StatusPaused || state.Sleep != depth {
					t.Fatalf("after a pause to %s: %+v", depth, state)
				}
				if guests := s.Guests(box.ID); depth != api.SleepMemory && len(guests) > 0 {
					t.Fatalf("a sandbox asleep at depth %s has a guest", depth)
				}
				if state, err := box.Resume(t.Context()); err != nil || state.LastResume != "memory" {
					t.Fatalf("round %d: %+v, %v", round, state, err)
				}
				box.Expect(ts.CountCommand, strconv.Itoa(round))
				box.Expect("cat /tmp/round-* | paste -sd+ | xargs -I. sh -c 'echo $((.))'", strconv.Itoa(round*(round+1)/2))
			}
		})

		t.Run("a restore keeps what processes hold open", func(t *testing.T) {
			box := s.Create(t, api.CreateRequest{})
			_, err := box.WriteFile(t.Context(), "/tmp/holder.py", strings.NewReader(holder), 0)
			ts.Must(t, err)
			box.Sh("python3 /tmp/holder.py >/tmp/log 2>&1 & until [ -e /tmp/ready ]; do sleep 0.05; done")
			for range 2 {
				ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
				box.Expect("curl -s localhost:8123", "deleted mapped socket fifo")
			}
		})

		t.Run("a pause that the engine refuses says why, and the sandbox runs on", func(t *testing.T) {
			box := s.Create(t, api.CreateRequest{})
			box.StartCounter()
			pid := box.Sh("mkfifo /tmp/fifo; exec 3<>/tmp/fifo; rm /tmp/fifo; sleep 1000 & echo $!")
			if err := box.Sleep(t.Context(), api.SleepDisk); box.Created.Engine == "gvisor" {
				ts.Refused(t, err, "conflict", "/tmp/fifo")
			}
			box.Expect(ts.CountCommand, "1")
			box.Sh("kill " + pid + "; while kill -0 " + pid + "; do :; done")
			ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
			box.Expect(ts.CountCommand, "2")
		})

		t.Run("the clock is right after a restore", func(t *testing.T) {
			box := s.Create(t, api.CreateRequest{})
			ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
			time.Sleep(2500 * time.Millisecond)
			before := time.Now().Add(-time.Second)
			seconds, _ := strconv.ParseFloat(box.Sh("date +%s.%N"), 64)
			if seen := time.UnixMilli(int64(seconds * 1000)); seen.Before(before) || seen.After(time.Now().Add(time.Second)) {
				t.Fatalf("the guest's clock says %v at %v", seen, time.Now())
			}
		})

		t.Run("a hundred races leave one guest and a true state", func(t *testing.T) {
			box := s.Create(t, api.CreateRequest{})
			box.StartCounter()
			for round := range box.Rounds(100) {
				var racers sync.WaitGroup
				racers.Go(func() { _ = box.Pause(t.Context()) })
				racers.Go(func() {
					if _, err := box.Resume(t.Context()); err != nil {
						t.Error(err)
					}
				})
				executed := make(chan api.ExecResult, 1)
				go func() {
					result, err := box.Exec(t.Context(), api.ExecRequest{Command: ts.CountCommand})
					if err != nil {
						t.Error(err)
					}
					executed <- result
				}()
				racers.Wait()
				ts.Eventually(t, "the command ends", func() bool {
					if len(executed) == 0 {
						_, _ = box.Resume(t.Context()) // A slow command may have been caught by the pause.
					}
					return len(executed) > 0
				})
				if got := strings.TrimSpace((<-executed).Stdout); got != strconv.Itoa(round+1) {
					t.Fatalf("round %d counted %q", round+1, got)
				}
				_, err := os.Stat(filepath.Join(s.Data, "sandboxes", box.ID, "memory.json"))
				if state := box.State(); len(s.Guests(box.ID)) != 1 || (state.Status == api.StatusPaused) != (err == nil) {
					t.Fatalf("round %d: %s with %d guests; checkpoint: %v", round, state.Status, len(s.Guests(box.ID)), err)
				}
			}
		})

		t.Run("damaged memory is named, and the files are kept", func(t *testing.T) {
			for name, harm := range map[string]func(path string) error{
				"flipped":   flipByte,
				"truncated": func(path string) error { return os.Truncate(path, 100) },
				"removed":   os.Remove,
			} {
				box := s.Create(t, api.CreateRequest{Name: name})
				box.Sh("echo kept >file; sleep 1000 &")
				ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
				dir := filepath.Join(s.Data, "sandboxes", box.ID)
				ts.Eventually(t, "its memory is one file", func() bool { layers, _ := filepath.Glob(dir + "/ram.*"); return len(layers) == 0 })
				file := largestMemoryFile(t, dir)
				ts.Must(t, harm(file))
				box.Expect("cat file; pgrep -c sleep || true", "kept\n0")
				if state := box.State(); state.LastResume != "disk" || !strings.Contains(state.LastResumeReason, filepath.Base(file)) {
					t.Fatalf("%s: %+v", name, state)
				}
			}
		})

		t.Run("a sandbox whose engine dies comes back from its disk", func(t *testing.T) {
			box := s.Create(t, api.CreateRequest{EnvVars: map[string]string{"KEPT": "too"}})
			name := box.Sh("echo kept >file; hostname")
			if box.Machine() {
				box.Sh("sync") // Its cache dies with it, as at a power cut.
			}
			s.KillGuests(box.ID)
			ts.Eventually(t, "it is active again", func() bool {
				state := box.State()
				return state.Status == api.StatusActive && state.LastResume == "disk"
			})
			box.Expect("cat file; echo $KEPT; hostname", "kept\ntoo\n"+name)
		})

		t.Run("a sandbox whose disk is unreadable fails, and can be tried again", func(t *testing.T) {
			box := s.Create(t, api.CreateRequest{})
			box.StartCounter()
			ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
			disk := filepath.Join(s.Data, "sandboxes", box.ID, "disk.img")
			ts.Must(t, os.Rename(disk, s.Data+"/aside"))
			_, err := box.Resume(t.Context())
			ts.Refused(t, err, "internal_error", "disk.img")
			if state := box.State(); state.Status != api.StatusFailed || state.ErrorMessage == "" {
				t.Fatalf("%+v", state)
			}
			ts.Must(t, os.Rename(s.Data+"/aside", disk))
			box.Expect(ts.CountCommand, "1")
		})

		t.Run("a delete in any state leaves nothing", func(t *testing.T) {
			for name, prepare := range map[string]func(box *ts.Box, dir string) error{
				"active":   func(*ts.Box, string) error { return nil },
				"frozen":   func(box *ts.Box, _ string) error { return box.Pause(t.Context()) },
				"on disk":  func(box *ts.Box, _ string) error { return box.Sleep(t.Context(), api.SleepDisk) },
				"in store": func(box *ts.Box, _ string) error { return box.Sleep(t.Context(), api.SleepStore) },
				"pausing":  func(box *ts.Box, _ string) error { go box.Pause(t.Context()); return nil }, //nolint:errcheck // Either may win.
				"damaged": func(box *ts.Box, dir string) error {
					ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
					return os.WriteFile(dir+"/memory.json", []byte("{"), 0o600)
				},
				"failed": func(box *ts.Box, dir string) error {
					ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
					ts.Must(t, os.Truncate(dir+"/disk.img", 0))
					_, err := box.Resume(t.Context())
					ts.Refused(t, err, "internal_error", "damaged")
					return nil
				},
			} {
				box := s.Create(t, api.CreateRequest{Name: name})
				dir := filepath.Join(s.Data, "sandboxes", box.ID)
				ts.Must(t, prepare(box, dir))
				ts.Must(t, box.Delete(t.Context()))
				_, err := box.Get(t.Context())
				ts.Refused(t, err, "not_found")
				if _, err := os.Stat(dir); err == nil || len(s.Guests(box.ID)) > 0 || len(ts.LoopDevices(dir)) > 0 {
					t.Fatalf("%s: its files, guest or loop device remain", name)
				}
			}
		})
	})
}

// holder serves what it can still read from things that only it has open.
const holder = `
import http.server, mmap, os, socket
deleted = open("/tmp/deleted", "w+"); deleted.write("deleted"); deleted.flush(); os.remove("/tmp/deleted")
backing = open("/tmp/mapped", "wb+"); backing.truncate(4096)
mapped = mmap.mmap(backing.fileno(), 4096); mapped[:6] = b"mapped"
os.mkfifo("/tmp/fifo"); fifo = os.open("/tmp/fifo", os.O_RDWR)
listener = socket.socket(socket.AF_UNIX); listener.bind("/tmp/socket"); listener.listen()
right = socket.socket(socket.AF_UNIX); right.connect("/tmp/socket"); left, _ = listener.accept(); os.remove("/tmp/socket")
os.mkdir("/tmp/cwd"); os.chdir("/tmp/cwd"); os.rmdir("/tmp/cwd")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        deleted.seek(0); left.send(b"socket"); os.write(fifo, b"fifo")
        self.send_response(200); self.end_headers()
        self.wfile.write(b" ".join([deleted.read().encode(), open("/tmp/mapped", "rb").read(6), right.recv(6), os.read(fifo, 4)]))

server = http.server.HTTPServer(("127.0.0.1", 8123), Handler)
open("/tmp/ready", "w").close()
server.serve_forever()
`

func flipByte(path string) error {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	b := make([]byte, 1)
	if _, err := f.ReadAt(b, 1100); err != nil {
		return err
	}
	_, err = f.WriteAt([]byte{^b[0]}, 1100)
	return err
}

func largestMemoryFile(t *testing.T, dir string) (path string) {
	entries, err := os.ReadDir(dir)
	ts.Must(t, err)
	var largest int64
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && entry.Name() != "disk.img" && info.Size() > largest {
			path, largest = filepath.Join(dir, entry.Name()), info.Size()
		}
	}
	return path
}

func TestServerRestart(t *testing.T) {
	eachEngine(t, ts.Options{}, func(t *testing.T, s *ts.Server) {
		running, paused := s.Create(t, api.CreateRequest{}), s.Create(t, api.CreateRequest{})
		const processes = "ps -o pid,comm -C sh,sleep | grep -w sleep"
		for _, box := range []*ts.Box{running, paused} {
			box.StartCounter()
			box.Sh("sleep 1000 & until pgrep -x sleep; do :; done")
		}
		before := running.Sh(processes)
		for round, stop := range []func(){s.Kill, s.Stop, s.Kill} {
			ts.Must(t, paused.Pause(t.Context()))
			guest := s.Guests(running.ID)[0]
			stop()
			if survives := len(guest.PIDs()) > 0; survives != (round != 1) {
				t.Fatalf("round %d: the guest runs without its server: %v", round, survives)
			}
			s.Start()
			if round != 1 && s.Guests(running.ID)[0] != guest {
				t.Fatal("the guest was replaced, not adopted")
			}
			if a, b := running.State(), paused.State(); a.Status != api.StatusActive || b.Status != api.StatusPaused || a.AccessToken != running.Created.AccessToken {
				t.Fatalf("round %d: %+v and %+v", round, a, b)
			}
			running.Expect(processes, before)
			running.Expect(ts.CountCommand, strconv.Itoa(round+1))
			paused.Expect(ts.CountCommand, strconv.Itoa(round+1))
		}
	})
}

// TestLargeGuest holds 3 GiB in a 4 GiB guest under "make test-long".
func TestLargeGuest(t *testing.T) {
	guestMiB, dataMiB := 512, 96
	if os.Getenv("TORPOR_TEST_LONG") != "" {
		guestMiB, dataMiB = 4096, 3072
	}
	eachEngine(t, ts.Options{}, func(t *testing.T, s *ts.Server) {
		box := s.Create(t, api.CreateRequest{MemoryMiB: &guestMiB})
		box.Sh(fmt.Sprintf(`mkfifo /dev/shm/ask /dev/shm/answer; python3 -c '
import hashlib, os
data = [os.urandom(1 << 20) for _ in range(%d)]
while open("/dev/shm/ask").read():
    digest = hashlib.sha256()
    for piece in data: digest.update(piece)
    print(digest.hexdigest(), file=open("/dev/shm/answer", "w"))
' >/dev/null 2>&1 &`, dataMiB))
		want := box.Sh(ts.CountCommand)
		for range box.Rounds(10) {
			ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
			box.Expect(ts.CountCommand, want)
		}
	})
}

func TestFourHundredDayPause(t *testing.T) {
	eachEngine(t, ts.Options{Failpoints: true}, func(t *testing.T, s *ts.Server) {
		box := s.Create(t, api.CreateRequest{TimeoutSeconds: new(3600)})
		install := "npm pack && npm install --global --offline ./greet-1.0.0.tgz"
		if box.Light() {
			install = "install cli.js /usr/local/bin/greet"
		}
		box.Sh(`mkdir pkg && cd pkg && printf '#!/usr/bin/env node\nconsole.log("greetings")\n' >cli.js &&
			echo '{"name":"greet","version":"1.0.0","bin":{"greet":"cli.js"}}' >package.json &&
			` + install + ` && cd .. && rm -r pkg && echo kept >notes`)
		box.StartCounter()
		ts.Must(t, box.Pause(t.Context()))
		s.Stop()
		s.Env = append(s.Env, fmt.Sprint("TORPOR_CLOCK_AHEAD=", 400*24*time.Hour))
		s.Start()
		ts.Eventually(t, "it has sunk", func() bool { return box.State().Sleep == api.SleepStore })
		if _, err := os.Stat(filepath.Join(s.Data, "sandboxes", box.ID, "disk.img")); err == nil {
			t.Fatal("its disk is still on the host")
		}
		box.Expect("greet; cat notes; "+ts.CountCommand, "greetings\nkept\n1")
		if state := box.State(); state.Status != api.StatusActive || state.LastResume != "memory" {
			t.Fatalf("%+v", state)
		}
	})
}
