package cli

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/export"
)

func init() { register(groupTransfer, exportCommand, importCommand) }

// exported is what an export turned out to hold.
type exported struct {
	File      string `json:"file"`
	SizeBytes int64  `json:"size_bytes"`
	Memory    bool   `json:"memory"`
	// NoMemory says why a whole export has none.
	NoMemory  string `json:"no_memory_reason,omitempty"`
	PublicKey string `json:"public_key"`
	// Omitted names the first of the files that an import of files alone will lack.
	Omitted []string `json:"omitted,omitempty"`
}

func exportCommand() *cobra.Command {
	var opts client.ExportOptions
	cmd := &cobra.Command{
		Use:   "export SANDBOX FILE",
		Short: "Write a sandbox, processes and all, to a file",
		Long: "Write a sandbox, processes and all, to FILE, or with - to standard output. The sandbox is left\n" +
			"as it was. The file is signed and not encrypted: it holds every secret that the sandbox does.",
		Example: `  torpor export dev dev.torpor
  torpor export dev --files-only dev-files.torpor
  torpor export dev - | ssh other-host torpor import -`,
		Args: takes("SANDBOX", "FILE"),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
			if len(args) == 1 {
				return nil, cobra.ShellCompDirectiveDefault
			}
			return completeArgs(sandboxChoices)(cmd, args, typed)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			piped := args[1] == "-"
			if piped && (isTerminal(cmd.OutOrStdout()) || wantsJSON(cmd)) {
				return usageError(cmd, "an export cannot share standard output with a terminal or --json; name a file or pipe it")
			}
			c, sandbox, err := connectTo(cmd, args[0])
			if err != nil {
				return err
			}
			ctx, stop := interruptible(cmd)
			defer stop()
			result := exported{File: args[1]}
			p := startProgress(cmd, "Exporting "+sandbox.Name)
			err = writeOutput(cmd, args[1], func(w io.Writer) error {
				return result.download(ctx, c.Sandbox(sandbox.ID), opts, io.MultiWriter(w, p))
			})
			if p.stop(); err != nil {
				return errors.Join(context.Cause(ctx), err)
			}
			result.SizeBytes = p.done.Load()
			return result.print(cmd, sandbox.Name, piped)
		},
	}
	cmd.Flags().BoolVar(&opts.FilesOnly, "files-only", false, "write only the settings and the files that differ from the template, which is far smaller")
	return cmd
}

// writeOutput replaces a file, privately and all or nothing, or else writes to a stream.
func writeOutput(cmd *cobra.Command, file string, fill func(io.Writer) error) error {
	if file == "-" {
		return fill(cmd.OutOrStdout())
	}
	if target, err := filepath.EvalSymlinks(file); err == nil {
		file = target
	}
	if info, err := os.Stat(file); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file; name one, or use - and a redirection", file)
	}
	begun := false
	err := durable.Write(file, 0o600, func(f *os.File) error {
		begun = true
		return fill(f)
	})
	if failed, ok := errors.AsType[*os.PathError](err); ok && !begun {
		return fmt.Errorf("cannot write %s: %w", file, failed.Err)
	}
	return err
}

// download copies an export to w, and checks it on the way as an import would.
func (e *exported) download(ctx context.Context, sandbox *client.Sandbox, opts client.ExportOptions, w io.Writer) error {
	body, err := sandbox.Export(ctx, opts)
	if err != nil {
		return err
	}
	defer body.Close()
	r, err := export.NewReader(io.TeeReader(body, w))
	if err != nil {
		return err
	}
	e.PublicKey = r.Manifest.Signer
	if machine := r.Manifest.Machine; machine != nil {
		e.Memory, e.NoMemory = machine.Build != "", machine.NoMemory
	}
	return r.Each(func(p export.Part) export.Consumer {
		if p.Name == export.ChangesPart {
			return e.noteOmitted
		}
		return nil
	})
}

func (e *exported) noteOmitted(changes io.Reader) error {
	for entries := tar.NewReader(changes); ; {
		h, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if why := h.PAXRecords[agentrpc.RecordOmitted]; why != "" && len(e.Omitted) < agentrpc.MaxNamed {
			e.Omitted = append(e.Omitted, fmt.Sprintf("%.200q: %s", "/"+h.Name, why))
		}
	}
}

func (e *exported) print(cmd *cobra.Command, name string, piped bool) error {
	for _, file := range e.Omitted {
		warn(cmd, "an import of files alone will lack %s", file)
	}
	return Print(cmd, e, func() {
		out, where, what := cmd.OutOrStdout(), " to "+e.File, "files only"
		if piped {
			out, where = cmd.ErrOrStderr(), ""
		}
		if e.Memory {
			what = "memory and disk"
		} else if e.NoMemory != "" {
			what = "disk without memory: " + e.NoMemory
		}
		fmt.Fprintln(out, escape(fmt.Sprintf("Exported %s%s (%s, %s).", name, where, byteSize(e.SizeBytes), what)))
		fmt.Fprintf(out, "Signed by %s\n", e.PublicKey)
		if e.Memory {
			fmt.Fprintln(out, "Another server takes the memory only if that key is in its data directory's trusted-servers.")
		}
	})
}
