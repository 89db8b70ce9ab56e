package node

import "github.com/torpor-sandbox/torpor/internal/fault"

// maxTunnels leaves some of maxConns to commands, however busy a preview is.
const maxTunnels = maxConns - 32

// MayTunnel refuses a Conn that is to carry a TCP connection, if its sandbox is crowded.
func (c *Conn) MayTunnel() error {
	c.sb.mu.Lock()
	defer c.sb.mu.Unlock()
	if len(c.sb.conns) > maxTunnels {
		return fault.New(fault.RateLimited, "the sandbox has %d connections and commands open, which is the limit for connections; close some", maxTunnels)
	}
	return nil
}
