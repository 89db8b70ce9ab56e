//go:build !linux

package main

import (
	"errors"

	"github.com/spf13/cobra"
)

func hostCommands() []*cobra.Command {
	return []*cobra.Command{{
		Use: "serve", Short: "Run the server (Linux only)", Aliases: []string{"doctor", "bench", "backup", "restore", "fsck", "gc"}, DisableFlagParsing: true,
		RunE: func(*cobra.Command, []string) error {
			return errors.New("the server runs on Linux; from here, reach one with TORPOR_URL and TORPOR_API_KEY")
		},
	}}
}
