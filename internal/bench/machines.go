package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/cgroup"
	"github.com/torpor-sandbox/torpor/internal/engine/microvm"
	"github.com/torpor-sandbox/torpor/internal/hostinfo"
	"github.com/torpor-sandbox/torpor/internal/sparse"
)

// machineMeasures are those of Firecracker and QEMU.
var machineMeasures = []measure{
	{"create", (*rig).createMachine}, {"resume", (*rig).resumeMachine}, {"fork", (*rig).forkMemory}, {"pause", (*rig).secondPause},
	{"network", (*rig).network},
}

const bareBaseline = "bare restore and exec"

func (r *rig) createMachine() []Result {
	warm, cold := r.serve(r.newDir("warm")), r.serve(r.newDir("cold"), "--pool=0")
	createOn := func(s *server) func() float64 {
		return func() float64 {
			var b box
			took := r.timed(func() { b = s.create(); b.sh("true") })
			b.remove()
			s.awaitPool()
			return took
		}
	}
	m := r.medians(r.Samples, createOn(warm), createOn(cold), r.bareRestore(warm))
	return []Result{
		timing("create_pooled", "Create until exec answers, from the pool", m[0], bareBaseline, m[2], 0.5),
		timing("create_cold", "Create until exec answers, with the pool empty", m[1], bareBaseline, m[2], 1.5),
	}
}

// toDisk pauses a machine, and waits until its checkpoint has been merged.
func (s *server) toDisk(b box) {
	must(b.Sleep(s.rig.ctx, api.SleepDisk))
	s.rig.await(func() bool { return len(get(filepath.Glob(filepath.Join(s.data, "sandboxes", b.ID, "ram.*")))) == 0 })
}

func (r *rig) resumeMachine() []Result {
	s := r.serve(r.newDir("server"), "--pool=0")
	bare := r.bareRestore(s)
	small, worn := s.create(), s.create()
	large := s.box(get(s.Create(r.ctx, api.CreateRequest{Name: "bench", MemoryMiB: new(8192)})).ID)
	for range 50 {
		worn.sh("true")
		must(worn.Sleep(r.ctx, api.SleepDisk))
	}
	fromDisk := func(b box) func() float64 {
		return func() float64 {
			s.toDisk(b)
			return r.timed(func() { b.resume(); b.sh("true") })
		}
	}
	m := r.medians(r.Samples, fromDisk(small), fromDisk(large), fromDisk(worn), bare, func() float64 {
		must(small.Pause(r.ctx))
		return r.timed(func() { small.resume(); small.sh("true") })
	})
	return []Result{
		timing("resume_frozen", "Resume and exec, just after a pause", m[4], bareBaseline, m[3], 0.35),
		timing("resume_disk", "Resume and exec, from disk", m[0], bareBaseline, m[3], 1.5),
		timing("resume_large", "The same, of an 8 GiB guest", m[1], "a 1 GiB one", m[0], 1.25),
		timing("resume_worn", "The same, after 50 more pauses", m[2], "without them", m[0], 1.25),
	}
}

// forkMemory weighs idle machines that have each run one command.
func (r *rig) forkMemory() []Result {
	const count = 20
	s := r.serve(r.newDir("server"), "--pool=0")
	weigh := func(boxes []box) (mib float64) {
		for _, b := range boxes {
			b.sh("true")
		}
		time.Sleep(10 * time.Second) // Free pages go back to the host meanwhile.
		group := cgroup.At("torpor-" + get(hostinfo.DirKey(s.data)))
		for _, name := range group.Children() {
			for _, pid := range group.Child(name).PIDs() {
				mib += proportionalMiB(pid)
			}
		}
		for _, b := range boxes {
			b.remove()
		}
		return mib
	}
	source := s.create()
	source.sh("true")
	files := get(source.Snapshot(r.ctx, api.SnapshotRequest{Kind: api.SnapshotKindFiles}))
	var forks, boots []box
	for _, fork := range get(source.Fork(r.ctx, api.ForkRequest{Count: new(count)})) {
		forks = append(forks, s.box(fork.ID))
	}
	source.remove()
	forked := weigh(forks)
	for range count {
		boots = append(boots, s.box(get(s.Create(r.ctx, api.CreateRequest{Name: "bench", FromSnapshot: files.ID})).ID))
	}
	return []Result{{
		Name: "fork_memory", Measure: "Memory of 20 idle forks", Value: forked, Unit: "MiB",
		Baseline: "20 boots", BaselineValue: weigh(boots), Target: 0.333,
	}}
}

// proportionalMiB is a process's memory, with each shared page divided among its users.
func proportionalMiB(pid int) float64 {
	_, rest, _ := strings.Cut(string(get(os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid)))), "\nPss:")
	var kib float64
	get(fmt.Sscan(rest, &kib))
	return kib / 1024
}

func (r *rig) secondPause() []Result {
	result := Result{Name: "second_pause", Measure: "A second pause, after 10 MiB of a 1 GiB guest changed, stores", Unit: "MiB", Target: 40}
	if r.Engine != microvm.FirecrackerName {
		result.Skipped = "only Firecracker tracks what changed since a pause"
		return []Result{result}
	}
	s := r.serve(r.newDir("server"), "--pool=0", "--frozen=1h")
	b := s.create()
	b.sh("head -c 200M /dev/urandom >/dev/shm/data")
	stored := func() float64 {
		must(b.Pause(r.ctx))
		defer b.resume()
		return float64(get(sparse.Allocated(s.data))) / (1 << 20)
	}
	first := stored()
	b.sh("dd if=/dev/urandom of=/dev/shm/data bs=1M count=10 conv=notrunc")
	result.Value = stored() - first
	return []Result{result}
}
