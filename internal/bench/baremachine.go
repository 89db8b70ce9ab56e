package bench

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/cgroup"
	"github.com/torpor-sandbox/torpor/internal/disk"
	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/engine"
	"github.com/torpor-sandbox/torpor/internal/engine/microvm"
	"github.com/torpor-sandbox/torpor/internal/gateway"
	"github.com/torpor-sandbox/torpor/internal/hostinfo"
)

// bareRestore returns a sample of the monitor by itself: it restores the boot that
// the server has saved, and runs true. The disk, the tap and the directory that the
// monitor sees are made before the clock starts.
func (r *rig) bareRestore(s *server) func() float64 {
	only := func(pattern string) string { return get(filepath.Glob(filepath.Join(s.data, pattern)))[0] }
	saved := only("booted/*")
	var memory struct {
		Build  string
		Config json.RawMessage
	}
	must(durable.ReadJSON(filepath.Join(saved, "memory.json"), &memory))
	var monitor microvm.Monitor = microvm.QEMU{}
	if r.Engine == microvm.FirecrackerName {
		monitor = microvm.Firecracker{}
	}
	network := gateway.New(gateway.Config{Logger: slog.New(slog.DiscardHandler)})
	return func() float64 {
		dir := r.newDir("bare")
		defer os.RemoveAll(dir)
		link := get(network.NewTapLink())
		defer link.Close()
		spec := engine.Spec{
			Dir: dir, Scratch: filepath.Join(dir, "memory"), Disk: filepath.Join(dir, "disk.img"), Netns: link.Path(),
			Build: only("builds/" + memory.Build), Image: only("images/*"), Cgroup: cgroup.At("torpor-" + get(hostinfo.DirKey(dir))),
		}
		must(os.Mkdir(spec.Scratch, 0o700))
		from, to := get(os.Open(filepath.Join(saved, "disk.img"))), get(os.Create(spec.Disk))
		defer from.Close()
		defer to.Close()
		must(disk.Clone(to, from))
		must(spec.Cgroup.Create())
		defer func() { must(spec.Cgroup.Remove()) }()

		var began time.Time
		machines := microvm.Engine{Monitor: microvm.Bare(monitor, func() {
			time.Sleep(50 * time.Millisecond)
			began = time.Now()
		})}
		defer get(machines.Restore(r.ctx, spec, saved, memory.Config)).Close()
		r.runTrue(link)
		return float64(time.Since(began)) / float64(time.Millisecond)
	}
}

// runTrue does the least that gets a restored machine to run a command.
func (r *rig) runTrue(link *gateway.Link) {
	ctx, cancel := context.WithTimeout(r.ctx, 5*time.Minute)
	defer cancel()
	agent := agentrpc.NewClient(func(ctx context.Context) (net.Conn, error) { return link.DialMachine(ctx, agentrpc.Port) })
	defer agent.Close()
	_, _, err := agentrpc.Wake.Exchange(ctx, agent, agentrpc.WakeArgs{Now: time.Now()}, []byte(rand.Text()))
	must(err)
	get(agentrpc.Start.Call(ctx, agent, agentrpc.StartArgs{ID: "true", Argv: []string{"/bin/sh", "-c", "true"}}))
	for get(agentrpc.Wait.Call(ctx, agent, agentrpc.WaitArgs{ID: "true", Wait: agentrpc.MaxWait})).Exit == nil {
		must(ctx.Err())
	}
}
