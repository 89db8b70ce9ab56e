package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/api"
)

// deleted is the status of what is gone.
const deleted = "deleted"

func treeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "tree [SANDBOX|SNAPSHOT]",
		Short: "Show which sandboxes and snapshots came from which",
		Long:  "Show which sandboxes and snapshots came from which: all of them, or the family of one.\nA deleted one is shown while it has a descendant.",
		Example: `  torpor tree
  torpor tree dev`,
		Args: takes("[SANDBOX]"), ValidArgsFunction: completeArgs(eitherChoices),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := Connect(cmd)
			if err != nil {
				return err
			}
			lineage, err := c.Lineage(cmd.Context())
			if err != nil {
				return err
			}
			f := newForest(lineage)
			roots := f.children[""]
			if len(args) == 1 {
				member, err := findInLineage(lineage, "", args[0])
				if err != nil {
					return err
				}
				roots = []api.LineageEntry{f.root(member)}
			}
			shown, rows := []api.LineageEntry{}, [][]string{{"NAME", "ID", "TYPE", "STATUS", "CREATED"}}
			for _, root := range roots {
				f.walk(root, "", "", func(entry api.LineageEntry, branch string) {
					shown = append(shown, entry)
					rows = append(rows, []string{branch + cmp.Or(entry.Name, "-"), shortID(entry.ID), entry.Type, entry.Status, ago(entry.CreatedAt.Time)})
				})
			}
			return Print(cmd, shown, func() { printTable(cmd, rows) })
		},
	}
}

// forest is a lineage, linked. The roots are the children of "".
type forest struct {
	byID     map[string]api.LineageEntry
	children map[string][]api.LineageEntry
}

func newForest(lineage []api.LineageEntry) forest {
	f := forest{byID: map[string]api.LineageEntry{}, children: map[string][]api.LineageEntry{}}
	for _, entry := range lineage {
		f.byID[entry.ID] = entry
	}
	for _, entry := range lineage {
		parent := f.byID[entry.ParentID].ID
		f.children[parent] = append(f.children[parent], entry)
	}
	return f
}

func (f forest) root(entry api.LineageEntry) api.LineageEntry {
	for parent, ok := entry, true; ok; parent, ok = f.byID[parent.ParentID] {
		entry = parent
	}
	return entry
}

// walk visits parents first, each with the lines that lead to it.
func (f forest) walk(entry api.LineageEntry, branch, indent string, visit func(entry api.LineageEntry, branch string)) {
	visit(entry, branch)
	children := f.children[entry.ID]
	for i, child := range children {
		if i < len(children)-1 {
			f.walk(child, indent+"├─ ", indent+"│  ", visit)
		} else {
			f.walk(child, indent+"└─ ", indent+"   ", visit)
		}
	}
}

// findInLineage finds an entry of that type, or with "" of either. It may be a
// deleted one, if no living one matches.
func findInLineage(lineage []api.LineageEntry, kind, ref string) (api.LineageEntry, error) {
	matching := func(match func(api.LineageEntry) bool) []api.LineageEntry {
		found := slices.DeleteFunc(slices.Clone(lineage), func(e api.LineageEntry) bool { return (kind != "" && e.Type != kind) || !match(e) })
		if living := slices.DeleteFunc(slices.Clone(found), func(e api.LineageEntry) bool { return e.Status == deleted }); len(living) > 0 {
			return living
		}
		return found
	}
	return finder[api.LineageEntry]{
		kind: cmp.Or(kind, "sandbox or snapshot"), listCommand: "torpor tree",
		list: func(name, query string) ([]api.LineageEntry, int, error) {
			found := matching(func(e api.LineageEntry) bool {
				return (name != "" && e.Name == name) || (query != "" && strings.HasPrefix(e.ID, query))
			})
			return found, len(found), nil
		},
		describe: func(e api.LineageEntry) (string, string) {
			return e.ID, fmt.Sprintf("%s  %s, %s", e.Name, e.Type, e.Status)
		},
	}.find(ref)
}
