package conformance

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/sparse"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

// TestMachines holds what is promised of microVMs alone.
func TestMachines(t *testing.T) {
	engines := slices.DeleteFunc(ts.Engines(), func(name string) bool { return name == "gvisor" })
	if len(engines) == 0 {
		t.Skip("TORPOR_TEST_ENGINES names no microVM")
	}
	for _, engine := range engines {
		t.Run(engine, func(t *testing.T) {
			ts.RequireEngine(t, engine)
			s := ts.New(t, ts.Options{Args: []string{"--engine=" + engine, "--frozen=1h"}})
			for _, fn := range []struct {
				name string
				run  func(*testing.T, *ts.Server)
			}{
				{"a template boots once", bootsOnce},
				{"the monitor is confined", confined},
				{"running code meets the right time and fresh randomness", freshAtOnce},
				{"forks share one file, which nothing changes", sharedMemory},
				{"checkpoints build on each other", layers},
				{"a sandbox keeps its engine", keepsEngine},
			} {
				t.Run(fn.name, func(t *testing.T) { fn.run(t, s) })
			}
		})
	}
}

// monitorFile reads a file of the sandbox's monitor under /proc.
func monitorFile(t *testing.T, s *ts.Server, id, name string) string {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", monitorOf(t, s, id), name))
	ts.Must(t, err)
	return string(text)
}

func monitorOf(t *testing.T, s *ts.Server, id string) int {
	t.Helper()
	for _, pid := range s.Guests(id)[0].PIDs() {
		// The rest are the kernel's threads for it.
		if line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); len(line) > 0 {
			return pid
		}
	}
	t.Fatal("the sandbox has no monitor")
	return 0
}

func field(text, name string) string {
	_, rest, _ := strings.Cut(text, "\n"+name+":")
	return strings.Fields(rest)[0]
}

func bootsOnce(t *testing.T, s *ts.Server) {
	// The kernel's log holds the time of its boot.
	const boot = "dmesg | grep -m1 'Run /.torpor/agent'; dmesg | grep -m1 'setting system clock' || true"
	first, second := s.Create(t, api.CreateRequest{}), s.Create(t, api.CreateRequest{})
	second.Expect(boot, first.Sh(boot))
	if id := "cat /proc/sys/kernel/random/boot_id"; first.Sh(id) == second.Sh(id) {
		t.Error("two sandboxes have one boot id")
	}

	saved, _ := filepath.Glob(filepath.Join(s.Data, "booted", "*", "ram"))
	wantSame(t, "the number of saved boots", len(saved), 1)
	ts.Must(t, first.Delete(t.Context()))
	ts.Must(t, second.Delete(t.Context()))
	ts.Must(t, flipByte(saved[0]))
	s.Create(t, api.CreateRequest{}).Expect("echo a damaged one is made again", "a damaged one is made again")
}

func confined(t *testing.T, s *ts.Server) {
	box, other := s.Create(t, api.CreateRequest{}), s.Create(t, api.CreateRequest{})
	pid := monitorOf(t, s, box.ID)
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, thread := range threads {
		status := "\n" + monitorFile(t, s, box.ID, "task/"+thread.Name()+"/status")
		if strings.HasPrefix(field(status, "Name"), "kvm-") {
			continue // It is the kernel's.
		}
		if field(status, "Uid") == "0" || field(status, "Seccomp") != "2" || strings.Trim(field(status, "CapEff"), "0") != "" {
			t.Errorf("a thread of the monitor has:%s", status)
		}
	}
	if field(monitorFile(t, s, box.ID, "status"), "Uid") == field(monitorFile(t, s, other.ID, "status"), "Uid") {
		t.Error("two monitors have one user")
	}
	for _, kind := range []string{"mnt", "net", "pid", "ipc", "uts"} {
		its, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
		if servers, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", s.PID(), kind)); its == servers {
			t.Errorf("the monitor is in the server's %s namespace", kind)
		}
	}
	for _, path := range []string{s.Data, "/etc", "/proc"} {
		if _, err := os.Stat(fmt.Sprintf("/proc/%d/root%s", pid, path)); err == nil {
			t.Errorf("the monitor sees %s", path)
		}
	}
}

// spinner never waits, so it runs the moment that it can. When it finds the clock
// has jumped, it prints the random bytes that it drew from the kernel just after.
const spinner = `python3 -u -c '
import os, time
print("ready")
last, ticks = time.time(), 0
while True:
    now, drawn = time.time(), os.urandom(8).hex()
    if now - last > 2: print(drawn, last, now)
    last = now
' >/dev/shm/seen 2>&1 & until grep -q ready /dev/shm/seen; do sleep 0.1; done`

func freshAtOnce(t *testing.T, s *ts.Server) {
	box := s.Create(t, api.CreateRequest{})
	box.Sh(spinner)
	ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
	paused := time.Now()
	time.Sleep(2500 * time.Millisecond)
	before := time.Now()
	forks, err := box.Fork(t.Context(), api.ForkRequest{Count: new(2)})
	ts.Must(t, err)
	var drawn []string
	for _, fork := range forks {
		seen := strings.Fields(s.Box(t, fork).Sh(`until [ $(wc -l </dev/shm/seen) -gt 1 ]; do sleep 0.1; done; pkill python3; tail -n +2 /dev/shm/seen`))
		for ; len(seen) > 3 && seconds(seen[2]).Before(paused); seen = seen[3:] { //nolint:revive // A slow host stalled it earlier.
		}
		// Had it run before the clock was set, it would have seen a time after the pause.
		if last, now := seconds(seen[1]), seconds(seen[2]); last.After(paused) || now.Before(before.Add(-time.Second)) {
			t.Errorf("paused at %v and forked at %v, its clock went from %v to %v", paused, before, last, now)
		}
		drawn = append(drawn, seen[0])
	}
	if drawn[0] == drawn[1] {
		t.Errorf("both forks drew %s", drawn[0])
	}
}

func seconds(text string) time.Time {
	s, _ := strconv.ParseFloat(text, 64)
	return time.UnixMilli(int64(s * 1000))
}

func sharedMemory(t *testing.T, s *ts.Server) {
	source := s.Create(t, api.CreateRequest{})
	sum := source.Sh("yes $(head -c 999 /dev/urandom | base64 -w0) | head -c 128M >/dev/shm/data; cksum /dev/shm/data")
	forks, err := source.Fork(t.Context(), api.ForkRequest{Count: new(2)})
	ts.Must(t, err)
	ts.Must(t, source.Delete(t.Context()))
	var mapped []string
	for _, fork := range forks {
		for line := range strings.Lines(monitorFile(t, s, fork.ID, "maps")) {
			if words := strings.Fields(line); strings.Contains(line, "/memory/ram") && words[1] == "rw-p" {
				mapped = append(mapped, words[4])
			}
		}
	}
	if len(mapped) < 2 || len(slices.Compact(mapped)) != 1 {
		t.Fatalf("the forks map, privately, the files %v", mapped)
	}
	writer, reader := s.Box(t, forks[0]), s.Box(t, forks[1])
	own := func() int {
		kib, _ := strconv.Atoi(field(monitorFile(t, s, writer.ID, "status"), "RssAnon"))
		return kib >> 10
	}
	writer.Sh("dd if=/dev/zero of=/dev/shm/data bs=1M count=192 conv=notrunc")
	written := own()
	writer.Sh("rm /dev/shm/data")
	ts.Eventually(t, "the host has most of that memory back", func() bool { return own() < written-128 })
	reader.Expect("cksum /dev/shm/data", sum)
}

func layers(t *testing.T, s *ts.Server) {
	box := s.Create(t, api.CreateRequest{})
	box.Sh("yes $(head -c 999 /dev/urandom | base64 -w0) | head -c 64M >/dev/shm/data")
	dir := filepath.Join(s.Data, "sandboxes", box.ID)
	var sum string
	for round := range 10 {
		// Zeros must replace what lies under them, though a copy may make holes of them.
		source := []string{"urandom", "zero"}[round%2]
		box.Sh(fmt.Sprintf("dd if=/dev/%s of=/dev/shm/data bs=1M seek=%d count=%d conv=notrunc", source, 3*round, 10-round))
		if round == 9 {
			sum = box.Sh("cksum /dev/shm/data")
		}
		if round == 4 {
			s.Kill()
			s.Start()
		}
		ts.Must(t, box.Pause(t.Context()))
		if round == 1 && box.Created.Engine == "firecracker" {
			if size, err := sparse.Allocated(filepath.Join(dir, "ram.2")); err != nil || size < 9<<20 || size > 40<<20 {
				t.Errorf("after 9 MiB changed, the second pause wrote %d MiB: %v", size>>20, err)
			}
		}
	}
	ts.Must(t, box.Sleep(t.Context(), api.SleepStore))
	box.Expect("cksum /dev/shm/data", sum)

	// A layer's damage is found before it is merged.
	ts.Must(t, box.Pause(t.Context()))
	var st syscall.Stat_t
	top := filepath.Join(dir, "ram.1")
	ts.Must(t, syscall.Stat(top, &st))
	ts.Must(t, flipByte(top))
	ts.Must(t, syscall.UtimesNano(top, []syscall.Timespec{st.Atim, st.Mtim}))
	ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
	if state, err := box.Resume(t.Context()); err != nil || state.LastResume != "disk" || !strings.Contains(state.LastResumeReason, "ram.1") {
		t.Fatalf("%+v, %v", state, err)
	}
}

func keepsEngine(t *testing.T, s *ts.Server) {
	all, _, err := s.Client.List(t.Context(), client.ListOptions{})
	ts.Must(t, err)
	for _, other := range all {
		ts.Must(t, s.Client.Sandbox(other.ID).Delete(t.Context()))
	}
	box := s.Create(t, api.CreateRequest{})
	box.StartCounter()
	box.Sh("echo differs >file")
	s.Stop()
	s.Args = append(s.Args, "--engine=gvisor")
	s.Start()
	box.Expect(ts.CountCommand, "1")
	plain := s.Create(t, api.CreateRequest{})
	forks, err := box.Fork(t.Context(), api.ForkRequest{})
	ts.Must(t, err)
	wantSame(t, "the engines", [3]string{box.State().Engine, forks[0].Engine, plain.Created.Engine}, [3]string{box.Created.Engine, box.Created.Engine, "gvisor"})

	// The host would mount a gVisor sandbox's disk, and must not one that a guest's kernel wrote.
	files := snapshotOf(t, box, api.SnapshotRequest{Kind: api.SnapshotKindFiles})
	_, err = s.Client.Create(t.Context(), api.CreateRequest{Name: "x", FromSnapshot: files.ID, Engine: "gvisor"})
	ts.Refused(t, err, "bad_request", "engine")
	_, err = plain.Rollback(t.Context(), files.ID)
	ts.Refused(t, err, "conflict", "engine")

	// Each side of a diff is opened under its own engine.
	if out, err := s.CLI("diff", plain.ID, box.ID, "/home/user", "--patch").CombinedOutput(); !strings.Contains(string(out), "+differs") {
		t.Fatalf("%v: %s", err, out)
	}
}
