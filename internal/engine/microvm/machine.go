package microvm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/disk"
	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/engine"
)

// Files in a guest's directory.
const (
	recordFile = "machine.json"
	// ranMark exists from just before a restored machine first runs.
	ranMark = "ran"
)

// record is what the next server needs to go on with a machine.
type record struct {
	VCPU      int  `json:"vcpu"`
	MemoryMiB int  `json:"memory_mib"`
	PID       int  `json:"pid"`
	User      int  `json:"user"`
	Restored  bool `json:"restored"`
	// Chain names the layers, in the scratch directory and lowest first, that hold
	// the memory as of the latest checkpoint or restore.
	Chain []string `json:"chain"`
	// Torn is set if the monitor may have forgotten changes that Chain lacks.
	Torn bool `json:"torn"`
}

// machine implements engine.Guest, engine.Incremental and engine.Console.
type machine struct {
	record
	monitor Monitor
	spec    engine.Spec

	process *engine.Process
	// console is what the monitor and the guest's kernel have printed. It is nil
	// for a machine that was adopted.
	console *os.File
}

func (m *machine) path(name string) string    { return filepath.Join(m.spec.Dir, name) }
func (m *machine) scratch(name string) string { return filepath.Join(m.spec.Scratch, name) }
func (m *machine) memory() int64              { return int64(m.MemoryMiB) << 20 }

func (m *machine) writeRecord() error { return durable.SwapJSON(m.path(recordFile), m.record) }

// start spawns the monitor, and has run set the machine going.
func (m *machine) start(ctx context.Context, run func() error) (engine.Guest, error) {
	err := disk.Isolated(func() error {
		j, err := m.newJail()
		if err != nil {
			return err
		}
		return m.monitor.spawn(m, j)
	})
	if err == nil {
		err = m.watch()
	}
	if err == nil {
		err = m.writeRecord()
	}
	if err == nil {
		err = run()
	}
	if err != nil {
		if ctx.Err() == nil {
			err = fmt.Errorf("%s: %w%s", m.monitor.name(), err, m.LastWords())
		}
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

// exec starts the monitor's process. In a session and process namespace of its
// own, it outlives a killed server and sees nothing else of the host.
func (m *machine) exec(cmd *exec.Cmd) error {
	cmd.Env, cmd.Dir, cmd.Stdout, cmd.Stderr = []string{}, "/", m.console, m.console
	cmd.SysProcAttr.Setsid = true
	cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS
	done, err := m.spec.Cgroup.Launch(cmd.SysProcAttr)
	if err != nil {
		return err
	}
	defer done()
	if err := cmd.Start(); err != nil {
		return err
	}
	m.PID = cmd.Process.Pid
	go reap(cmd)
	return nil
}

// reap collects the monitor when it ends. Waiting in the poller ties up no thread.
func reap(cmd *exec.Cmd) {
	if fd, err := unix.PidfdOpen(cmd.Process.Pid, unix.PIDFD_NONBLOCK); err == nil {
		pidfd := os.NewFile(uintptr(fd), "monitor")
		engine.AwaitExit(pidfd)
		_ = pidfd.Close()
	}
	_ = cmd.Wait()
}

func (m *machine) watch() (err error) {
	m.process, err = engine.Watch(m.PID, m.spec.Cgroup)
	return err
}

// LastWords implements engine.Console.
func (m *machine) LastWords() string {
	if m.console == nil {
		return ""
	}
	text, _ := io.ReadAll(io.NewSectionReader(m.console, 0, consoleBytes))
	// The cause comes first; a kernel's panic follows it with a page of registers.
	var words []string
	for line := range strings.Lines(string(text)) {
		if line = strings.TrimSpace(line); line != "" && !strings.Contains(line, "Running Firecracker") && len(words) < 4 {
			words = append(words, fmt.Sprintf("%.240s", line))
		}
	}
	if len(words) == 0 {
		return ""
	}
	return fmt.Sprintf("; it printed %q", strings.Join(words, " | "))
}

// dial connects to the monitor's socket, and waits for one that is starting. The
// monitor owns that directory, so no link in it is followed.
func (m *machine) dial(ctx context.Context) (*net.UnixConn, error) {
	for pause := 200 * time.Microsecond; ; pause = min(pause*5/4, 50*time.Millisecond) {
		conn, err := m.dialOnce(ctx)
		if err == nil {
			return conn.(*net.UnixConn), nil
		}
		select {
		case <-m.Done():
			return nil, engine.ErrGone
		case <-ctx.Done():
			return nil, fmt.Errorf("reaching the monitor: %w", err)
		case <-time.After(pause):
		}
	}
}

func (m *machine) dialOnce(ctx context.Context) (net.Conn, error) {
	fd, err := unix.Open(fmt.Sprintf("/proc/%d/root%s", m.PID, inSocket), unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFSOCK || int(st.Uid) != m.User {
		return nil, errors.New("its socket is not its own")
	}
	return new(net.Dialer).DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d", fd))
}

func (m *machine) Freeze(ctx context.Context) error { return m.monitor.setPaused(ctx, m, true) }

func (m *machine) Thaw(ctx context.Context) error { return m.monitor.setPaused(ctx, m, false) }

// Disk is nil: only the guest's own kernel can steer its disk.
func (*machine) Disk() engine.Disk { return nil }

func (m *machine) Netns() string { return fmt.Sprintf("/proc/%d/ns/net", m.PID) }

func (m *machine) Done() <-chan struct{} { return m.process.Done() }

func (m *machine) Close() (err error) {
	if m.process != nil {
		err = m.process.Close()
	}
	if m.console != nil {
		err = errors.Join(err, m.console.Close())
	}
	return err
}
