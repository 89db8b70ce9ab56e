package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/internal/cli"
	"github.com/torpor-sandbox/torpor/internal/engine/firecracker/release"
	"github.com/torpor-sandbox/torpor/internal/local"
	"github.com/torpor-sandbox/torpor/internal/server"
)

const envFirecrackerMirror = "TORPOR_FIRECRACKER_MIRROR"

func engineCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "engine",
		Short: "Install an engine on this host",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(engineInstallCommand())
	return cmd
}

func engineInstallCommand() *cobra.Command {
	var cache, mirror string
	var update bool
	cmd := &cobra.Command{
		Use:   "install firecracker|kernel",
		Short: "Install Firecracker " + release.Pinned + " and its jailer, or the microVMs' kernel",
		Long: "Download the official release of Firecracker " + release.Pinned + ", check it against the checksum published beside it,\n" +
			"and install it in the cache directory, where a server finds it at its next start.\n\n" +
			"A mirror holds the release's archive and checksum file under URL/" + release.Pinned + "/, and is trusted for both.\n\n" +
			"A server gets Debian's cloud kernel by itself when it first needs one. \"install kernel\" gets it ahead, and with\n" +
			"--update gets the latest, which sandboxes that boot after the server's next start will run.",
		Example:   "  sudo torpor engine install firecracker",
		ValidArgs: []string{"firecracker", "kernel"},
		Args:      func(_ *cobra.Command, args []string) error { return installable(args) },
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, stop := untilInterrupted(cmd)
			defer stop()
			if args[0] == "kernel" {
				pack, err := server.InstallKernel(ctx, server.Config{Cache: cache, Out: cmd.ErrOrStderr()}, update)
				if err != nil {
					return err
				}
				return cli.Print(cmd, map[string]any{"kernel": pack}, func() { fmt.Fprintf(cmd.OutOrStdout(), "The kernel is in %s.\n", pack) })
			}
			installed, err := release.Installer{
				CacheDir: cache,
				Mirror:   cmp.Or(mirror, strings.TrimSpace(os.Getenv(envFirecrackerMirror)), release.Official),
				Progress: cmd.ErrOrStderr(),
			}.Install(ctx)
			if err != nil {
				return err
			}
			if found, _, err := release.Find(cache); err == nil && found != installed.Firecracker {
				fmt.Fprintf(cmd.ErrOrStderr(), "Note: a server with this PATH prefers %s.\n", found)
			}
			return cli.Print(cmd, installed, func() {
				state := "already installed"
				if installed.Downloaded {
					state = "now installed"
				}
				fmt.Fprintf(cmd.OutOrStdout(), "Firecracker %s is %s in %s.\n", installed.Version, state, release.Dir(cache))
			})
		},
	}
	cmd.Flags().StringVar(&cache, "cache", local.DefaultCache, "the server's cache `directory`")
	cmd.Flags().BoolVar(&update, "update", false, "get the kernel again even if the cache has one")
	cmd.Flags().StringVar(&mirror, "mirror", "", "`URL` to download from in place of Firecracker's releases on GitHub (or "+envFirecrackerMirror+")")
	return cmd
}

func installable(args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("name one engine, as in: %s", release.InstallCommand)
	}
	switch args[0] {
	case "firecracker", "kernel":
		return nil
	case "gvisor":
		return fmt.Errorf("%s is built in and needs no installing", args[0])
	case "qemu":
		return fmt.Errorf("%s comes from your distribution; on Debian and Ubuntu, run: sudo apt install qemu-system-x86", args[0])
	}
	return fmt.Errorf("there is no engine %q; what can be installed is firecracker, or kernel", args[0])
}
