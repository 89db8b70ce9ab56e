package client

import (
	"context"
	"net/http"

	"github.com/torpor-sandbox/torpor/api"
)

// DiffOptions shape a diff. The zero value lists changes anywhere, without patches.
type DiffOptions struct {
	// Paths are absolute. If there are any, only what is at or under one is compared.
	Paths []string
	// Exclude holds patterns such as node_modules, *.pyc or /var/log.
	Exclude []string
	// Patch asks for unified patches of text files.
	Patch bool
	// Limit is the most changes to list. Zero means 10,000.
	Limit int
}

// Diff lists how the files of one sandbox or snapshot, to, differ from those of
// another. It wakes neither. Check the result's Truncated.
func (c *Client) Diff(ctx context.Context, from, to string, opts DiffOptions) (api.Diff, error) {
	query := params("from", from, "to", to, "patch", opts.Patch, "limit", opts.Limit)
	query["path"], query["exclude"] = opts.Paths, opts.Exclude
	return fetch[api.Diff](ctx, c, call{method: http.MethodGet, path: "/diff", query: query})
}
