package crash

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

func setting(name string, fallback int) int {
	n, _ := strconv.Atoi(os.Getenv(name))
	return cmp.Or(n, fallback)
}

// TestFaults splits its faults between a file system without reflinks and one with.
func TestFaults(t *testing.T) {
	faults, seed := setting("TORPOR_TEST_FAULTS", 40), setting("TORPOR_TEST_SEED", 1)
	for i, fs := range []string{"ext4", "xfs"} {
		t.Run(fs, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, fs, rand.New(rand.NewPCG(uint64(seed), uint64(i))))
			for r.faults < faults/2 {
				r.round()
			}
			r.finish()
			for _, name := range slices.Sorted(maps.Keys(r.tally)) {
				t.Logf("%4d %s", r.tally[name], name)
			}
		})
	}
}

// A rig is a server, what breaks it, and a model of what it has acknowledged.
type rig struct {
	t        *testing.T
	s        *ts.Server
	fs       string
	rand     *rand.Rand
	injector *injector

	boxes, snapshots []*item
	// steps is what each variety of operation went through when last left alone.
	steps   map[string][]string
	faults  int
	writes  int
	tally   map[string]int
	history []string
}

func newRig(t *testing.T, fs string, random *rand.Rand) *rig {
	r := &rig{t: t, fs: ts.FileSystem(t, fs, 4096), rand: random, injector: newInjector(t), steps: map[string][]string{}, tally: map[string]int{}}
	r.s = ts.New(t, ts.Options{
		Data: filepath.Join(r.fs, "data"), Failpoints: true,
		Args: []string{"--sink-after=3s", "--frozen=2s"}, Env: []string{"TORPOR_FAILPOINTS=" + r.injector.socket},
	})
	t.Cleanup(func() {
		if r.injector.disarm(); t.Failed() {
			for _, line := range r.history[max(0, len(r.history)-12):] {
				t.Log(line)
			}
		}
	})
	return r
}

func pick[T any](r *rig, from []T) T { return from[r.rand.IntN(len(from))] }

// round does one operation, breaks it if it knows its steps, and checks the outcome.
func (r *rig) round() {
	op, k := r.plan(), pick(r, kinds)
	var candidates int
	for _, label := range r.steps[op.name] {
		if k.appliesTo(label) {
			candidates++
		}
	}
	var delay time.Duration
	if k.fails == nil && r.rand.IntN(2) == 0 {
		delay = time.Duration(r.rand.IntN(60_000)+1) * time.Microsecond // Between the labelled steps.
	}
	// These cannot be found once the power is off.
	group, runDir := r.s.Cgroup(), r.s.RunDir()
	var fileSystem syscall.Stat_t
	ts.Must(r.t, syscall.Stat(r.fs, &fileSystem))
	var strike func()
	var killed []string
	if candidates > 0 {
		strike = func() {
			if k.power {
				if err := cutPower(r.fs); err != nil {
					r.t.Error(err)
				}
			}
			if k.server {
				_ = syscall.Kill(r.s.PID(), syscall.SIGKILL)
			}
			for _, name := range group.Children() {
				if pids := r.s.EnginePIDs(group.Child(name)); k.engine && len(pids) > 0 {
					killed = append(killed, name)
					for _, pid := range pids {
						_ = syscall.Kill(pid, syscall.SIGKILL)
					}
				}
			}
		}
	}
	r.injector.arm(k, r.rand.IntN(max(candidates, 1)), delay, strike)
	err := op.do()
	seen, struck := r.injector.disarm()
	r.history = append(r.history, fmt.Sprintf("%s of %s: %s at %q + %v: %v", op.name, op.target, k.name, struck, delay, err))
	if struck == "" {
		ts.Must(r.t, err)
		r.steps[op.name], k = seen, kind{}
	} else {
		r.faults++
		r.tally["faults: "+k.name]++
		r.tally["during: "+op.name]++
	}

	if k.server {
		r.s.Kill()
	}
	if k.power {
		thawDisks(r.t, fileSystem.Dev)
		for _, name := range group.Children() {
			ts.Must(r.t, group.Child(name).Remove())
		}
		ts.Must(r.t, group.Remove())
		ts.Must(r.t, os.RemoveAll(runDir))
		ts.Remount(r.t, r.fs)
	}
	if k.server {
		r.s.Start()
	}
	ts.Eventually(r.t, "the server has cleared away the killed guests", func() bool {
		return !slices.ContainsFunc(killed, func(name string) bool { return r.s.Cgroup().Child(name).Exists() })
	})
	r.check(op, k, err)
}
