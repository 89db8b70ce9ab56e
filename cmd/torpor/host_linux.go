package main

import "github.com/spf13/cobra"

// hostCommands are those that act on this host rather than through the API.
func hostCommands() []*cobra.Command {
	return []*cobra.Command{serveCommand(), doctorCommand(), engineCommand(), backupCommand(), restoreCommand(), fsckCommand(), gcCommand(), rekeyCommand(), benchCommand()}
}
