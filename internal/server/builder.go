package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/google/uuid"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/control"
	"github.com/torpor-sandbox/torpor/internal/node"
)

// builder makes the base template in a sandbox, on hosts that cannot bootstrap Debian.
type builder struct {
	node   node.Config
	engine string
	cache  string
}

// run implements image.Base.RunInSandbox, on a node of its own. The cache's
// lock is held meanwhile, so that node's directory is this caller's alone.
func (b builder) run(ctx context.Context, imagePath, script string, log io.Writer) (io.ReadCloser, error) {
	r, w := io.Pipe()
	done := make(chan error, 1)
	go func() {
		err := b.build(ctx, imagePath, script, log, w)
		w.CloseWithError(err)
		done <- err
	}()
	return readCloser{r, func() error {
		_ = r.Close()
		return <-done
	}}, nil
}

type readCloser struct {
	io.Reader
	close func() error
}

func (r readCloser) Close() error { return r.close() }

func (b builder) build(ctx context.Context, imagePath, script string, log, tar io.Writer) (err error) {
	cfg := b.node
	cfg.Dir, cfg.Engines = filepath.Join(b.cache, "builder"), engines()
	if err := os.MkdirAll(cfg.Dir, 0o700); err != nil {
		return err
	}
	n, err := node.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, n.Close(), os.RemoveAll(cfg.Dir)) }()
	ref := node.Ref{ID: uuid.NewString()}
	if err := n.AddImage(imagePath, ref.ID); err != nil {
		return err
	}
	if err := n.Create(ctx, ref, node.Shape{Engine: b.engine, Image: ref.ID, VCPU: 2, MemoryMiB: 1024, DiskMiB: 4096}); err != nil {
		return err
	}
	if err := runIn(ctx, n, ref.ID, script, streams{log, log}); err != nil {
		return err
	}
	return runIn(ctx, n, ref.ID, "tar -C / --one-file-system --numeric-owner --xattrs --xattrs-include=security.capability -cf - .", streams{tar, log})
}

func runIn(ctx context.Context, n *node.Node, id, script string, to streams) error {
	conn, err := n.Connect(id, func(context.Context) error { return errors.New("the sandbox ended") })
	if err != nil {
		return err
	}
	defer conn.Close()
	args := agentrpc.StartArgs{ID: control.NewProcessID(), Argv: []string{"/bin/sh", "-c", script}, Hold: conn.Hold()}
	if _, err := agentrpc.Start.Call(ctx, conn, args); err != nil {
		return err
	}
	exit, err := agentrpc.Follow(ctx, conn, agentrpc.OutputArgs{ID: args.ID, Hold: args.Hold}, to)
	if err == nil && exit.Code != 0 {
		err = fmt.Errorf("the script ended with exit code %d", exit.Code)
	}
	return err
}

// streams is an agentrpc.Listener.
type streams struct{ stdout, stderr io.Writer }

func (s streams) Output(stream agentrpc.Stream, data []byte) (err error) {
	if stream == agentrpc.Stdout {
		_, err = s.stdout.Write(data)
	} else {
		_, err = s.stderr.Write(data)
	}
	return err
}

func (streams) Skipped(int64) error { return errors.New("the script's output was lost") }
