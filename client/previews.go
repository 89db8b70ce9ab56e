package client

import (
	"context"
	"net/http"
	"strconv"

	"github.com/torpor-sandbox/torpor/api"
)

func (s *Sandbox) portPath(port int) string { return s.path("/preview-ports/" + strconv.Itoa(port)) }

// Previews lists the sandbox's published ports. No call about previews wakes it.
func (s *Sandbox) Previews(ctx context.Context) (api.PreviewPorts, error) {
	return fetch[api.PreviewPorts](ctx, s.client, call{method: http.MethodGet, path: s.path("/preview-ports")})
}

// Publish gives a port a URL, or changes its access. With access empty, a
// published port keeps its own and a new one gets the sandbox's PreviewAccess.
func (s *Sandbox) Publish(ctx context.Context, port int, access api.Access) (api.PreviewPort, error) {
	return fetch[api.PreviewPort](ctx, s.client, call{method: http.MethodPost, path: s.path("/preview-ports"), json: api.PublishRequest{Port: port, Access: access}})
}

// Unpublish closes a port, if it is published, and voids its tokens.
func (s *Sandbox) Unpublish(ctx context.Context, port int) error {
	return s.client.do(ctx, call{method: http.MethodDelete, path: s.portPath(port)})
}

// PreviewToken makes a token that opens one published port.
func (s *Sandbox) PreviewToken(ctx context.Context, port int, req api.TokenRequest) (api.PreviewToken, error) {
	return fetch[api.PreviewToken](ctx, s.client, call{method: http.MethodPost, path: s.portPath(port) + "/token", json: req})
}

// RotatePreviewToken voids a port's tokens and cookies, and makes a new token.
func (s *Sandbox) RotatePreviewToken(ctx context.Context, port int, req api.TokenRequest) (api.PreviewToken, error) {
	return fetch[api.PreviewToken](ctx, s.client, call{method: http.MethodPost, path: s.portPath(port) + "/token/rotate", json: req})
}
