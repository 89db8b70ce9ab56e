package e2e

import (
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestStartUp(t *testing.T) {
	s := ts.New(t, ts.Options{Args: []string{"--pool=2"}})
	if info, err := os.Stat(filepath.Join(s.Data, "admin.key")); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatalf("admin.key: %v, %v", info, err)
	}
	if log := s.Log(); !strings.Contains(log, "engine:  gvisor") || !strings.Contains(log, " run -- ") {
		t.Fatalf("the greeting names no engine or no next command:\n%s", log)
	}

	foreign := t.TempDir()
	ts.Must(t, os.MkdirAll(foreign+"/work/thesis", 0o755))
	elsewhere := []string{"--data", filepath.Join(t.TempDir(), "data"), "--listen", "127.0.0.1:0"}
	for _, refused := range []struct {
		args []string
		env  string
		want string
	}{
		{args: []string{"--data", s.Data}, want: "another Torpor server"},
		{args: []string{"--data", foreign}, want: "not Torpor's"},
		{args: []string{"--listen", strings.TrimPrefix(s.URL, "http://")}, want: "--listen"},
		{args: []string{"--engine", "xen"}, want: "use auto, firecracker, gvisor or qemu"},
		{args: []string{"--allow-private", "everything"}, want: "everything"},
		{env: "TORPOR_ENGINE=xen", want: "use auto, firecracker, gvisor or qemu"},
		{env: "TORPOR_POOL=many", want: "TORPOR_POOL"},
	} {
		cmd := exec.Command(ts.Binary(), append(append([]string{"serve"}, elsewhere...), refused.args...)...)
		cmd.Env = append(os.Environ(), refused.env)
		if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), refused.want) {
			t.Errorf("%v %s: %v: %s", refused.args, refused.env, err, out)
		}
	}

	pooled := func() bool { host, _ := s.Client.Host(t.Context()); return host.PoolReady == 2 }
	ts.Eventually(t, "the pool is full", pooled)
	box := s.Create(t, api.CreateRequest{EnvVars: map[string]string{"MINE": "yes"}})
	box.StartCounter()
	box.Expect("echo $MINE; hostname; touch used", "yes\nsb-"+box.ID[:8])
	s.Create(t, api.CreateRequest{}).Expect("echo $MINE; ls", "")
	ts.Eventually(t, "the pool is full again", pooled)

	// Another server's start, crash and exit touch nothing of this one's.
	other := ts.New(t, ts.Options{})
	other.Create(t, api.CreateRequest{})
	other.Kill()
	other.Start()
	other.Stop()
	box.Expect(ts.CountCommand, "1")

	// Pooled guests are not adopted, and do not pile up.
	s.Kill()
	s.Start()
	ts.Eventually(t, "the pool is full after a crash", pooled)
	if guests := s.Guests(""); len(guests) != 4 {
		t.Fatalf("%d guests for two sandboxes and a pool of two", len(guests))
	}
	box.Expect(ts.CountCommand, "2")
}

func TestDoctor(t *testing.T) {
	ts.Require(t)
	if out, err := exec.Command(ts.Binary(), "doctor", "--data", t.TempDir()).CombinedOutput(); err != nil || !strings.Contains(string(out), "reflinks") {
		t.Fatalf("%v: %s", err, out)
	}
	cmd := exec.Command("/proc/self/fd/3", "doctor")
	binary, err := os.Open(ts.Binary())
	ts.Must(t, err)
	defer binary.Close()
	cmd.Dir, cmd.ExtraFiles = "/", []*os.File{binary}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), "sudo") {
		t.Fatalf("without root: %v: %s", err, out)
	}
}

func TestShutdownWithoutRoomForMemory(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	ts.Must(t, err)
	defer listener.Close()
	var full atomic.Bool
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			var label string
			if _, _ = fmt.Fscanln(conn, &label); label == "write" && full.Load() {
				fmt.Fprintln(conn, int(syscall.ENOSPC))
			}
			_ = conn.Close()
		}
	}()
	s := ts.New(t, ts.Options{Failpoints: true, Env: []string{"TORPOR_FAILPOINTS=" + socket}})
	box := s.Create(t, api.CreateRequest{})
	box.Sh("echo unsynced >file")
	full.Store(true)
	s.Stop()
	full.Store(false)
	s.Start()
	if state := box.State(); state.Status != api.StatusActive || state.LastResume != "disk" {
		t.Fatalf("%+v", state)
	}
	box.Expect("cat file", "unsynced")
}

func TestEngineBuildChanges(t *testing.T) {
	s := ts.New(t, ts.Options{})
	kept, orphaned, adopted := s.Create(t, api.CreateRequest{}), s.Create(t, api.CreateRequest{}), s.Create(t, api.CreateRequest{})
	for _, box := range []*ts.Box{kept, orphaned, adopted} {
		box.StartCounter()
		box.Sh("echo kept >file")
	}
	ts.Must(t, kept.Sleep(t.Context(), api.SleepStore))
	ts.Must(t, orphaned.Sleep(t.Context(), api.SleepDisk))
	builds := func() []string {
		paths, _ := filepath.Glob(filepath.Join(s.Data, "builds", "*"))
		return paths
	}
	old := builds()[0]

	// Bytes after the end of a program change its hash and nothing else.
	next := t.TempDir()
	ts.Must(t, os.CopyFS(next, os.DirFS(old)))
	ts.Must(t, filepath.WalkDir(next, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		info, _ := entry.Info()
		return os.Truncate(path, info.Size()+1)
	}))
	s.Kill()
	s.Args = []string{"--engine-build", next}
	s.Start()

	const agentSize = "stat -c %s /.torpor/agent"
	fresh := s.Create(t, api.CreateRequest{})
	if fresh.Sh(agentSize) == kept.Sh(agentSize) {
		t.Fatal("old and new sandboxes run one build")
	}
	ts.Must(t, adopted.Sleep(t.Context(), api.SleepDisk))
	for _, box := range []*ts.Box{kept, adopted} {
		box.Expect(ts.CountCommand, "1")
		ts.Must(t, box.Delete(t.Context()))
	}

	s.Stop()
	aside := filepath.Join(t.TempDir(), "old")
	ts.Must(t, os.Rename(old, aside))
	s.Start()
	orphaned.Expect("cat file", "kept")
	if state := orphaned.State(); state.LastResume != "disk" || !strings.Contains(state.LastResumeReason, filepath.Base(old)) {
		t.Fatalf("%+v", state)
	}

	// Once no checkpoint needs a build, it goes.
	s.Stop()
	ts.Must(t, os.Rename(aside, old))
	s.Start()
	if left := builds(); len(left) != 1 {
		t.Fatalf("builds: %v", left)
	}
}
