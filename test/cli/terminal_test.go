package cli

import (
	"io"
	"os"
	"strings"
	"syscall"

	"github.com/creack/pty"
	"golang.org/x/term"

	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// A terminal runs a job, whose stdout is all that the screen was sent.
type terminal struct {
	*job
	master, slave *os.File
	before        term.State
}

func (u user) onTerminal(args ...string) *terminal {
	master, slave, err := pty.Open()
	testserver.Must(u, err)
	u.Cleanup(func() { _, _ = master.Close(), slave.Close() })
	t := &terminal{master: master, slave: slave}
	t.resize(30, 100)
	t.before = t.state()
	cmd := u.command(args...)
	cmd.Env = append(cmd.Env, "TERM=xterm")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = slave, slave, slave
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	t.job = u.start(cmd)
	go func() { _, _ = io.Copy(&t.stdout, master) }()
	return t
}

func (t *terminal) resize(rows, cols uint16) {
	_ = pty.Setsize(t.master, &pty.Winsize{Rows: rows, Cols: cols})
}

func (t *terminal) state() term.State {
	state, err := term.GetState(int(t.slave.Fd()))
	if err != nil {
		panic(err)
	}
	return *state
}

func (t *terminal) press(keys string) {
	_, err := t.master.WriteString(keys)
	testserver.Must(t.u, err)
}

func (t *terminal) endsRestored(code int) {
	t.u.Helper()
	t.exits(code)
	t.u.equal(t.state(), t.before)
}

func testShell(u user) {
	u.ok("create", "dev")
	t := u.onTerminal("shell", "dev")
	t.await("# ")
	t.press("kept=$((6 * 7)); stty size\r")
	t.await("30 100")
	t.resize(40, 120)
	t.press("until stty size | grep '^4'; do sleep 0.1; done\r")
	t.await("40 120")
	t.press("sh -c 'echo $((1 + 1))asleep; exec sleep 999'\r")
	t.await("2asleep")
	t.press("\x03")
	testserver.Eventually(u, "the prompt is back", func() bool { return strings.HasSuffix(t.stdout.String(), "# ") })
	t.press("echo code=$?\r")
	t.await("code=130")
	t.press("\x10\x11")
	t.endsRestored(0)
	t.await("torpor attach")

	u.ok("pause", "--sleep", "disk", "dev")
	t = u.onTerminal("attach", "dev", "--detach-keys", "ctrl-]")
	t.await("code=130")
	t.press("echo kept=$kept\r")
	t.await("kept=42")
	t.press("\x1d")
	t.endsRestored(0)

	t = u.onTerminal("attach", "dev")
	t.await("kept=42")
	t.signal(syscall.SIGTERM)
	t.endsRestored(143)

	t = u.onTerminal("attach", "dev")
	t.await("kept=42")
	t.press("exit 9\r")
	t.endsRestored(9)

	u.equal(u.feed("echo piped; exit 4", "shell", "dev").exits(4), "piped\n")

	t = u.onTerminal("exec", "-it", "dev", "echo ready; sleep 999")
	t.await("ready")
	u.ok("rm", "dev")
	t.endsRestored(125)
}

// Every use of user.ok checks that there is no progress without a terminal.
func testProgress(u user) {
	u.ok("create", "dev")
	id := u.ok("exec", "-d", "dev", "sleep 999")
	t := u.onTerminal("wait", "dev", id)
	t.await("Waiting for sleep 999")
	u.ok("kill", "dev", id)
	t.exits(137)
	testserver.Eventually(u, "the line is erased", func() bool { return strings.HasSuffix(t.stdout.String(), "\r\x1b[K137\r\n") })
}
