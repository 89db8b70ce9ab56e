package cli

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// writeSSHConfig writes the file "config".
func (u user) writeSSHConfig(sandboxes ...string) {
	config := u.ok(append([]string{"ssh-config"}, sandboxes...)...)
	testserver.Must(u, os.WriteFile(filepath.Join(u.dir, "config"), []byte(config), 0o600))
}

func (u user) awaitGone(box *testserver.Box, process string) {
	u.Helper()
	testserver.Eventually(u, process+" has ended", func() bool { return box.Sh("pgrep -cx "+process+" || true") == "0" })
}

func testSSH(u user) {
	testserver.RequirePrograms(u, "ssh")
	box := u.webApp()
	u.ok("pause", "dev")
	u.equal(u.ok("ssh", "dev", "echo $0 $PWD; id -un"), "/usr/bin/bash /home/user\nroot")
	u.equal(u.feed("in\x00put", "ssh", "dev", "cat; echo oops >&2; exit 7").exits(7, "oops"), "in\x00put")
	u.equal(u.feed("echo $((6 * 7))", "ssh", "dev", "-T").exits(0), "42\n")
	u.equal(u.ok("ssh", "dev", "-o", "SetEnv=GREETING=hello LC_ALL=xx_XX", "echo $GREETING $LC_ALL"), "hello")
	u.equal(u.feed(strings.Repeat("y\n", 3<<20), "ssh", "dev", "head -1; exec <&-; sleep 0.2; exit 4").exits(4), "y\n")
	u.try("ssh", "nobody").exits(125, `there is no sandbox "nobody"`)
	u.try("ssh", "dev", "echo \xff").exits(255, "not UTF-8")
	u.try("ssh", "dev", "-o", "ExitOnForwardFailure=yes", "-NR", "4001:localhost:4001").exits(255, "ssh -R is not supported")
	u.try("ssh", "dev", "-W", "example.com:80").exits(255, "only the sandbox's localhost")
	u.try("ssh", "dev", "-W", "localhost:49983").exits(255, "agent")
	u.feed("hello\n", "ssh", "--stdio", "dev").exits(0)

	term := u.onTerminal("ssh", "dev")
	term.press("echo $TERM $(stty size)\n")
	term.await("xterm 30 100")
	term.resize(40, 120)
	term.press("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo $((6 * 7)); sleep 600\n")
	term.await("42\r")
	testserver.Eventually(u, "sleep runs", func() bool { return box.Sh("pgrep -fxc 'sleep 600' || true") == "1" })
	term.press("\x03")
	u.awaitGone(box, "sleep")
	term.press("exit 3\n")
	term.endsRestored(3)

	// As under sshd, a command ends with its reader or its client, unless it has detached.
	u.writeSSHConfig()
	u.equal(u.local("ssh -F config dev.torpor yes | head -1"), "y")
	u.awaitGone(box, "yes")
	j := u.try("ssh", "dev", "nohup tail -f /dev/null >/dev/null 2>&1 & until pgrep -x tail; do :; done; echo ready; sleep 600")
	j.await("ready")
	testserver.Must(u, j.cmd.Process.Signal(syscall.SIGTERM))
	j.exits(255)
	u.awaitGone(box, "sleep")
	box.Expect("pgrep -cx tail", "1")
	u.start(u.program("ssh", "-F", "config", "alice@dev.torpor", "true")).exits(255, "root@")

	// Leaving does not wake it.
	cmd := u.command("ssh", "dev", "echo ready; cat")
	_, err := cmd.StdinPipe()
	testserver.Must(u, err)
	j = u.start(cmd)
	j.await("ready")
	u.ok("pause", "dev")
	testserver.Must(u, j.cmd.Process.Signal(syscall.SIGTERM))
	j.exits(255)
	u.equal(box.State().Status, api.StatusPaused)

	// An editor keeps a shell open, and forwards ports beside it.
	cmd = u.command("ssh", "dev", "-T", "-L", "14000:localhost:4000", "-L", "14001:[::1]:3999", "-D", "14002")
	input, err := cmd.StdinPipe()
	testserver.Must(u, err)
	j = u.start(cmd)
	_, _ = input.Write([]byte("echo ready\n"))
	j.await("ready")
	_, _ = echo("127.0.0.1:14001", "")
	u.ok("snapshot", "dev")
	text := strings.Repeat("\x00\xff some bytes ", 300_000)
	said, err := echo("127.0.0.1:14000", text)
	testserver.Must(u, err)
	u.equal(said == text+"bye", true)
	u.has(u.local("curl -sS --noproxy '' --socks5-hostname 127.0.0.1:14002 http://localhost:3001/by-socks"), "/by-socks")
	u.ok("pause", "dev")
	_, _ = input.Write([]byte("echo awake; exit\n"))
	u.equal(j.exits(0, "nothing listens on port 3999"), "ready\nawake\n")
}

func testSSHFiles(u user) {
	testserver.RequirePrograms(u, "ssh", "scp", "sftp", "rsync")
	box := u.server.Create(u, api.CreateRequest{Name: "Dev"})
	// The configuration holds for a program with an odd path, run with none of the user's variables.
	u.local(`mkdir "it's 100% odd" && ln -s ` + u.server.Data + ` "it's 100% odd/data"`)
	u.with("TORPOR_DATA=it's 100% odd/data").writeSSHConfig()
	u.local(`mkdir -p tree/sub && head -c 3000000 /dev/urandom >tree/large && echo hi >'tree/sub/a b' && : >tree/empty
		chmod 750 tree/large && touch -d 2020-02-02T02:02:02Z tree/large`)
	const survey = `find . -type f | sort | while read f; do stat -c '%n %a %Y' "$f"; sha256sum <"$f"; done`
	want := u.local("cd tree; " + survey)

	for name, there := range map[string]string{
		"scp":    "scp -F config -rp",
		"oldscp": "scp -F config -O -rp",
		"rsync":  "rsync -e 'ssh -F config' -a",
	} {
		slash := map[string]string{"rsync": "/"}[name]
		u.local(there + " tree" + slash + " Dev.torpor:" + name + " && " + there + " Dev.torpor:" + name + slash + " " + name)
		box.Expect("cd "+name+"; "+survey, want)
		u.equal(u.local("cd "+name+"; "+survey), want)
	}
	u.local("scp -F config tree/empty 'Dev.torpor:~/at-home'")
	u.has(u.local("scp -F config Dev.torpor:missing . 2>&1 || true"), "missing")

	u.ok("pause", "Dev")
	u.writeSSHConfig("Dev")
	u.equal(box.State().Status, api.StatusPaused)
	listing := u.local(`head -c 1000000 tree/large >part && sftp -F config -b - Dev.torpor <<-END
		mkdir d
		put part d/one
		reput tree/large d/one
		rename d/one d/two
		ln -s two d/link
		chmod 600 d/two
		get d/link back
		rm at-home
		ls -l d
		END
		cmp back tree/large`)
	u.has(listing, "-rw-------", "3000000", "link")
	box.Expect("readlink d/link; test ! -e at-home", "two")
}

func TestSSHWhenTheServerDies(t *testing.T) {
	testserver.RequirePrograms(t, "ssh")
	server := testserver.New(t, testserver.Options{})
	u := newUser(t, server)
	u.ok("create", "dev")
	cmd := u.command("ssh", "dev", "echo ready; cat")
	input, err := cmd.StdinPipe()
	testserver.Must(t, err)
	quiet := u.start(cmd)
	sending := u.feed(strings.Repeat("x", 4<<20), "ssh", "dev", "head -c 1 >/dev/null; echo ready; sleep 600")
	quiet.await("ready")
	sending.await("ready")

	// Input on its way is never dropped in silence, and a quiet session lives on.
	server.Kill()
	sending.exits(255, "input was cut short")
	server.Start()
	_, err = input.Write([]byte("still here\n"))
	testserver.Must(t, errors.Join(err, input.Close()))
	u.equal(quiet.exits(0), "ready\nstill here\n")
}
