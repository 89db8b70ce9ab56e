package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

const (
	// minPrefix keeps a mistyped short name, such as "db", from matching an id.
	minPrefix = 4
	idLength  = 36
	// maxCandidates bounds the list in an error.
	maxCandidates = 20
)

// errNoMatch is in the chain of an error for a name or id that matches nothing.
var errNoMatch = errors.New("there is no")

// errAmbiguous is in the chain of an error for one that matches several things.
var errAmbiguous = errors.New("is ambiguous")

// A finder looks up one kind of thing by what a user typed: a whole id, or else
// a name, or else the start of an id.
type finder[T any] struct {
	// kind names the thing, and listCommand lists them.
	kind, listCommand string
	// get may be nil.
	get      func(id string) (T, error)
	list     func(name, query string) ([]T, int, error)
	describe func(T) (id, details string)
}

func (f finder[T]) find(ref string) (found T, err error) {
	if strings.TrimSpace(ref) == "" {
		return found, fmt.Errorf("the %s's name is empty", f.kind)
	}
	if f.get != nil && len(ref) >= idLength {
		found, err = f.get(ref)
		if code := client.Code(err); code != "not_found" && code != "bad_request" {
			return found, err
		}
	}
	matches, _, err := f.list(ref, "")
	if err == nil && len(matches) == 0 && len(ref) >= minPrefix {
		matches, _, err = f.list("", ref)
		matches = slices.DeleteFunc(matches, func(match T) bool {
			id, _ := f.describe(match)
			return !strings.HasPrefix(id, ref)
		})
	}
	if err != nil {
		return found, err
	}
	switch len(matches) {
	case 0:
		return found, fmt.Errorf("%w %s %q; see '%s'", errNoMatch, f.kind, ref, f.listCommand)
	case 1:
		return matches[0], nil
	}
	return found, fmt.Errorf("%s %q %w; use one of these ids:%s", f.kind, ref, errAmbiguous, f.candidates(matches))
}

func (f finder[T]) candidates(matches []T) string {
	var list strings.Builder
	for _, match := range matches[:min(len(matches), maxCandidates)] {
		id, details := f.describe(match)
		fmt.Fprintf(&list, "\n  %s  %s", id, escape(details))
	}
	if more := len(matches) - maxCandidates; more > 0 {
		fmt.Fprintf(&list, "\n  and %d more", more)
	}
	return list.String()
}

// findSandbox returns the one sandbox that a name, id or start of an id means.
func findSandbox(ctx context.Context, c *client.Client, ref string) (api.Sandbox, error) {
	return sandboxFinder(ctx, c).find(ref)
}

func sandboxFinder(ctx context.Context, c *client.Client) finder[api.Sandbox] {
	return finder[api.Sandbox]{
		kind: "sandbox", listCommand: "torpor ls",
		get: func(id string) (api.Sandbox, error) { return c.Sandbox(id).Get(ctx) },
		list: func(name, query string) ([]api.Sandbox, int, error) {
			return c.List(ctx, client.ListOptions{Name: name, Query: query})
		},
		describe: func(s api.Sandbox) (string, string) {
			return s.ID, fmt.Sprintf("%s  %s, created %s", s.Name, s.Status, ago(s.CreatedAt.Time))
		},
	}
}

// findSnapshot returns the one snapshot that a name, id or start of an id means.
func findSnapshot(ctx context.Context, c *client.Client, ref string) (api.Snapshot, error) {
	return snapshotFinder(ctx, c).find(ref)
}

func snapshotFinder(ctx context.Context, c *client.Client) finder[api.Snapshot] {
	return finder[api.Snapshot]{
		kind: "snapshot", listCommand: "torpor snapshot ls",
		get: func(id string) (api.Snapshot, error) { return c.GetSnapshot(ctx, id) },
		list: func(name, query string) ([]api.Snapshot, int, error) {
			return c.Snapshots(ctx, client.SnapshotOptions{Name: name, Query: query})
		},
		describe: func(s api.Snapshot) (string, string) {
			return s.ID, fmt.Sprintf("%s  of sandbox %s, taken %s", snapshotName(s), shortID(s.SandboxID), ago(s.CreatedAt.Time))
		},
	}
}

// snapshotName returns "" for a snapshot that has none.
func snapshotName(s api.Snapshot) string {
	if s.Name == nil {
		return ""
	}
	return *s.Name
}

// findEither returns the sandbox or the snapshot that ref means, and nil for the other.
func findEither(ctx context.Context, c *client.Client, ref string) (*api.Sandbox, *api.Snapshot, error) {
	sandbox, err := findSandbox(ctx, c, ref)
	if err != nil && !errors.Is(err, errNoMatch) {
		return nil, nil, err
	}
	isSandbox := err == nil
	snapshot, err := findSnapshot(ctx, c, ref)
	switch {
	case err != nil && !errors.Is(err, errNoMatch):
		return nil, nil, err
	case err == nil && isSandbox:
		return nil, nil, fmt.Errorf("%q %w; use one of these ids:\n  %s  the sandbox\n  %s  the snapshot", ref, errAmbiguous, sandbox.ID, snapshot.ID)
	case err == nil:
		return nil, &snapshot, nil
	case isSandbox:
		return &sandbox, nil, nil
	}
	return nil, nil, fmt.Errorf("%w sandbox or snapshot %q; see 'torpor tree'", errNoMatch, ref)
}
