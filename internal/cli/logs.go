package cli

import (
	"errors"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

// The API does not say where a running process's output so far ends. It comes
// at once, so logs stops after waiting logsPatience in all for more, or
// logsSilence for any.
const (
	logsPatience = 500 * time.Millisecond
	logsSilence  = 2 * time.Second
)

// logsResult is what --json prints.
type logsResult struct {
	Process   api.Process `json:"process"`
	Stdout    string      `json:"stdout"`
	Stderr    string      `json:"stderr"`
	Truncated bool        `json:"truncated,omitempty"`
}

func logsCommand() *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:     "logs SANDBOX [PROCESS]",
		Short:   "Print a command's output",
		Long:    "Print a command's output, of which the latest 1 MiB is kept. Ctrl-C does not reach it.\nPROCESS may be left out if only one is running.",
		Example: "  torpor logs -f dev",
		Args:    takes("SANDBOX", "[PROCESS]"), ValidArgsFunction: completeArgs(sandboxChoices, processChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			sandbox, process, err := enterProcess(cmd, args)
			if err != nil {
				return err
			}
			stream, err := sandbox.Attach(cmd.Context(), process.ID, 0)
			if err != nil {
				return err
			}
			out := newOutputs(cmd)
			stdout, stderr := out.stdout, out.stderr
			if process.Running && !follow {
				b := &backlog{left: logsPatience, timer: time.AfterFunc(logsSilence, stream.Close)}
				stdout, stderr = b.writer(stdout), b.writer(stderr)
			}
			exit, err := stream.Wait(cmd.Context(), stdout, stderr)
			if err != nil && !errors.Is(err, client.ErrDetached) {
				return err
			}
			if !wantsJSON(cmd) {
				return out.finish(client.Exit{Skipped: exit.Skipped})
			}
			if process, err = sandbox.Process(cmd.Context(), process.ID); err != nil {
				return err
			}
			result := out.result(exit)
			return printJSON(cmd, logsResult{process, result.Stdout, result.Stderr, result.Truncated})
		},
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the command ends")
	return cmd
}

// backlog runs a timer between writes only, so that a slow reader loses nothing.
type backlog struct {
	timer *time.Timer
	left  time.Duration
	// wrote is when the last write ended, or zero before the first.
	wrote time.Time
	total int
}

func (b *backlog) writer(w io.Writer) io.Writer {
	return writerFunc(func(p []byte) (int, error) {
		if b.timer.Stop(); !b.wrote.IsZero() {
			b.left -= time.Since(b.wrote)
		}
		n, err := w.Write(p)
		// A process that writes without pause never makes us wait.
		if b.total += n; b.total > maxCapture {
			b.left = 0
		}
		if b.wrote = time.Now(); b.left <= 0 && err == nil {
			return n, client.ErrDetached
		}
		b.timer.Reset(b.left)
		return n, err
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }
