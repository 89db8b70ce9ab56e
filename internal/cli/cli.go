// Package cli is the command line. It reaches a server only through the public SDK.
package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/torpor-sandbox/torpor/internal/local"
	"github.com/torpor-sandbox/torpor/internal/version"
)

// Main runs the command line and returns its exit code. host holds the commands
// that this platform adds.
func Main(host ...*cobra.Command) int {
	root := &cobra.Command{Use: "torpor", Short: "Durable computers for AI agents", Version: version.Version, SilenceUsage: true, SilenceErrors: true}
	root.PersistentFlags().String("data", "", "data `directory` of a server on this host (TORPOR_DATA; default "+local.DefaultData+")")
	root.PersistentFlags().Bool("json", false, "print JSON")
	root.AddCommand(host...)
	if err := root.Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "torpor:", err)
		return 1
	}
	return 0
}

// DataDir returns the data directory that the user named, or the default one.
func DataDir(cmd *cobra.Command) string {
	named, _ := cmd.Flags().GetString("data")
	return cmp.Or(named, os.Getenv("TORPOR_DATA"), local.DefaultData)
}

// Print writes v as JSON under --json, and otherwise calls text.
func Print(cmd *cobra.Command, v any, text func()) error {
	if asJSON, _ := cmd.Flags().GetBool("json"); !asJSON {
		text()
		return nil
	}
	encoder := json.NewEncoder(cmd.OutOrStdout())
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(v)
}

// FlagsFromEnv sets each flag that was not given from its TORPOR_ variable.
func FlagsFromEnv(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		name := "TORPOR_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if value := strings.TrimSpace(os.Getenv(name)); value != "" && !flag.Changed && err == nil {
			if err = flags.Set(flag.Name, value); err != nil {
				err = fmt.Errorf("%s: %w", name, err)
			}
		}
	})
	return err
}
