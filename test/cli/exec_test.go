package cli

import (
	"math/rand/v2"
	"os"
	"strings"
	"syscall"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func testExec(u user) {
	u.ok("create", "dev")
	u.equal(u.ok("exec", "dev", "echo $((6 * 7)) | cat"), "42")
	u.equal(u.ok("exec", "dev", "printf", "[%s]", "$HOME", "", "a b", "--json", "--", "-d"), "[$HOME][][a b][--json][--][-d]")
	u.equal(u.ok("exec", "-i", "-w", "/tmp", "dev", "-e", "A=1", "--", "sh", "-c", "echo $PWD $A"), "/tmp 1")
	u.equal(u.ok("exec", "-t", "dev", "stty", "size"), "24 80")
	u.equal(u.try("exec", "dev", "echo out; echo err >&2; exit 3").exits(3, "err"), "out\n")
	u.equal(decode[api.ExecResult](u, u.feed("in", "exec", "--json", "dev", "cat; echo err >&2; exit 3").exits(3)), api.ExecResult{Stdout: "in", Stderr: "err\n", ExitCode: 3})
	u.equal(decode[api.ExecResult](u, u.ok("exec", "--json", "dev", "yes | head -c 9M")).Truncated, true)
	u.equal(u.feed("kept", "exec", "-i=false", "dev", "cat").exits(0), "")

	binary := make([]byte, 5<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(binary)
	u.equal(u.feed(string(binary), "exec", "dev", "cat").exits(0) == string(binary), true)

	u.try("exec", "--timeout", "1s", "dev", "sleep", "999").exits(124, "--timeout")
	u.try("exec", "dev", "nothing", "here").exits(127, "PATH")
	u.try("exec", "dev", "./nothing", "here").exits(127, "no such file")
	u.try("exec", "dev", "/etc/passwd", "x").exits(126, "permission denied")
	u.try("exec", "-w", "nowhere", "dev", "true").exits(125, "/home/user/nowhere")
	u.try("exec", "dev", "echo", "\xff").exits(125, "UTF-8")
}

// intoClosedPipe runs a command whose reader has gone.
func (u user) intoClosedPipe(args ...string) *job {
	r, w, err := os.Pipe()
	testserver.Must(u, err)
	defer w.Close()
	testserver.Must(u, r.Close())
	cmd := u.command(args...)
	cmd.Stdout = w
	return u.start(cmd)
}

func (j *job) signal(sig syscall.Signal) { testserver.Must(j.u, j.cmd.Process.Signal(sig)) }

const trapping = "trap 'exit 12' INT; trap 'exit 25' TERM; echo ready; while :; do sleep 0.1; done"

func testExecSignals(u user) {
	u.ok("create", "dev")
	for sig, code := range map[syscall.Signal]int{syscall.SIGINT: 12, syscall.SIGTERM: 25} {
		// More input than the command will ever read is in the signal's way.
		j := u.feed(strings.Repeat("x", 32<<20), "exec", "dev", trapping)
		j.await("ready")
		j.signal(sig)
		j.exits(code)
	}
	j := u.try("exec", "dev", "echo ready; exec sleep 999")
	j.await("ready")
	j.signal(syscall.SIGINT)
	j.exits(-2)
	u.intoClosedPipe("exec", "dev", "yes").exits(141)
	testserver.Eventually(u, "the command ends", func() bool { return u.ok("ps", "-q", "dev") == "" })

	j = u.try("exec", "dev", trapping)
	j.await("ready")
	j.signal(syscall.SIGHUP)
	j.exits(129, "torpor attach")
	j = u.try("attach", "dev")
	j.await("ready")
	j.signal(syscall.SIGINT)
	j.exits(12)
}

func testProcesses(u user) {
	u.ok("create", "dev")
	id := u.ok("exec", "-d", "-i", "dev", "echo out; echo err >&2; read code; exit $code # \x1b[2J")
	sleeper := decode[api.Process](u, u.ok("exec", "dev", "--detach", "--json", "sleep", "999")).ID
	u.has(u.ok("ps", "dev"), id, sleeper, "running", `\x1b[2J`)
	u.try("logs", "dev").exits(1, "several", id, sleeper)
	testserver.Eventually(u, "the output shows", func() bool { return u.try("logs", "dev", id[:6]).exits(0) == "out\n" })

	u.ok("pause", "dev")
	follower, waiter := u.try("logs", "-f", "dev", id), u.try("wait", "dev", id)
	u.equal(u.feed("7\n", "attach", "dev", id).exits(7, "err"), "out\n")
	u.equal(follower.exits(0, "err"), "out\n")
	u.equal(waiter.exits(7), "7\n")
	u.equal(decode[api.ExecResult](u, u.ok("logs", "--json", "dev", id)).Stderr, "err\n")

	u.try("kill", "-s", "15", "dev", "missing", sleeper).exits(1, `no process "missing"`)
	u.try("wait", "dev", sleeper).exits(143)
	chatty := u.ok("exec", "-d", "dev", "yes")
	testserver.Eventually(u, "the output shows", func() bool { return strings.Contains(u.try("logs", "dev").exits(0), "y\ny\n") })
	u.ok("kill", "dev", chatty)
	u.try("wait", "dev", chatty).exits(137)
	u.equal(u.ok("ps", "dev", "--json"), "[]")
	u.has(u.ok("ps", "-a", "dev"), "exited (7)")
}

func testRun(u user) {
	u.equal(u.feed("print(6 * 7); exit(3)", "run", "python3").exits(3), "42\n")
	u.equal(decode[api.ExecResult](u, u.ok("run", "--json", "-e", "A=1", "--", "printenv", "A")), api.ExecResult{Stdout: "1\n"})
	u.try("run", "--vcpu", "0", "true").exits(125, "vcpu")
	u.try("run", "-w", "/nowhere", "true").exits(125, "/nowhere")
	u.equal(u.ok("ls", "-q"), "")
}

func testRunCleansUp(u user) {
	for sig, code := range map[syscall.Signal]int{syscall.SIGINT: 12, syscall.SIGTERM: 25, syscall.SIGHUP: 129} {
		j := u.try("run", trapping)
		j.await("ready")
		j.signal(sig)
		j.exits(code)
		u.equal(u.ok("ls", "-q"), "")
	}
	u.intoClosedPipe("run", "yes").exits(141)
	deaf := u.try("run", "--name", "deaf", "trap '' INT; echo ready; sleep 999")
	deaf.await("ready")
	s := u.inspect("deaf")
	u.equal([2]int{*s.IdleTimeoutSeconds, *s.AutoDeleteSeconds}, [2]int{60, 600})
	deaf.signal(syscall.SIGINT)

	// A quiet command outlives the idle timer while its CLI lives, and no longer.
	killed := u.try("run", "--idle-timeout", "1", "--auto-delete", "0", "sleep 3; echo ready; sleep 999")
	killed.await("ready")
	killed.signal(syscall.SIGKILL)
	killed.exits(-9)
	deaf.exits(-2)
	testserver.Eventually(u, "the timers delete it", func() bool { return u.ok("ls", "-q") == "" })
}
