package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/torpor-sandbox/torpor/internal/cli"
	"github.com/torpor-sandbox/torpor/internal/doctor"
	"github.com/torpor-sandbox/torpor/internal/engine/firecracker/release"
	"github.com/torpor-sandbox/torpor/internal/gateway"
	"github.com/torpor-sandbox/torpor/internal/server"
)

const envFirecrackerMirror = "TORPOR_FIRECRACKER_MIRROR"

func engineCommand() *cobra.Command {
	install := &cobra.Command{
		Use:   "install",
		Short: "Install Firecracker, or the kernel that microVMs boot",
		Args:  cobra.ArbitraryArgs,
		RunE:  func(_ *cobra.Command, args []string) error { return notInstallable(strings.Join(args, " ")) },
	}
	install.AddCommand(installFirecrackerCommand(), installKernelCommand())
	cmd := &cobra.Command{
		Use:   "engine",
		Short: "Install what microVMs need on this host",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(install)
	return cmd
}

func notInstallable(name string) error {
	switch name {
	case "":
		return fmt.Errorf("say what to install, firecracker or kernel, as in: %s", release.InstallCommand)
	case "gvisor":
		return fmt.Errorf("%s is built in and needs no installing", name)
	case "qemu":
		return fmt.Errorf("%s comes from your distribution; on Debian and Ubuntu, run: sudo apt install qemu-system-x86", name)
	}
	return fmt.Errorf("cannot install %q; choose firecracker or kernel", name)
}

func installFirecrackerCommand() *cobra.Command {
	var cache, mirror string
	cmd := &cobra.Command{
		Use:   "firecracker",
		Short: "Install Firecracker " + release.Pinned + " and its jailer",
		Long: "Download the official release of Firecracker " + release.Pinned + ", check it against the checksum published beside it,\n" +
			"and install it in the cache directory, where a server finds it at its next start.\n\n" +
			"A mirror holds the release's archive and checksum file under URL/" + release.Pinned + "/, and is trusted for both.",
		Example: "  sudo torpor engine install firecracker",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := untilInterrupted(cmd)
			defer stop()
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
	serverFlags(cmd, &cache)
	cmd.Flags().StringVar(&mirror, "mirror", "", "`URL` to download from in place of Firecracker's releases on GitHub (or "+envFirecrackerMirror+")")
	return cmd
}

func installKernelCommand() *cobra.Command {
	var cfg server.Config
	var update bool
	var allowPrivate, resolve []string
	cmd := &cobra.Command{
		Use:   "kernel",
		Short: "Get Debian's cloud kernel now, or update it",
		Long: "Get the kernel that microVMs boot, which a server otherwise does when it first needs it. It needs root.\n\n" +
			"A sandbox downloads it with apt, so a mirror at a private address needs --allow-private.",
		Example: "  sudo torpor engine install kernel --update",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if cfg.Gateway, err = gateway.ParseConfig(allowPrivate, resolve); err != nil {
				return err
			}
			if err := doctor.Blocker(); err != nil {
				return err
			}
			ctx, stop := untilInterrupted(cmd)
			defer stop()
			cfg.Out = cmd.ErrOrStderr()
			pack, err := server.InstallKernel(ctx, cfg, update)
			if err != nil {
				return err
			}
			return cli.Print(cmd, map[string]any{"directory": pack}, func() {
				fmt.Fprintf(cmd.OutOrStdout(), "The kernel is in %s.\n", pack)
			})
		},
	}
	serverFlags(cmd, &cfg.Cache, func(flags *pflag.FlagSet) {
		flags.StringSliceVar(&allowPrivate, "allow-private", nil, "let the download reach this private `CIDR` (repeatable)")
		flags.StringSliceVar(&resolve, "resolve", nil, "let the download reach `NAME=IP` by that name (repeatable)")
	})
	cmd.Flags().BoolVar(&update, "update", false, "get the newest one even if the cache has a kernel")
	return cmd
}
