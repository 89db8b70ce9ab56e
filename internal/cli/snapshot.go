package cli

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

// snapshotCommand is "snapshot create" with the other commands beneath it.
func snapshotCommand() *cobra.Command {
	cmd := snapshotCreateCommand()
	cmd.Use, cmd.Short = "snapshot SANDBOX", "Take a snapshot of a sandbox; or list, rename and delete snapshots"
	cmd.SuggestFor, cmd.SuggestionsMinimumDistance = []string{"commit", "checkpoint"}, 2
	cmd.Example = `  torpor snapshot dev --name ready
  torpor snapshot ls dev
  torpor snapshot rm ready`
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) > 1 && len(cmd.SuggestionsFor(args[0])) > 0 {
			return unknownCommand(cmd, args[0])
		}
		return takes("SANDBOX")(cmd, args)
	}
	create := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		err := create(cmd, args)
		if near := cmd.SuggestionsFor(args[0]); errors.Is(err, errNoMatch) && len(near) > 0 {
			return fmt.Errorf("%w\nDid you mean: torpor snapshot %s", err, near[0])
		}
		return err
	}
	cmd.AddCommand(snapshotCreateCommand(), snapshotLsCommand(), snapshotRenameCommand(), snapshotRmCommand())
	return cmd
}

func snapshotCreateCommand() *cobra.Command {
	var req api.SnapshotRequest
	cmd := &cobra.Command{
		Use:     "create SANDBOX",
		Short:   "Take a snapshot and print its id",
		Long:    "Take a snapshot and print its id. The sandbox carries on, and the snapshot outlives it.",
		Example: "  torpor snapshot create dev --name ready --kind fs",
		Args:    takes("SANDBOX"), ValidArgsFunction: completeArgs(sandboxChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			if !req.Kind.Valid() {
				return usageError(cmd, "--kind takes mem+fs or fs, not %q", req.Kind)
			}
			c, sandbox, err := connectTo(cmd, args[0])
			if err != nil {
				return err
			}
			snapshot, err := withProgress(cmd, "Taking a snapshot of "+sandbox.Name, func() (api.Snapshot, error) {
				return c.Sandbox(sandbox.ID).Snapshot(cmd.Context(), req)
			})
			if err != nil {
				return err
			}
			return Print(cmd, snapshot, func() { fmt.Fprintln(cmd.OutOrStdout(), snapshot.ID) })
		},
	}
	cmd.Flags().StringVar(&req.Name, "name", "", "the snapshot's `name`")
	cmd.Flags().StringVar((*string)(&req.Kind), "kind", string(api.SnapshotKindFull), "`kind`: mem+fs keeps processes and files, fs only files")
	completeFlag(cmd, "kind", "mem+fs", "fs")
	return cmd
}

func snapshotLsCommand() *cobra.Command {
	var quiet bool
	cmd := &cobra.Command{
		Use: "ls [SANDBOX]", Aliases: []string{"list"},
		Short:   "List snapshots, newest first",
		Example: "  torpor snapshot ls dev",
		Args:    takes("[SANDBOX]"), ValidArgsFunction: completeArgs(sandboxChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := Connect(cmd)
			if err != nil {
				return err
			}
			// The lineage still names a deleted sandbox that has snapshots.
			lineage, err := c.Lineage(cmd.Context())
			if err != nil {
				return err
			}
			var opts client.SnapshotOptions
			if len(args) == 1 {
				sandbox, err := findInLineage(lineage, "sandbox", args[0])
				if err != nil {
					return err
				}
				opts.SandboxID = sandbox.ID
			}
			snapshots, _, err := c.Snapshots(cmd.Context(), opts)
			if err != nil {
				return err
			}
			names := map[string]string{}
			for _, entry := range lineage {
				if names[entry.ID] = entry.Name; entry.Status == deleted {
					names[entry.ID] += " (deleted)"
				}
			}
			rows := [][]string{{"ID", "NAME", "SANDBOX", "KIND", "STATUS", "SIZE", "CREATED"}}
			for _, s := range snapshots {
				rows = append(rows, []string{
					s.ID, cmp.Or(snapshotName(s), "-"), cmp.Or(names[s.SandboxID], shortID(s.SandboxID)),
					string(s.Kind), string(s.Status), byteSize(s.SizeBytes), ago(s.CreatedAt.Time),
				})
			}
			return printList(cmd, snapshots, rows, quiet)
		},
	}
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print ids alone")
	return cmd
}

func snapshotRenameCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rename SNAPSHOT NAME", SuggestFor: []string{"mv"},
		Short:   "Rename a snapshot",
		Example: "  torpor snapshot rename ready tests-pass",
		Args:    takes("SNAPSHOT", "NAME"), ValidArgsFunction: completeArgs(snapshotChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := Connect(cmd)
			if err != nil {
				return err
			}
			snapshot, err := findSnapshot(cmd.Context(), c, args[0])
			if err != nil {
				return err
			}
			if snapshot, err = c.RenameSnapshot(cmd.Context(), snapshot.ID, args[1]); err != nil {
				return err
			}
			return Print(cmd, snapshot, func() { tell(cmd, "Renamed %s to %s", args[0], args[1]) })
		},
	}
}

func snapshotRmCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use: "rm SNAPSHOT...", Aliases: []string{"delete"}, SuggestFor: []string{"remove"},
		Short:   "Delete snapshots; what was made from them stays",
		Example: "  torpor snapshot rm ready",
		Args:    takes("SNAPSHOT..."), ValidArgsFunction: completeAll(snapshotChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := Connect(cmd)
			if err != nil {
				return err
			}
			b := batch[api.Snapshot]{cmd: cmd, missingOK: force}
			b.find(args, snapshotFinder(cmd.Context(), c))
			return b.each(func(s api.Snapshot) (api.Snapshot, error) {
				name := cmp.Or(snapshotName(s), shortID(s.ID))
				p := startProgress(cmd, "Deleting "+name)
				err := c.DeleteSnapshot(cmd.Context(), s.ID)
				if p.stop(); err != nil && client.Code(err) != "not_found" {
					return s, about(name, err)
				}
				tell(cmd, "Deleted snapshot %s", name)
				s.Status = deleted
				return s, nil
			})
		},
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "do not fail for a snapshot that does not exist")
	return cmd
}
