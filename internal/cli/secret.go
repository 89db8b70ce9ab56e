package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

func init() { register(groupNetwork, networkCommand, secretCommand, previewCommand) }

// parentOf is a command that only has others beneath it.
func parentOf(cmd *cobra.Command, children ...*cobra.Command) *cobra.Command {
	cmd.Args, cmd.RunE, cmd.SuggestionsMinimumDistance = cobra.ArbitraryArgs, needSubcommand, 2
	cmd.AddCommand(children...)
	return cmd
}

func secretCommand() *cobra.Command {
	return parentOf(&cobra.Command{
		Use: "secret", Aliases: []string{"secrets"},
		Short: "Let sandboxes use API keys that they cannot read",
		Long: "Let sandboxes use API keys that they cannot read. A sandbox gets a stand-in in a variable,\n" +
			"and the server puts the real value in its place in HTTPS requests to the secret's hosts.",
		Example: `  torpor secret create openai --from-env OPENAI_API_KEY
  torpor create dev --secret OPENAI_API_KEY=openai
  torpor secret audit openai`,
	}, secretCreateCommand(), secretLsCommand(), secretShowCommand(), secretRotateCommand(), secretRmCommand(),
		secretAttachCommand(), secretDetachCommand(), secretAuditCommand(), providersCommand())
}

func secretChoices(ctx context.Context, c *client.Client, _ []string) (choices []choice) {
	secrets, _, _ := c.Secrets(ctx, client.Page{})
	for _, s := range secrets {
		choices = append(choices, choice{s.Name, s.Name, strings.Join(s.Hosts, ",")})
	}
	return choices
}

func providerChoices(ctx context.Context, c *client.Client, _ []string) (choices []choice) {
	providers, _ := c.Providers(ctx)
	for _, p := range providers {
		choices = append(choices, choice{p.Name, p.Name, p.Display})
	}
	return choices
}

func lastUsed(s api.Secret) string {
	if s.LastUsedAt.IsZero() {
		return "never"
	}
	return ago(s.LastUsedAt.Time)
}

func secretLsCommand() *cobra.Command {
	var quiet bool
	cmd := &cobra.Command{
		Use: "ls", Aliases: []string{"list"},
		Short: "List secrets, without their values", Example: "  torpor secret ls",
		Args: takes(), ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			c, err := Connect(cmd)
			if err != nil {
				return err
			}
			secrets, _, err := c.Secrets(cmd.Context(), client.Page{})
			if err != nil {
				return err
			}
			rows := [][]string{{"NAME", "PROVIDER", "AUTH", "UPDATED", "USED", "HOSTS"}}
			for _, s := range secrets {
				rows = append(rows, []string{s.Name, cmp.Or(s.ProviderShortcut, "-"), s.AuthType, ago(s.UpdatedAt.Time), lastUsed(s), clip(strings.Join(s.Hosts, ","))})
			}
			return Print(cmd, secrets, func() {
				if !quiet {
					printTable(cmd, rows)
					return
				}
				for _, s := range secrets {
					fmt.Fprintln(cmd.OutOrStdout(), escape(s.Name))
				}
			})
		},
	}
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print names alone")
	return cmd
}

func secretShowCommand() *cobra.Command {
	return &cobra.Command{
		Use: "inspect NAME", Aliases: []string{"show"},
		Short:   "Print a secret and the sandboxes that have it, as JSON and without its value",
		Example: "  torpor secret inspect openai | jq .sandboxes",
		Args:    takes("NAME"), ValidArgsFunction: completeArgs(secretChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := Connect(cmd)
			if err != nil {
				return err
			}
			var out struct {
				api.Secret
				Sandboxes []api.SecretHolder `json:"sandboxes"`
			}
			if out.Secret, err = c.GetSecret(cmd.Context(), args[0]); err != nil {
				return err
			}
			if out.Sandboxes, err = c.SecretHolders(cmd.Context(), args[0]); err != nil {
				return err
			}
			return printJSON(cmd, out)
		},
	}
}

func secretRmCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use: "rm NAME...", Aliases: []string{"delete", "revoke"}, SuggestFor: []string{"remove"},
		Short: "Delete secrets, which revokes them in every sandbox", Example: "  torpor secret rm openai",
		Args: takes("NAME..."), ValidArgsFunction: completeAll(secretChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := Connect(cmd)
			if err != nil {
				return err
			}
			b := batch[api.Secret]{cmd: cmd}
			for i, name := range args {
				if secret, err := c.GetSecret(cmd.Context(), name); err != nil && (!force || client.Code(err) != "not_found") {
					b.fail(about(name, err))
				} else if err == nil && !slices.Contains(args[:i], name) {
					b.targets = append(b.targets, secret)
				}
			}
			return b.each(func(s api.Secret) (api.Secret, error) {
				if err := c.DeleteSecret(cmd.Context(), s.Name); err != nil && client.Code(err) != "not_found" {
					return s, about(s.Name, err)
				}
				tell(cmd, "Deleted %s. To see how it was used: torpor secret audit %s", s.Name, s.ID)
				return s, nil
			})
		},
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "do not fail for a secret that does not exist")
	return cmd
}

// secretPairs is a repeatable VARIABLE=SECRET flag. A name alone is both.
type secretPairs pairs

func (p *secretPairs) Type() string { return "VARIABLE=SECRET" }

func (p *secretPairs) String() string { return "" }

func (p *secretPairs) Set(text string) error {
	if text = strings.TrimSpace(text); !strings.Contains(text, "=") {
		text += "=" + text
	}
	return (*pairs)(p).Set(text)
}

func secretAttachCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "attach SANDBOX VARIABLE=SECRET...",
		Short: "Give a sandbox's new commands a stand-in for a secret",
		Long: "Give a sandbox a stand-in for a secret, without waking it. Commands that start afterwards find it\n" +
			"in the variable. A name alone is both the variable's and the secret's.",
		Example: "  torpor secret attach dev OPENAI_API_KEY=openai GH_TOKEN=github",
		Args:    takes("SANDBOX", "VARIABLE=SECRET..."), ValidArgsFunction: completeArgs(sandboxChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			var wanted secretPairs
			for _, arg := range args[1:] {
				if err := wanted.Set(arg); err != nil {
					return usageError(cmd, "%v", err)
				}
			}
			c, sandbox, err := connectTo(cmd, args[0])
			if err != nil {
				return err
			}
			b := batch[api.Binding]{cmd: cmd}
			for _, key := range slices.Sorted(maps.Keys(wanted)) {
				b.targets = append(b.targets, api.Binding{EnvKey: key, SecretName: wanted[key]})
			}
			return b.each(func(binding api.Binding) (api.Binding, error) {
				err := c.Sandbox(sandbox.ID).AttachSecret(cmd.Context(), binding.EnvKey, binding.SecretName)
				if err == nil {
					tell(cmd, "New commands in %s have %s in %s", sandbox.Name, binding.SecretName, binding.EnvKey)
				}
				return binding, err
			})
		},
	}
}

func secretDetachCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "detach SANDBOX VARIABLE...",
		Short:   "Take a secret from a sandbox, running commands included",
		Example: "  torpor secret detach dev OPENAI_API_KEY",
		Args:    takes("SANDBOX", "VARIABLE..."), ValidArgsFunction: completeArgs(sandboxChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, sandbox, err := connectTo(cmd, args[0])
			if err != nil {
				return err
			}
			b := batch[string]{cmd: cmd, targets: args[1:]}
			return b.each(func(key string) (string, error) {
				err := c.Sandbox(sandbox.ID).DetachSecret(cmd.Context(), key)
				if err == nil {
					tell(cmd, "Detached %s from %s", key, sandbox.Name)
				}
				return key, err
			})
		},
	}
}

func secretAuditCommand() *cobra.Command {
	var opts client.AuditOptions
	var count int
	cmd := &cobra.Command{
		Use: "audit NAME", SuggestFor: []string{"log"},
		Short:   "Print the latest requests that used a secret, or were refused it",
		Long:    "Print the latest requests that used a secret or were refused it, oldest first.\nA deleted secret is named by its id.",
		Example: "  torpor secret audit openai --status errors",
		Args:    takes("NAME"), ValidArgsFunction: completeArgs(secretChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			if count < 1 {
				return usageError(cmd, "--count must be at least 1")
			}
			c, err := Connect(cmd)
			if err != nil {
				return err
			}
			events := []api.AuditEvent{}
			for more := true; more && len(events) < count; {
				opts.Limit = min(count-len(events), logPage)
				page, err := c.SecretAudit(cmd.Context(), args[0], opts)
				if err != nil {
					return err
				}
				if events, more = append(events, page...), len(page) == opts.Limit; more {
					opts.Before = page[len(page)-1].ID
				}
			}
			slices.Reverse(events)
			rows := [][]string{{"TIME", "SANDBOX", "STATUS", "ERROR", "REQUEST"}}
			for _, e := range events {
				rows = append(rows, []string{
					clock(e.TS), cmp.Or(e.SandboxName, shortID(e.SandboxID)), strconv.Itoa(e.Status), cmp.Or(e.ErrorCode, "-"), e.Method + " " + e.Host + e.Path,
				})
			}
			return Print(cmd, events, func() { printTable(cmd, rows) })
		},
	}
	cmd.Flags().IntVarP(&count, "count", "n", 50, "how many")
	cmd.Flags().StringVar(&opts.Status, "status", "", "only this `class`: 2xx, 3xx, 4xx, 5xx or errors")
	completeFlag(cmd, "status", "2xx", "3xx", "4xx", "5xx", "errors")
	return cmd
}

func providersCommand() *cobra.Command {
	return &cobra.Command{
		Use: "providers", Short: "List the services whose hosts and auth are built in", Example: "  torpor secret providers",
		Args: takes(), ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			c, err := Connect(cmd)
			if err != nil {
				return err
			}
			providers, err := c.Providers(cmd.Context())
			if err != nil {
				return err
			}
			rows := [][]string{{"NAME", "AUTH", "STAND-IN", "HOSTS"}}
			for _, p := range providers {
				rows = append(rows, []string{p.Name, cmp.Or(p.AuthConfig.Header, p.AuthType), p.TokenShape, strings.Join(p.Hosts, ",")})
			}
			return Print(cmd, providers, func() { printTable(cmd, rows) })
		},
	}
}
