package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

// alive counts a command whose children have outlived it.
func alive(p api.Process) bool { return p.Running || p.Detached > 0 }

func processStatus(p api.Process) string {
	if p.Running || p.ExitCode == nil {
		return "running"
	}
	status := fmt.Sprintf("exited (%d)", *p.ExitCode)
	if p.TimedOut {
		status = "timed out"
	}
	if p.OOMKilled {
		status += ", out of memory"
	}
	if p.Detached > 0 {
		status += fmt.Sprintf(", left %d running", p.Detached)
	}
	return status
}

func processLabel(p api.Process) string {
	if p.Command == api.LoginShell {
		return "(shell)"
	}
	return clip(p.Command)
}

func processFinder(ctx context.Context, sandbox *client.Sandbox) finder[api.Process] {
	return finder[api.Process]{
		kind: "process", listCommand: "torpor ps -a " + shortID(sandbox.ID),
		list: func(whole, prefix string) ([]api.Process, int, error) {
			all, err := sandbox.Processes(ctx)
			return slices.DeleteFunc(all, func(p api.Process) bool { return p.ID != whole && (prefix == "" || !strings.HasPrefix(p.ID, prefix)) }), 0, err
		},
		describe: func(p api.Process) (string, string) { return escape(p.ID), processLabel(p) },
	}
}

// enterProcess takes SANDBOX [PROCESS]. Without the second it means the one that is running.
func enterProcess(cmd *cobra.Command, args []string) (*client.Sandbox, api.Process, error) {
	sandbox, err := enter(cmd, args[0])
	if err != nil {
		return nil, api.Process{}, err
	}
	f := processFinder(cmd.Context(), sandbox)
	if len(args) > 1 {
		process, err := f.find(args[1])
		return sandbox, process, err
	}
	all, err := sandbox.Processes(cmd.Context())
	switch running := slices.DeleteFunc(all, func(p api.Process) bool { return !p.Running }); {
	case err != nil:
		return nil, api.Process{}, err
	case len(running) == 0:
		return nil, api.Process{}, fmt.Errorf("nothing is running in %s; for what has ended, see '%s'", args[0], f.listCommand)
	case len(running) > 1:
		return nil, api.Process{}, errors.New("several processes are running; add one of these ids:" + f.candidates(running))
	default:
		return sandbox, running[0], nil
	}
}

// processChoices leaves a paused sandbox asleep.
func processChoices(ctx context.Context, c *client.Client, args []string) (choices []choice) {
	sandbox, err := findSandbox(ctx, c, args[0])
	if err != nil || sandbox.Status != api.StatusActive {
		return nil
	}
	processes, _ := c.Sandbox(sandbox.ID).Processes(ctx)
	for _, p := range processes {
		choices = append(choices, choice{id: p.ID, details: processStatus(p) + ": " + processLabel(p)})
	}
	return choices
}

func psCommand() *cobra.Command {
	var all, quiet bool
	cmd := &cobra.Command{
		Use: "ps SANDBOX", SuggestFor: []string{"top"},
		Short:   "List the commands running in a sandbox",
		Long:    "List the commands that were started in a sandbox and are running, waking it if it is paused.",
		Example: "  torpor ps -a dev",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return usageError(cmd, "SANDBOX is missing; to list sandboxes, use torpor ls")
			}
			return takes("SANDBOX")(cmd, args)
		},
		ValidArgsFunction: completeArgs(sandboxChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			sandbox, err := enter(cmd, args[0])
			if err != nil {
				return err
			}
			processes, err := sandbox.Processes(cmd.Context())
			if err != nil {
				return err
			}
			processes = slices.DeleteFunc(processes, func(p api.Process) bool { return !all && !alive(p) })
			rows := [][]string{{"ID", "PID", "STATUS", "STARTED", "COMMAND"}}
			for _, p := range processes {
				rows = append(rows, []string{p.ID, strconv.Itoa(p.PID), processStatus(p), ago(p.StartedAt.Time), processLabel(p)})
			}
			return printList(cmd, processes, rows, quiet)
		},
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, "include those that ended lately")
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print ids alone")
	return cmd
}

func attachCommand() *cobra.Command {
	s := session{role: visitor}
	cmd := &cobra.Command{
		Use:   "attach SANDBOX [PROCESS]",
		Short: "Join a running command or shell",
		Long: "Join a command or shell: see its output so far, type to it, and exit as it does.\n" +
			"Ctrl-C reaches it; to watch without that risk, use torpor logs -f.\nPROCESS may be left out if only one is running.",
		Example: "  torpor attach dev",
		Args:    takes("SANDBOX", "[PROCESS]"), ValidArgsFunction: completeArgs(sandboxChoices, processChoices),
		Annotations: map[string]string{passesExitCode: "yes"},
		RunE: func(cmd *cobra.Command, args []string) error {
			sandbox, process, err := enterProcess(cmd, args)
			if err != nil {
				return err
			}
			if s.stream, err = sandbox.Attach(cmd.Context(), process.ID, 0); err != nil {
				return err
			}
			s.cmd, s.sandbox, s.input, s.terminal = cmd, sandbox, cmd.InOrStdin(), process.Terminal
			return s.follow()
		},
	}
	s.keys.addFlag(cmd)
	return cmd
}

func waitCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "wait SANDBOX PROCESS",
		Short:   "Wait for a command to end, and exit as it did",
		Long:    "Wait for a command to end, through any pauses. Print its exit code and exit with it.",
		Example: "  torpor wait dev $(torpor exec -d dev make)",
		Args:    takes("SANDBOX", "PROCESS"), ValidArgsFunction: completeArgs(sandboxChoices, processChoices),
		Annotations: map[string]string{passesExitCode: "yes"},
		RunE: func(cmd *cobra.Command, args []string) error {
			sandbox, process, err := enterProcess(cmd, args)
			if err != nil {
				return err
			}
			process, err = withProgress(cmd, "Waiting for "+processLabel(process), func() (api.Process, error) { return sandbox.Wait(cmd.Context(), process.ID) })
			if err != nil {
				return err
			}
			if process.ExitCode == nil {
				return fmt.Errorf("process %s ended with no exit code", process.ID)
			}
			if err := Print(cmd, process, func() { fmt.Fprintln(cmd.OutOrStdout(), *process.ExitCode) }); err != nil {
				return err
			}
			return exitCode(*process.ExitCode)
		},
	}
}

func killCommand() *cobra.Command {
	var name string
	cmd := &cobra.Command{
		Use:   "kill SANDBOX PROCESS...",
		Short: "Kill commands, or send them another signal",
		Long:  "Kill commands, or send them another signal. KILL and TERM reach all that a command\nhas started; the others reach its process group.",
		Example: `  torpor kill dev 3f9a
  torpor kill -s TERM dev $(torpor ps -q dev)`,
		Args: takes("SANDBOX", "PROCESS..."), ValidArgsFunction: completeArgs(sandboxChoices, processChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			sandbox, err := enter(cmd, args[0])
			if err != nil {
				return err
			}
			b := batch[api.Process]{cmd: cmd}
			b.find(args[1:], processFinder(cmd.Context(), sandbox))
			return b.each(func(p api.Process) (api.Process, error) {
				return p, about(p.ID, sandbox.Signal(cmd.Context(), p.ID, signalName(name)))
			})
		},
	}
	cmd.Flags().StringVarP(&name, "signal", "s", "KILL", "the `signal` to send")
	completeFlag(cmd, "signal", "KILL", "TERM", "INT", "HUP", "QUIT", "STOP", "CONT", "USR1", "USR2")
	return cmd
}
