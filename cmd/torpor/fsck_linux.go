package main

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/internal/backup"
	"github.com/torpor-sandbox/torpor/internal/cli"
	"github.com/torpor-sandbox/torpor/internal/fsck"
	"github.com/torpor-sandbox/torpor/internal/server"
	"github.com/torpor-sandbox/torpor/internal/store"
)

func fsckCommand() *cobra.Command {
	var location, keyFile string
	cmd := &cobra.Command{
		Use:   "fsck",
		Short: "Verify all that this host's server has stored, or a backup",
		Long: "Verify the database, every sandbox and snapshot, the images, the engine builds and the store. It needs root.\n\n" +
			"It changes nothing, and the server may be running or stopped. It exits with 1 at damage or an outage.",
		Example: "  torpor fsck\n  torpor fsck --backup /mnt/backups/torpor --key ~/store.key",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("backup") {
				return fsckBackup(cmd, location, cmp.Or(keyFile, server.KeyPath(cli.DataDir(cmd))))
			}
			if keyFile != "" {
				return errors.New("--key goes with --backup")
			}
			outcome, err := operate(cmd, server.Command{Name: server.Fsck})
			if err != nil {
				return err
			}
			return printReport(cmd, outcome.Fsck)
		},
	}
	cmd.Flags().StringVar(&location, "backup", "", "verify the backup at this `location` instead, and list its generations")
	cmd.Flags().StringVar(&keyFile, "key", "", "`file` with the backup's key (default: store.key in the data directory)")
	return cmd
}

func fsckBackup(cmd *cobra.Command, location, keyFile string) error {
	key, err := store.LoadKey(keyFile)
	if err != nil {
		return fmt.Errorf("%w; name the backup's key with --key", err)
	}
	s, err := store.Open(location, key)
	if err != nil {
		return err
	}
	ctx, stop := untilInterrupted(cmd)
	defer stop()
	report, err := backup.Verify(ctx, s)
	if err != nil {
		return err
	}
	return printReport(cmd, report)
}

func printReport(cmd *cobra.Command, r *fsck.Report) error {
	err := cli.Print(cmd, r, func() {
		out := cmd.OutOrStdout()
		printProblems(out, r.Problems)
		for _, note := range r.Notes {
			fmt.Fprintln(out, "Note:", note)
		}
		for _, skipped := range r.NotChecked {
			fmt.Fprintln(out, "Not checked:", skipped)
		}
		fmt.Fprintf(out, "Checked %s, %s, %s, %s and %s: %s.\n",
			counted(r.Sandboxes, "sandbox", "sandboxes"), counted(r.Snapshots, "snapshot", "snapshots"), counted(r.Images, "image", "images"),
			counted(r.Builds, "engine build", "engine builds"), counted(r.Chunks, "chunk", "chunks"), counted(len(r.Problems), "problem", "problems"))
	})
	if r.Outage != "" {
		err = fmt.Errorf("an outage, which is no sign of damage, kept the check from finishing: %s", r.Outage)
	}
	if len(r.Problems) > 0 {
		err = errors.Join(fmt.Errorf("found %s", counted(len(r.Problems), "problem", "problems")), err)
	}
	return err
}

func gcCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "gc",
		Short: "Free what this host's store no longer needs, now",
		Long:  "Free what the store no longer needs. It needs root, and is safe beside running work.\n\nA running server also does this by itself.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			outcome, err := operate(cmd, server.Command{Name: server.Collect})
			if err != nil {
				return err
			}
			c := outcome.Collected
			return cli.Print(cmd, c, func() {
				fmt.Fprintf(cmd.OutOrStdout(), "Freed %s. The store holds %s.\n", mebibytes(c.Freed), mebibytes(c.Held))
			})
		},
	}
}
