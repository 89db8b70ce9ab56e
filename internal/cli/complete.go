package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/client"
)

// completionLimit keeps a slow server from freezing the user's shell.
const completionLimit = 3 * time.Second

// A choice is something that an argument may name.
type choice struct{ id, name, details string }

// A chooser lists the choices for an argument, given those before it.
type chooser func(ctx context.Context, c *client.Client, args []string) []choice

func sandboxChoices(ctx context.Context, c *client.Client, _ []string) (choices []choice) {
	sandboxes, _, _ := c.List(ctx, client.ListOptions{})
	for _, s := range sandboxes {
		choices = append(choices, choice{s.ID, s.Name, string(s.Status)})
	}
	return choices
}

func snapshotChoices(ctx context.Context, c *client.Client, _ []string) (choices []choice) {
	snapshots, _, _ := c.Snapshots(ctx, client.SnapshotOptions{})
	for _, s := range snapshots {
		choices = append(choices, choice{s.ID, snapshotName(s), "snapshot, " + ago(s.CreatedAt.Time)})
	}
	return choices
}

func eitherChoices(ctx context.Context, c *client.Client, args []string) []choice {
	return append(sandboxChoices(ctx, c, args), snapshotChoices(ctx, c, args)...)
}

// completeArgs completes each argument from the chooser at its position.
func completeArgs(choosers ...chooser) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= len(choosers) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return completeAll(choosers[len(args)])(cmd, args, typed)
	}
}

// completeAll completes any number of arguments, or a flag, from one chooser.
func completeAll(choose chooser) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) (words []string, _ cobra.ShellCompDirective) {
		c, _, err := locate(cmd)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), completionLimit)
		defer cancel()
		choices := choose(ctx, c, args)
		named := map[string]int{}
		for _, choice := range choices {
			named[choice.name]++
		}
		for _, choice := range choices {
			word, details := choice.name, choice.details
			if named[word] > 1 || !plainWord(word) || !strings.HasPrefix(word, typed) {
				word, details = choice.id, cmp.Or(choice.name, details)
			}
			if strings.HasPrefix(word, typed) && plainWord(word) && !slices.Contains(args, word) {
				words = append(words, word+"\t"+escape(details))
			}
		}
		return words, cobra.ShellCompDirectiveNoFileComp
	}
}

// plainWord reports whether a shell takes s as it is. Completion scripts expand
// what they are offered, so any other name is completed by its id.
func plainWord(s string) bool {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
	return s != "" && s[0] != '-' && strings.Trim(s, plain) == ""
}

// completeFlag offers fixed values for a flag.
func completeFlag(cmd *cobra.Command, flag string, values ...string) {
	_ = cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
}
