package cli

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

func init() { register(groupBranching, diffCommand) }

func diffCommand() *cobra.Command {
	var opts client.DiffOptions
	var withExitCode bool
	cmd := &cobra.Command{
		Use:   "diff A B [PATH...]",
		Short: "List the files that differ between two sandboxes or snapshots",
		Long: "List the files that B has added (A), changed (M) and removed (D) since A. Each is a sandbox\n" +
			"or a snapshot, and neither is woken or changed. A relative PATH starts at /home/user.\n" +
			"Times are not compared. If the diff itself fails, the exit code is 125.",
		Example: `  torpor diff before try-1
  torpor diff try-1 try-2 app --exclude node_modules --exclude '*.pyc'
  torpor diff before try-1 app --patch | git apply -p4`,
		Args:              takes("A", "B", "[PATH...]"),
		ValidArgsFunction: completeArgs(eitherChoices, eitherChoices),
		// A script must be able to tell "they differ" from a failure.
		Annotations: map[string]string{passesExitCode: "true"},
		RunE: func(cmd *cobra.Command, args []string) error {
			for _, p := range args[2:] {
				if !path.IsAbs(p) {
					p = path.Join(sandboxHome, p)
				}
				opts.Paths = append(opts.Paths, p)
			}
			diff, err := fetchDiff(cmd, args[0], args[1], opts)
			if err == nil {
				err = printDiff(cmd, diff, opts.Patch)
			}
			switch {
			case err != nil || !withExitCode:
				return err
			case len(diff.Changes) > 0:
				return exitCode(1)
			case diff.Truncated:
				return errors.New("it is not known whether they differ")
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.BoolVarP(&opts.Patch, "patch", "p", false, "print patches of text files, in git's format")
	flags.StringArrayVarP(&opts.Exclude, "exclude", "x", nil, "leave out what matches this `pattern`, such as node_modules, '*.pyc' or /var/log (repeatable)")
	flags.IntVar(&opts.Limit, "limit", 0, "list at most this `many` changes, up to 100000 (default 10000)")
	flags.BoolVar(&withExitCode, "exit-code", false, "exit with 1 if they differ and 0 if not")
	return cmd
}

func fetchDiff(cmd *cobra.Command, from, to string, opts client.DiffOptions) (api.Diff, error) {
	c, err := Connect(cmd)
	if err != nil {
		return api.Diff{}, err
	}
	var ids []string
	for _, ref := range []string{from, to} {
		switch sandbox, snapshot, err := findEither(cmd.Context(), c, ref); {
		case err != nil:
			return api.Diff{}, err
		case sandbox != nil:
			ids = append(ids, sandbox.ID)
		default:
			ids = append(ids, snapshot.ID)
		}
	}
	return withProgress(cmd, "Comparing "+from+" with "+to, func() (api.Diff, error) {
		return c.Diff(cmd.Context(), ids[0], ids[1], opts)
	})
}

func printDiff(cmd *cobra.Command, diff api.Diff, patches bool) error {
	out, terminal := bufio.NewWriter(cmd.OutOrStdout()), isTerminal(cmd.OutOrStdout())
	err := Print(cmd, diff, func() {
		for _, change := range diff.Changes {
			if patches {
				printPatch(out, change, terminal)
			} else {
				fmt.Fprintln(out, escape(changeLine(change)))
			}
		}
	})
	err = errors.Join(err, out.Flush())
	for _, p := range diff.UnmatchedPaths {
		warn(cmd, "neither side has %s (symbolic links are not followed)", p)
	}
	if diff.Truncated {
		warn(cmd, "the diff is truncated: %s", diff.TruncatedReason)
	}
	return err
}

var changeLetters = map[api.ChangeKind]string{api.ChangeKindAdded: "A", api.ChangeKindChanged: "M", api.ChangeKindRemoved: "D"}

// changeLine names a change, with the details of all but its content.
func changeLine(c api.Change) string {
	line := changeLetters[c.Kind] + " " + c.Path
	if latest := cmp.Or(c.To, c.From); latest.Type == "directory" && !strings.HasSuffix(line, `"`) {
		line += "/"
	}
	var details []string
	for _, aspect := range c.Aspects {
		switch aspect {
		case "type":
			aspect = fmt.Sprintf("%s -> %s", c.From.Type, c.To.Type)
		case "target":
			aspect = fmt.Sprintf("target %s -> %s", c.From.Target, c.To.Target)
		case "mode":
			aspect = fmt.Sprintf("mode %s -> %s", c.From.Mode, c.To.Mode)
		case "owner":
			aspect = fmt.Sprintf("owner %d:%d -> %d:%d", c.From.UID, c.From.GID, c.To.UID, c.To.GID)
		}
		details = append(details, aspect)
	}
	if summary := strings.Join(details, ", "); summary != "" && summary != "content" {
		line += "  (" + summary + ")"
	}
	return line
}

var patchOmissions = map[api.PatchOmitted]string{
	api.PatchOmittedBinary: ": binary, not shown",
	api.PatchOmittedLarge:  ": over 1 MiB, not shown",
	api.PatchOmittedLimit:  ": past the limit on patches, not shown",
}

// printPatch names in a comment, which git and patch pass over, whatever the
// patch does not tell.
func printPatch(out io.Writer, c api.Change, terminal bool) {
	if c.Patch == "" || (len(c.Aspects) > 0 && strings.Join(c.Aspects, "") != "content") {
		fmt.Fprintf(out, "# %s%s\n", escape(changeLine(c)), patchOmissions[c.PatchOmitted])
	}
	if !terminal {
		fmt.Fprint(out, c.Patch)
		return
	}
	for line := range strings.Lines(c.Patch) {
		cells := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		for i, cell := range cells {
			cells[i] = escape(cell)
		}
		fmt.Fprintln(out, strings.Join(cells, "\t"))
	}
}
