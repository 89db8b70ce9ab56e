// Command torpor is the client and, on Linux, the server.
package main

import (
	"os"

	"github.com/torpor-sandbox/torpor/internal/cli"
)

func main() {
	os.Exit(cli.Main(hostCommands()...))
}
