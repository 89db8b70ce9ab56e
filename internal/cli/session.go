package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

const (
	// signalGrace is how long a command has to end after a signal that ends the CLI.
	signalGrace = 5 * time.Second
	// maxInterrupts is the Ctrl-C at which the CLI stops waiting for a command that survives them.
	maxInterrupts = 3
	// maxCapture bounds each stream under --json.
	maxCapture = 8 << 20
)

// A role is what the CLI is to a process, which decides what its own end means for it.
type role int

const (
	// A visitor passes on Ctrl-C and input, and never the end of input.
	visitor role = iota
	// An owner started the process, and passes on SIGTERM and a broken pipe too.
	// A hangup is a lost connection, which ends no work.
	owner
	// A soleOwner deletes the sandbox next, so it cannot leave the process running.
	soleOwner
)

// A session joins the CLI's streams and signals to a process.
type session struct {
	cmd     *cobra.Command
	sandbox *client.Sandbox
	stream  *client.Stream
	role    role
	// input is nil if there is none.
	input io.Reader
	// terminal is set if the process has one.
	terminal bool
	keys     detachKeys
	// signals is nil unless the caller is already catching them.
	signals <-chan os.Signal
	// interrupts counts the times that Ctrl-C was passed on.
	interrupts int
}

// catchSignals keeps signals from ending the program, until stop.
func catchSignals() (_ <-chan os.Signal, stop func()) {
	signals, pipes := make(chan os.Signal, 8), make(chan os.Signal, 1)
	signal.Notify(signals, stopSignals()...)
	// Writes to a closed pipe then fail instead.
	signal.Notify(pipes, syscall.SIGPIPE)
	return signals, func() {
		signal.Stop(signals)
		signal.Stop(pipes)
	}
}

// follow relays until the process ends or the CLI leaves it, and returns the exit code.
func (s *session) follow() error {
	if s.signals == nil {
		signals, stop := catchSignals()
		defer stop()
		s.signals = signals
	}
	out := newOutputs(s.cmd)
	exit, err := s.relay(out)
	_, signalled := errors.AsType[interrupted](err)
	switch {
	case errors.Is(err, syscall.EPIPE):
		if s.role == owner {
			s.send("SIGPIPE")
		}
		return interrupted(syscall.SIGPIPE)
	case errors.Is(err, client.ErrDetached):
		s.tellLeft()
		return nil
	case signalled:
		s.tellLeft()
		return err
	case err != nil:
		return cannotStart(s.cmd, err)
	}
	if err := out.finish(exit); err != nil || exit.Code == 0 {
		return err
	}
	if sigint := interrupted(syscall.SIGINT); s.interrupts > 0 && exit.Code == sigint.code() {
		return sigint
	}
	return exitCode(exit.Code)
}

func (s *session) tellLeft() {
	if s.role != soleOwner {
		warn(s.cmd, "the process runs on; return to it with: torpor attach %s %s", shortID(s.sandbox.ID), s.stream.ProcessID)
	}
}

func (s *session) relay(out outputs) (exit client.Exit, err error) {
	defer s.stream.Close()
	if s.terminal && isTerminal(s.input) {
		restore, rawErr := takeTerminal(s.stream, s.keys)
		if rawErr != nil {
			return exit, rawErr
		}
		defer func() { restore(err != nil || exit.Code > 128 || exit.TimedOut) }()
	} else {
		go s.copyInput()
	}
	type ending struct {
		exit client.Exit
		err  error
	}
	// Apart, so that a signal is heard while the output is blocked.
	ended := make(chan ending, 1)
	go func() {
		exit, err := s.stream.Wait(s.cmd.Context(), out.stdout, out.stderr)
		ended <- ending{exit, err}
	}()
	var giveUp <-chan time.Time
	var stopped error
	for {
		select {
		case end := <-ended:
			return end.exit, end.err
		case <-giveUp:
			return exit, stopped
		case sig := <-s.signals:
			stopped = interruptedBy(sig)
			if sig == syscall.SIGINT {
				s.interrupts++
			}
			leave := (sig == syscall.SIGHUP && s.role != soleOwner) || (sig == syscall.SIGTERM && s.role == visitor)
			if leave || giveUp != nil || s.interrupts == maxInterrupts {
				return exit, stopped
			}
			go s.send(signalNames[sig.(syscall.Signal)])
			if sig != syscall.SIGINT || s.role == soleOwner {
				giveUp = time.After(signalGrace)
			}
		}
	}
}

// send goes around the stream, where unread input may be in the way.
func (s *session) send(name string) {
	ctx, cancel := context.WithTimeout(s.cmd.Context(), signalGrace)
	defer cancel()
	if client.Code(s.sandbox.Signal(ctx, s.stream.ProcessID, name)) == "not_found" {
		// The process is still starting, and the stream keeps the order.
		_ = s.stream.Signal(name)
	}
}

func (s *session) copyInput() {
	if s.input != nil {
		// A background job that reads its terminal then gets an error, and is not stopped.
		signal.Ignore(syscall.SIGTTIN)
		_, _ = io.Copy(s.stream, s.input)
	}
	if s.role != visitor && (s.input != nil || !s.terminal) {
		_ = s.stream.CloseStdin()
	}
}

// outputs take a process's output: the CLI's own streams, or under --json captures.
type outputs struct {
	cmd            *cobra.Command
	stdout, stderr io.Writer
}

func newOutputs(cmd *cobra.Command) outputs {
	if wantsJSON(cmd) {
		return outputs{cmd, &capture{}, &capture{}}
	}
	return outputs{cmd, cmd.OutOrStdout(), cmd.ErrOrStderr()}
}

// finish prints the result, or says what the output and the exit code do not.
func (o outputs) finish(exit client.Exit) error {
	if wantsJSON(o.cmd) {
		return printJSON(o.cmd, o.result(exit))
	}
	if exit.Skipped > 0 {
		warn(o.cmd, "%s of older output was no longer kept", byteSize(exit.Skipped))
	}
	if exit.TimedOut {
		warn(o.cmd, "the command was killed at its --timeout")
	}
	return nil
}

// result is for --json alone.
func (o outputs) result(exit client.Exit) api.ExecResult {
	stdout, stderr := o.stdout.(*capture), o.stderr.(*capture)
	return api.ExecResult{
		Stdout: stdout.kept.String(), Stderr: stderr.kept.String(), ExitCode: exit.Code,
		TimedOut: exit.TimedOut, OOMKilled: exit.OOMKilled, Truncated: stdout.cut || stderr.cut || exit.Skipped > 0,
	}
}

// capture keeps the first maxCapture bytes written to it.
type capture struct {
	kept bytes.Buffer
	cut  bool
}

func (c *capture) Write(p []byte) (int, error) {
	n := min(len(p), maxCapture-c.kept.Len())
	c.kept.Write(p[:n])
	c.cut = c.cut || n < len(p)
	return len(p), nil
}

// signalNames holds the signals whose numbers are the same everywhere.
var signalNames = map[syscall.Signal]string{1: "SIGHUP", 2: "SIGINT", 3: "SIGQUIT", 6: "SIGABRT", 9: "SIGKILL", 13: "SIGPIPE", 14: "SIGALRM", 15: "SIGTERM"}

// signalName turns a number into the name that the server takes.
func signalName(typed string) string {
	for number, name := range signalNames {
		if typed == fmt.Sprint(int(number)) {
			return name
		}
	}
	return typed
}
