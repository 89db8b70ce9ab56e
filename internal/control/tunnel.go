package control

import (
	"context"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
)

// Dial connects to a port on the sandbox's localhost. The connection lasts until
// the session is closed, and calls on it end with ctx.
func (s *Session) Dial(ctx context.Context, port int) (*agentrpc.Tunnel, error) {
	if err := agentrpc.CheckPort(port); err != nil {
		return nil, err
	}
	if err := s.conn.MayTunnel(); err != nil {
		return nil, err
	}
	hold := s.conn.Hold()
	if _, err := agentrpc.Dial.Call(ctx, s.conn, agentrpc.DialArgs{Hold: hold, Port: port}); err != nil {
		return nil, err
	}
	return agentrpc.NewTunnel(ctx, hold, s.conn, s.conn.Quietly()), nil
}
