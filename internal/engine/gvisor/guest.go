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
	"slices"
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
	pid   int
	pidfd *os.File
	done  chan struct{}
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
	fd, err := unix.PidfdOpen(g.pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return fmt.Errorf("the guest ended at once: %w", err)
	}
	g.pidfd = os.NewFile(uintptr(fd), "sentry")
	raw, err := g.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	// The number may have passed to another process since it was written.
	if !slices.Contains(g.spec.Cgroup.PIDs(), g.pid) {
		return errors.New("the guest ended at once")
	}
	g.done = make(chan struct{})
	go func() {
		defer close(g.done)
		_ = raw.Read(func(fd uintptr) bool {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return n > 0
		})
	}()
	return nil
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

func (g *guest) Done() <-chan struct{} { return g.done }

func (g *guest) Close() (err error) {
	if g.pidfd != nil {
		err = g.pidfd.Close()
	}
	if g.volume != nil {
		err = errors.Join(err, g.volume.Close())
	}
	return err
}
