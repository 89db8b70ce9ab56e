package cli

import (
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

// previewCommand is "preview publish" with the other commands beneath it.
func previewCommand() *cobra.Command {
	cmd := previewPublishCommand()
	cmd.Use, cmd.Short, cmd.Aliases = "preview SANDBOX PORT", "Give a sandbox's port a URL; or list, protect and remove such URLs", []string{"previews"}
	cmd.SuggestFor, cmd.SuggestionsMinimumDistance = []string{"expose", "publish", "port", "url"}, 2
	cmd.Example = `  torpor preview dev 3000
  torpor preview dev 3000 --private --expires 1h
  torpor preview ls dev
  torpor preview rm dev 3000`
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) > 1 && len(cmd.SuggestionsFor(args[0])) > 0 {
			if _, err := strconv.Atoi(args[1]); err != nil {
				return unknownCommand(cmd, args[0])
			}
		}
		return takes("SANDBOX", "PORT")(cmd, args)
	}
	cmd.AddCommand(previewPublishCommand(), previewLsCommand(), previewTokenCommand(false), previewTokenCommand(true), previewRmCommand())
	return cmd
}

// connectToPort reads the arguments SANDBOX PORT.
func connectToPort(cmd *cobra.Command, args []string) (*client.Sandbox, int, error) {
	port, err := strconv.Atoi(args[1])
	if err != nil {
		return nil, 0, usageError(cmd, "PORT must be a number, not %q", args[1])
	}
	c, sandbox, err := connectTo(cmd, args[0])
	if err != nil {
		return nil, 0, err
	}
	return c.Sandbox(sandbox.ID), port, nil
}

func addExpires(cmd *cobra.Command) *timer {
	expires := timer(api.SetTimer(24 * 3600))
	cmd.Flags().Var(&expires, "expires", "how long a private port's link works: up to 7d, or off for as long as it is not rotated")
	cmd.Flags().Lookup("expires").DefValue = "1d"
	return &expires
}

func printLink(cmd *cobra.Command, token api.PreviewToken) error {
	if token.Access == api.AccessPublic {
		warn(cmd, "port %d is public, so it opens without this token; to change that, publish it with --private", token.Port)
	}
	return Print(cmd, token, func() {
		if fmt.Fprintln(cmd.OutOrStdout(), escape(token.SignedURL)); !token.ExpiresAt.IsZero() {
			tell(cmd, "This link works until %s.", clock(token.ExpiresAt))
		}
	})
}

func previewPublishCommand() *cobra.Command {
	var private, public bool
	cmd := &cobra.Command{
		Use:   "publish SANDBOX PORT",
		Short: "Publish a port and print its URL",
		Long: "Publish a port, and print its URL; for a private one, a link with a token. A request there wakes the sandbox.\n" +
			"With neither --public nor --private, a port keeps its access, or gets the sandbox's --preview-access.",
		Example: "  torpor preview publish dev 3000 --private",
		Args:    takes("SANDBOX", "PORT"), ValidArgsFunction: completeArgs(sandboxChoices),
	}
	expires := addExpires(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var access api.Access
		switch {
		case public && private:
			return usageError(cmd, "give --public or --private, not both")
		case cmd.Flags().Changed("expires") && !private:
			return usageError(cmd, "only a private port's link expires; add --private")
		case public:
			access = api.AccessPublic
		case private:
			access = api.AccessPrivate
		}
		sandbox, number, err := connectToPort(cmd, args)
		if err != nil {
			return err
		}
		port, err := sandbox.Publish(cmd.Context(), number, access)
		if err != nil {
			return err
		}
		if port.Access == api.AccessPublic {
			return Print(cmd, port, func() {
				fmt.Fprintln(cmd.OutOrStdout(), escape(port.URL))
				tell(cmd, "Anyone who has this URL and can reach the server can open it.")
			})
		}
		token, err := sandbox.PreviewToken(cmd.Context(), number, api.TokenRequest{ExpiresInSeconds: expires.Seconds})
		if err != nil {
			return err
		}
		return printLink(cmd, token)
	}
	cmd.Flags().BoolVar(&private, "private", false, "open it only to a link with a token")
	cmd.Flags().BoolVar(&public, "public", false, "open it to anyone who has the URL")
	return cmd
}

func previewTokenCommand(rotate bool) *cobra.Command {
	cmd := &cobra.Command{
		Use: "token SANDBOX PORT", Aliases: []string{"link"},
		Short:   "Print another link to a private port",
		Long:    "Print another link to a private port. --json gives the token, and the header that a program sends it in.",
		Example: "  torpor preview token dev 3000 --expires 10m",
		Args:    takes("SANDBOX", "PORT"), ValidArgsFunction: completeArgs(sandboxChoices),
	}
	issue := (*client.Sandbox).PreviewToken
	if rotate {
		cmd.Use, cmd.Aliases, cmd.Example = "rotate SANDBOX PORT", nil, "  torpor preview rotate dev 3000"
		cmd.Short, cmd.Long = "Void a port's links, and print a new one", "Void a port's links, tokens and cookies, and print a new link."
		issue = (*client.Sandbox).RotatePreviewToken
	}
	expires := addExpires(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		sandbox, port, err := connectToPort(cmd, args)
		if err != nil {
			return err
		}
		token, err := issue(sandbox, cmd.Context(), port, api.TokenRequest{ExpiresInSeconds: expires.Seconds})
		if err != nil {
			return err
		}
		return printLink(cmd, token)
	}
	return cmd
}

func previewLsCommand() *cobra.Command {
	return &cobra.Command{
		Use: "ls SANDBOX", Aliases: []string{"list"},
		Short: "List a sandbox's published ports", Example: "  torpor preview ls dev",
		Args: takes("SANDBOX"), ValidArgsFunction: completeArgs(sandboxChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, sandbox, err := connectTo(cmd, args[0])
			if err != nil {
				return err
			}
			previews, err := c.Sandbox(sandbox.ID).Previews(cmd.Context())
			if err != nil {
				return err
			}
			rows := [][]string{{"PORT", "ACCESS", "URL"}}
			for _, p := range previews.Ports {
				rows = append(rows, []string{strconv.Itoa(p.Port), string(p.Access), p.URL})
			}
			return Print(cmd, previews.Ports, func() { printTable(cmd, rows) })
		},
	}
}

func previewRmCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rm SANDBOX PORT", Aliases: []string{"unpublish", "delete"}, SuggestFor: []string{"remove", "close"},
		Short: "Stop publishing a port, and void its links", Example: "  torpor preview rm dev 3000",
		Args: takes("SANDBOX", "PORT"), ValidArgsFunction: completeArgs(sandboxChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			sandbox, port, err := connectToPort(cmd, args)
			if err != nil {
				return err
			}
			if err := sandbox.Unpublish(cmd.Context(), port); err != nil {
				return err
			}
			return Print(cmd, struct{}{}, func() { tell(cmd, "Port %d is not published", port) })
		},
	}
}
