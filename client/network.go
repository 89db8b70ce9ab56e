package client

import (
	"context"
	"net/http"
	"time"

	"github.com/torpor-sandbox/torpor/api"
)

// SetNetwork replaces the sandbox's rules without waking it, and returns them in
// their canonical spelling. Connections that they forbid are closed.
func (s *Sandbox) SetNetwork(ctx context.Context, rules api.Network) (api.Network, error) {
	return fetch[api.Network](ctx, s.client, call{method: http.MethodPut, path: s.path("/network/rules"), json: rules})
}

// NetworkLogOptions select events. Zero fields match everything.
type NetworkLogOptions struct {
	// Limit is at most 200. Zero means 50.
	Limit int
	// Before is the previous page's NextCursor, or an RFC 3339 time.
	Before string
	Since  time.Time
	// Verdict leaves out the requests that used a secret, which have none.
	Verdict api.Verdict
}

// NetworkLog returns a page of the sandbox's connections, newest first, without waking it.
func (s *Sandbox) NetworkLog(ctx context.Context, opts NetworkLogOptions) (api.NetworkLog, error) {
	query := params("limit", opts.Limit, "before", opts.Before, "verdict", string(opts.Verdict))
	if !opts.Since.IsZero() {
		query.Set("since", opts.Since.UTC().Format(time.RFC3339Nano))
	}
	return fetch[api.NetworkLog](ctx, s.client, call{method: http.MethodGet, path: s.path("/network"), query: query})
}
