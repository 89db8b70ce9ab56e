package gateway

import (
	"context"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

// Source holds the sandboxes' rules and secrets.
type Source interface {
	// Policy returns what is now in force for a sandbox. The node may hold the
	// sandbox's lock meanwhile. After an error the sandbox reaches nothing, and
	// the gateway asks again when it next tries.
	Policy(ctx context.Context, sandbox string) (egress.Policy, error)
}

// Sink keeps the network log.
type Sink interface {
	// Record is called from many goroutines, and must not block.
	Record(egress.Event)
}
