package gvisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/disk"
	"github.com/torpor-sandbox/torpor/internal/engine"
)

// guest implements engine.Guest.
type guest struct {
	spec   engine.Spec
	config config
	volume *disk.Volume

	// pid is the sentry's, gVisor's kernel.
	pid    int
	sentry *engine.Process
}

func (g *guest) path(name string) string { return filepath.Join(g.spec.Dir, name) }

// watch finds the sentry and arranges for Done.
func (g *guest) watch() error {
	text, err := os.ReadFile(g.path(pidFile))
	if err == nil {
		g.pid, err = strconv.Atoi(strings.TrimSpace(string(text)))
	}
	if err != nil {
		return err
	}
	g.sentry, err = engine.Watch(g.pid, g.spec.Cgroup)
	return err
}

func (g *guest) Freeze(ctx context.Context) error { return g.control(ctx, "containerManager.Pause") }

func (g *guest) Thaw(ctx context.Context) error { return g.control(ctx, "containerManager.Resume") }

// control makes a call without arguments on the sentry's control socket, which
// takes a fraction of the time of starting runsc to do so.
func (g *guest) control(ctx context.Context, method string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", g.path(stateDir+"/runsc-"+containerID+".sock"))
	if err != nil {
		if errors.Is(err, unix.ECONNREFUSED) {
			return engine.ErrGone
		}
		return fmt.Errorf("reaching gVisor: %w", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var reply struct {
		Success bool   `json:"success"`
		Err     string `json:"err"`
	}
	if _, err = fmt.Fprintf(conn, `{"method":%q,"arg":null}`, method); err == nil {
		err = json.NewDecoder(io.LimitReader(conn, 1<<16)).Decode(&reply)
	}
	if err == nil && !reply.Success {
		err = errors.New(reply.Err)
	}
	if err != nil {
		return fmt.Errorf("gVisor's %s: %w", method, err)
	}
	return nil
}

func (g *guest) Checkpoint(ctx context.Context, dir string) (engine.Checkpoint, error) {
	wait, err := g.start(ctx, []string{"checkpoint", "--leave-running", "--compression=none", "--image-path=" + dir, containerID}, false)
	if err == nil {
		err = wait()
	}
	if err != nil {
		return engine.Checkpoint{}, err
	}
	saved, err := json.Marshal(g.config)
	return engine.Checkpoint{Files: []string{"checkpoint.img", "pages_meta.img", "pages.img"}, Config: saved}, err
}

func (g *guest) Disk() engine.Disk { return g.volume }

func (g *guest) Netns() string { return fmt.Sprintf("/proc/%d/ns/net", g.pid) }

func (g *guest) Done() <-chan struct{} { return g.sentry.Done() }

func (g *guest) Close() (err error) {
	if g.sentry != nil {
		err = g.sentry.Close()
	}
	if g.volume != nil {
		err = errors.Join(err, g.volume.Close())
	}
	return err
}
