package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/internal/cli"
	"github.com/torpor-sandbox/torpor/internal/server"
)

func rekeyCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rekey", SuggestFor: []string{"rotate-key"},
		Short: "Encrypt this host's secrets under a new key",
		Long: "Encrypt every secret under a new secrets.key, and destroy the old one. It needs root.\n\n" +
			"The server may be running or stopped, and sandboxes notice nothing. If this is interrupted no secret\n" +
			"is lost; run it again. Each generation of a backup keeps the key that it was made with.",
		Example: "  sudo torpor rekey",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			outcome, err := operate(cmd, server.Command{Name: server.Rekey})
			if err != nil {
				return err
			}
			r := outcome.Rotation
			err = cli.Print(cmd, r, func() {
				fmt.Fprintf(cmd.OutOrStdout(), "Encrypted %s under a new secrets.key.\n", counted(r.Secrets, "secret", "secrets"))
			})
			if len(r.Unreadable) > 0 {
				return fmt.Errorf("no key opens these secrets, so they are as they were: %s\nAppend the key that they had to secrets.key and run this again, "+
					"or give each its value with torpor secret rotate", strings.Join(r.Unreadable, ", "))
			}
			return err
		},
	}
}
