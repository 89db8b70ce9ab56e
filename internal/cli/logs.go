package cli

import (
	"errors"
	"io"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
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
				stdout, stderr = upTo(stream, process.OutputBytes, stdout), upTo(stream, process.OutputBytes, stderr)
				if process.OutputBytes == 0 {
					stream.Close()
				}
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

// upTo detaches once the stream has reached an offset.
func upTo(stream *client.Stream, end int64, w io.Writer) io.Writer {
	return writerFunc(func(p []byte) (int, error) {
		n, err := w.Write(p)
		if err == nil && stream.Offset() >= end {
			err = client.ErrDetached
		}
		return n, err
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }
