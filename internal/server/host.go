package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/torpor-sandbox/torpor/internal/engine"
	"github.com/torpor-sandbox/torpor/internal/engine/gvisor"
	"github.com/torpor-sandbox/torpor/internal/gateway"
	"github.com/torpor-sandbox/torpor/internal/image"
	"github.com/torpor-sandbox/torpor/internal/node"
	"github.com/torpor-sandbox/torpor/internal/payload"
	"github.com/torpor-sandbox/torpor/internal/store"
)

// EngineConfig is what the operator chooses about engines.
type EngineConfig struct {
	// Name is "auto" or an engine's.
	Name string
	// Build is a directory to use in place of the embedded engine and agent.
	Build string
}

func (c EngineConfig) check() error {
	if c.Name != "auto" && c.Name != gvisor.Name {
		return fmt.Errorf("there is no engine %q; use auto or %s", c.Name, gvisor.Name)
	}
	return nil
}

// openNode readies this host to run sandboxes, and returns the shape of a default one.
func openNode(ctx context.Context, cfg Config, gw *gateway.Gateway, chunks *store.Store) (*node.Node, node.Shape, error) {
	var build fs.FS = os.DirFS(cfg.Engine.Build)
	if cfg.Engine.Build == "" {
		var err error
		if build, err = payload.FS(); err != nil {
			return nil, node.Shape{}, err
		}
	}
	nodeConfig := node.Config{
		Dir: cfg.Data, Engines: engines(), Build: build, Gateway: gw,
		Frozen: cfg.Frozen, MemoryMiB: cfg.MemoryMiB, FloorMiB: cfg.FloorMiB, Logger: cfg.Logger,
	}
	base, err := image.Base{CacheDir: cfg.Cache, Progress: cfg.Out, RunInSandbox: builder{nodeConfig, gvisor.Name, cfg.Cache}.run}.Ensure(ctx)
	if err != nil {
		return nil, node.Shape{}, fmt.Errorf("building the base template: %w", err)
	}
	nodeConfig.Store = chunks
	n, err := node.Open(context.WithoutCancel(ctx), nodeConfig)
	if err != nil {
		return nil, node.Shape{}, err
	}
	if err := n.AddImage(base.Path, base.Digest); err != nil {
		return nil, node.Shape{}, errors.Join(err, n.Close())
	}
	if err := n.Prune(base.Digest); err != nil {
		cfg.Logger.Warn("old engine builds and images are kept", "error", err)
	}
	return n, node.Shape{Engine: gvisor.Name, Image: base.Digest, VCPU: 1, MemoryMiB: 1024, DiskMiB: 4096}, nil
}

func engines() []engine.Engine { return []engine.Engine{&gvisor.Engine{}} }
