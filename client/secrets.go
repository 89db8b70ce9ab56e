package client

import (
	"context"
	"net/http"

	"github.com/torpor-sandbox/torpor/api"
)

// Providers lists the services whose hosts and auth are built in.
func (c *Client) Providers(ctx context.Context) ([]api.Provider, error) {
	return fetch[[]api.Provider](ctx, c, call{method: http.MethodGet, path: "/providers"})
}

// CreateSecret stores a secret. No call returns its value.
func (c *Client) CreateSecret(ctx context.Context, req api.SecretRequest) (api.Secret, error) {
	return fetch[api.Secret](ctx, c, call{method: http.MethodPost, path: "/secrets", json: req})
}

// Secrets returns a page of secrets, by name, and how many there are.
func (c *Client) Secrets(ctx context.Context, page Page) (_ []api.Secret, total int, _ error) {
	return fetchPage[[]api.Secret](ctx, c, call{method: http.MethodGet, path: "/secrets", query: params("limit", page.Limit, "offset", page.Offset)})
}

func secretPath(name string) string { return "/secrets" + segment(name) }

// GetSecret returns a secret.
func (c *Client) GetSecret(ctx context.Context, name string) (api.Secret, error) {
	return fetch[api.Secret](ctx, c, call{method: http.MethodGet, path: secretPath(name)})
}

// RotateSecret gives a secret a new value, from the next request on. Stand-ins stay.
func (c *Client) RotateSecret(ctx context.Context, name, value string) (api.Secret, error) {
	return fetch[api.Secret](ctx, c, call{method: http.MethodPatch, path: secretPath(name), json: api.RotateRequest{Value: value}})
}

// DeleteSecret deletes a secret, which revokes it in every sandbox.
func (c *Client) DeleteSecret(ctx context.Context, name string) error {
	return c.do(ctx, call{method: http.MethodDelete, path: secretPath(name)})
}

// SecretHolders lists the sandboxes that a secret is attached to.
func (c *Client) SecretHolders(ctx context.Context, name string) ([]api.SecretHolder, error) {
	return fetch[[]api.SecretHolder](ctx, c, call{method: http.MethodGet, path: secretPath(name) + "/sandboxes"})
}

// AuditOptions select requests. Zero fields match everything.
type AuditOptions struct {
	// Limit is at most 200. Zero means 50.
	Limit int
	// Before is the ID of the last event of the previous page.
	Before int64
	// Status is "2xx", "3xx", "4xx", "5xx" or "errors".
	Status string
}

// SecretAudit returns the requests that used a secret or were refused it, newest
// first. A deleted secret is found by its id.
func (c *Client) SecretAudit(ctx context.Context, nameOrID string, opts AuditOptions) ([]api.AuditEvent, error) {
	query := params("limit", opts.Limit, "before", opts.Before, "status", opts.Status)
	return fetch[[]api.AuditEvent](ctx, c, call{method: http.MethodGet, path: secretPath(nameOrID) + "/audit", query: query})
}

// AttachSecret gives later commands a stand-in for a secret, in the variable envKey.
func (s *Sandbox) AttachSecret(ctx context.Context, envKey, secretName string) error {
	return s.client.do(ctx, call{method: http.MethodPost, path: s.path("/secrets"), json: api.Binding{EnvKey: envKey, SecretName: secretName}})
}

// DetachSecret takes away the secret in the variable envKey, from the next request on.
func (s *Sandbox) DetachSecret(ctx context.Context, envKey string) error {
	return s.client.do(ctx, call{method: http.MethodDelete, path: s.path("/secrets" + segment(envKey))})
}
