package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/internal/cli"
	"github.com/torpor-sandbox/torpor/internal/doctor"
)

func doctorCommand() *cobra.Command {
	var cache string
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what this host lacks for running sandboxes, and how to mend it",
		Long: "Say what this host lacks for running sandboxes, and how to mend it. It exits with 1 if something is missing.\n\n" +
			"A note is advice. Where Firecracker is installed, the notes cover its guide to production hosts.",
		Example: "  sudo torpor doctor",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			findings := doctor.Examine(cli.DataDir(cmd), cache)
			err := cli.Print(cmd, findings, func() {
				for _, f := range findings {
					fmt.Fprintf(cmd.OutOrStdout(), "%-8s %-14s %s\n", f.Level, f.Check, f.Detail)
					if f.Cure != "" {
						fmt.Fprintf(cmd.OutOrStdout(), "%23s %s\n", "->", f.Cure)
					}
				}
			})
			if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Missing }) {
				return errors.New("sandboxes cannot run until what is missing is mended")
			}
			return err
		},
	}
	serverFlags(cmd, &cache)
	return cmd
}
