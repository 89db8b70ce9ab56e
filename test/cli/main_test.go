// Package cli tests the real binary's client commands against real servers.
package cli

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestMain(m *testing.M) {
	for _, name := range []string{"TORPOR_URL", "TORPOR_API_KEY", "TORPOR_DATA"} {
		_ = os.Unsetenv(name)
	}
	// The tests must not see the logins of whoever runs them.
	_ = os.Setenv("XDG_CONFIG_HOME", "/nonexistent")
	testserver.Main(m)
}

// TestCommands shares one server among tests that leave it running.
func TestCommands(t *testing.T) {
	server := testserver.New(t, testserver.Options{})
	for _, test := range []struct {
		name string
		run  func(user)
	}{
		{"usage", testUsage}, {"settings", testSettings}, {"names", testNames}, {"pause", testPause}, {"branching", testBranching},
		{"exec", testExec}, {"exec signals", testExecSignals}, {"processes", testProcesses}, {"run", testRun}, {"run cleans up", testRunCleansUp},
		{"shell", testShell}, {"progress", testProgress}, {"cp", testCopy}, {"cp failure", testCopyFailure}, {"cp memory", testCopyMemory},
		{"forward", testForward}, {"ssh", testSSH}, {"ssh files", testSSHFiles},
	} {
		t.Run(test.name, func(t *testing.T) {
			u := newUser(t, server)
			defer func() {
				if ids := strings.Fields(u.ok("ls", "-q")); len(ids) > 0 {
					u.ok(append([]string{"rm"}, ids...)...)
				}
			}()
			test.run(u)
		})
	}
}

// A user types commands in a directory of their own.
type user struct {
	*testing.T
	server *testserver.Server
	dir    string
	env    []string
}

func newUser(t *testing.T, server *testserver.Server) user {
	return user{T: t, server: server, dir: t.TempDir(), env: []string{"TORPOR_DATA=" + server.Data}}
}

// with replaces the variables that name a server.
func (u user) with(env ...string) user {
	u.env = env
	return u
}

func (u user) command(args ...string) *exec.Cmd {
	return u.program(append([]string{testserver.Binary()}, args...)...)
}

func (u user) program(argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(u.Context(), argv[0], argv[1:]...)
	cmd.Dir, cmd.Env = u.dir, append(os.Environ(), u.env...)
	return cmd
}

// A job is a command under way.
type job struct {
	u              user
	cmd            *exec.Cmd
	stdout, stderr buffer
}

func (u user) start(cmd *exec.Cmd) *job {
	u.Helper()
	j := &job{u: u, cmd: cmd}
	if cmd.Stdout == nil {
		cmd.Stdout = &j.stdout
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &j.stderr
	}
	testserver.Must(u, cmd.Start())
	return j
}

func (j *job) await(text string) {
	j.u.Helper()
	defer func() {
		if j.u.Failed() {
			j.u.Logf("stdout %q, stderr %q", &j.stdout, &j.stderr)
		}
	}()
	testserver.Eventually(j.u, "it prints "+text, func() bool { return strings.Contains(j.stdout.String(), text) })
}

// exits waits for the end, and checks the code and that stderr has each of words.
// A code of -n is death by signal n.
func (j *job) exits(code int, words ...string) (stdout string) {
	j.u.Helper()
	defer time.AfterFunc(testserver.Patience, func() { _ = j.cmd.Process.Kill() }).Stop()
	_ = j.cmd.Wait()
	got := j.cmd.ProcessState.ExitCode()
	if status := j.cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		got = -int(status.Signal())
	}
	if got != code {
		j.u.Fatalf("%q: %v, want exit code %d\n%.2000s%s", j.cmd.Args[1:], j.cmd.ProcessState, code, &j.stdout, &j.stderr)
	}
	j.u.has(j.stderr.String(), words...)
	return j.stdout.String()
}

func (u user) try(args ...string) *job { return u.start(u.command(args...)) }

func (u user) feed(input string, args ...string) *job {
	cmd := u.command(args...)
	cmd.Stdin = strings.NewReader(input)
	return u.start(cmd)
}

// ok runs a command that must succeed with nothing on stderr, and returns its trimmed output.
func (u user) ok(args ...string) string {
	u.Helper()
	j := u.try(args...)
	stdout := j.exits(0)
	u.equal(j.stderr.String(), "")
	return strings.TrimSpace(stdout)
}

// local runs a shell line on this machine.
func (u user) local(line string) string {
	u.Helper()
	cmd := exec.Command("sh", "-ec", line)
	cmd.Dir = u.dir
	return strings.TrimSpace(u.start(cmd).exits(0))
}

func (u user) equal(got, want any) {
	u.Helper()
	if got != want {
		u.Fatalf("got %#.2000v, want %#.2000v", got, want)
	}
}

func (u user) has(text string, words ...string) {
	u.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			u.Fatalf("%q is not in:\n%s", word, text)
		}
	}
}

func decode[T any](u user, text string) (v T) {
	u.Helper()
	testserver.Must(u, json.Unmarshal([]byte(text), &v))
	return v
}

func (u user) inspect(ref string) api.Sandbox { return decode[api.Sandbox](u, u.ok("inspect", ref)) }

type buffer struct {
	mu sync.Mutex
	b  bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.b.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.b.String()
}
