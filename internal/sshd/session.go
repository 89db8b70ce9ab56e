package sshd

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/crypto/ssh"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

const (
	// pickShell sets SHELL, which editors and tmux read, to bash where there is one.
	pickShell = `export SHELL="${SHELL:-$(command -v bash || echo /bin/sh)}"; `
	// sftpServer is the sandbox's agent, which every image has.
	sftpServer = "/proc/1/exe"
	// signalLimit bounds the delivery of a signal.
	signalLimit = 5 * time.Second
	maxTerminal = 10000
	// lostExit is what ssh itself exits with when it fails.
	lostExit = 255
)

// A session is one channel, which runs one command.
type session struct {
	channel ssh.Channel
	sandbox *client.Sandbox
	req     api.ExecRequest
	// stream is nil until the command has started. ended is closed when it has ended.
	stream *client.Stream
	ended  chan struct{}
}

func serveSession(ctx context.Context, asked ssh.NewChannel, sandbox *client.Sandbox) {
	channel, requests, err := asked.Accept()
	if err != nil {
		return
	}
	defer channel.Close()
	s := &session{channel: channel, sandbox: sandbox, req: api.ExecRequest{Env: map[string]string{}}, ended: make(chan struct{})}
	for req := range requests {
		switch req.Type {
		case "shell", "exec", "subsystem":
			ok := s.stream == nil && s.choose(req)
			if _ = req.Reply(ok, nil); ok {
				s.start(ctx)
			}
		default:
			_ = req.Reply(s.obey(req), nil)
		}
	}
	if s.stream == nil {
		return
	}
	defer s.stream.Close()
	select {
	case <-s.ended:
	default:
		s.signal("SIGHUP")
	}
}

// choose sets the command from a request for one.
func (s *session) choose(req *ssh.Request) bool {
	var named struct{ Text string }
	switch err := ssh.Unmarshal(req.Payload, &named); {
	case req.Type == "shell":
		s.req.Command = pickShell + `exec "$SHELL" -l`
	case err != nil:
		return false
	case req.Type == "exec":
		// The user's words come first, where torpor ps shows them.
		s.req.Command, s.req.Args = "/bin/sh", []string{"-c", `eval "$1"`, named.Text, pickShell + `exec "$SHELL" -c "$0"`}
	case named.Text == "sftp":
		s.req.Command, s.req.Args = sftpServer, []string{"sftp"}
	default:
		return false
	}
	return true
}

// obey acts on any other request, and reports whether it did.
func (s *session) obey(req *ssh.Request) bool {
	started := s.stream != nil
	switch req.Type {
	case "pty-req":
		var pty struct {
			Term                      string
			Cols, Rows, Width, Height uint32
			Modes                     string
		}
		if started || ssh.Unmarshal(req.Payload, &pty) != nil {
			return false
		}
		if s.req.Terminal = terminalSize(pty.Cols, pty.Rows); pty.Term != "" {
			s.req.Env["TERM"] = pty.Term
		}
	case "window-change":
		var size struct{ Cols, Rows, Width, Height uint32 }
		if s.req.Terminal == (api.TerminalSize{}) || ssh.Unmarshal(req.Payload, &size) != nil {
			return false
		}
		if s.req.Terminal = terminalSize(size.Cols, size.Rows); started {
			_ = s.stream.Resize(s.req.Terminal)
		}
	case "env":
		// Clients send their locale unasked, and a sandbox has not got it.
		var v struct{ Name, Value string }
		if started || ssh.Unmarshal(req.Payload, &v) != nil || v.Name == "LANG" || strings.HasPrefix(v.Name, "LC_") {
			return false
		}
		s.req.Env[v.Name] = v.Value
	case "signal":
		var signal struct{ Name string }
		if !started || ssh.Unmarshal(req.Payload, &signal) != nil {
			return false
		}
		s.signal(signal.Name)
	case "eow@openssh.com":
		if started {
			s.signal("SIGPIPE")
		}
	default:
		return false
	}
	return true
}

// terminalSize fills in for a client that has no terminal of its own.
func terminalSize(cols, rows uint32) api.TerminalSize {
	return api.TerminalSize{Cols: int(min(cmp.Or(cols, 80), maxTerminal)), Rows: int(min(cmp.Or(rows, 24), maxTerminal))}
}

func (s *session) start(ctx context.Context) {
	// JSON would replace such bytes without a word.
	err := errors.New("the command is not UTF-8; pass such names on standard input or in a file")
	if utf8.ValidString(strings.Join(s.req.Args, " ")) {
		// A client that leaves meanwhile must not leave the command behind.
		s.stream, err = s.sandbox.Spawn(context.WithoutCancel(ctx), s.req)
	}
	if err != nil {
		s.finish(client.Exit{}, err)
		return
	}
	running, fail := context.WithCancelCause(context.Background())
	if s.req.Terminal != (api.TerminalSize{}) {
		go io.Copy(s.stream, s.channel) //nolint:errcheck // A terminal's input has no end.
	} else {
		go s.copyInput(running, fail)
	}
	go func() {
		defer fail(nil)
		exit, err := s.stream.Wait(running, s.channel, s.channel.Stderr())
		if err == nil {
			close(s.ended)
		}
		s.finish(exit, err)
	}()
}

// copyInput has each piece acknowledged. The stream could lose one with its
// connection and go on, which would leave a hole in someone's file.
func (s *session) copyInput(ctx context.Context, fail context.CancelCauseFunc) {
	buffer := make([]byte, 1<<20)
	var err error
	for ended := false; !ended && err == nil; {
		n, readErr := s.channel.Read(buffer)
		if ended = readErr != nil; ended && !s.awaitActive(ctx) {
			return
		}
		err = s.sandbox.WriteStdin(ctx, s.stream.ProcessID, bytes.NewReader(bytes.Clone(buffer[:n])), ended)
	}
	// A command may close its input early, or end; its exit tells the rest.
	if code := client.Code(err); err == nil || code == "not_found" || (code == "conflict" && strings.Contains(err.Error(), "stdin")) {
		_, _ = io.Copy(io.Discard, s.channel)
	} else {
		fail(fmt.Errorf("the command's input was cut short: %w", err))
	}
}

// awaitActive keeps a client's leaving, which also ends its input, from waking the sandbox.
func (s *session) awaitActive(ctx context.Context) bool {
	for !s.active(ctx) {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(time.Second):
		}
	}
	return true
}

func (s *session) active(ctx context.Context) bool {
	state, err := s.sandbox.Get(ctx)
	return err == nil && state.Status == api.StatusActive
}

func (s *session) finish(exit client.Exit, err error) {
	if err == nil && exit.Skipped > 0 {
		err = fmt.Errorf("%d bytes of output were lost while the server could not be reached", exit.Skipped)
	}
	if err != nil {
		exit.Code = lostExit
		fmt.Fprintf(s.channel.Stderr(), "torpor: %v\r\n", err)
	}
	_ = s.channel.CloseWrite()
	_, _ = s.channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Code uint32 }{uint32(exit.Code)}))
	_ = s.channel.Close()
}

// signal goes around the stream, where unread input may be in the way. It leaves
// a paused sandbox asleep.
func (s *session) signal(name string) {
	ctx, cancel := context.WithTimeout(context.Background(), signalLimit)
	defer cancel()
	if s.active(ctx) {
		_ = s.sandbox.Signal(ctx, s.stream.ProcessID, name)
	}
}
