// Command torpor-agent is process 1 of every sandbox, and with the argument "sftp" its SFTP server.
package main

import (
	"fmt"
	"net/netip"
	"os"

	"github.com/torpor-sandbox/torpor/internal/guest"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "torpor-agent:", err)
		os.Exit(1)
	}
}

func run() error {
	if len(os.Args) == 2 && os.Args[1] == "sftp" {
		return serveSFTP()
	}
	if os.Getpid() != 1 || len(os.Args) != 2 {
		return fmt.Errorf("this program runs only as process 1 of a sandbox")
	}
	gateway, err := netip.ParseAddr(os.Args[1])
	if err != nil {
		return err
	}
	return guest.Run(gateway)
}
