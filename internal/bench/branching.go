package bench

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/sparse"
)

// holder keeps 200 MiB of random memory. Each line that it reads from its FIFO
// rewrites a hundredth of the pages, scattered, and is then answered.
const holder = `python3 -c '
import os, random
data = bytearray(200 << 20)
for at in range(0, len(data), 1 << 20): data[at:at + (1 << 20)] = os.urandom(1 << 20)
os.mkfifo("/tmp/answer"); os.mkfifo("/tmp/ask")
while open("/tmp/ask").read():
    for page in random.sample(range(len(data) >> 12), len(data) >> 12)[::100]: data[page << 12:(page + 1) << 12] = os.urandom(4096)
    print(file=open("/tmp/answer", "w"))
'`

const awaitHolder = "until [ -e /tmp/ask ]; do sleep 0.1; done"

func (r *rig) timePause(b box) func() float64 {
	return func() float64 {
		defer b.resume()
		b.sh("true")
		syscall.Sync()
		return r.timed(func() { must(b.Pause(r.ctx)) })
	}
}

func (r *rig) pause() []Result {
	s := r.serve(r.newDir("server"))
	b, c := s.create(), r.bareBeside(s).start(holder)
	b.sh(holder + " >/dev/null 2>&1 & " + awaitHolder)
	c.exec("sh", "-c", awaitHolder)
	m := r.medians(r.Samples, r.timePause(b), func() float64 {
		dir := r.newDir("checkpoint")
		defer os.RemoveAll(dir)
		syscall.Sync()
		return r.timed(func() { c.checkpoint(dir); syncDir(dir) })
	})
	return []Result{timing("pause", "Pause, 200 MiB in use", m[0], "checkpoint and sync", m[1], 1.3)}
}

// timeFork forks until every fork has answered.
func (r *rig) timeFork(s *server, b box, count int) func() float64 {
	return func() float64 {
		var forks []api.Sandbox
		s.awaitPool()
		syscall.Sync()
		took := r.timed(func() {
			forks = get(b.Fork(r.ctx, api.ForkRequest{Count: &count}))
			var group errgroup.Group
			for _, fork := range forks {
				group.Go(func() error {
					_, err := s.Sandbox(fork.ID).Exec(r.ctx, api.ExecRequest{Command: "true"})
					return err
				})
			}
			must(group.Wait())
		})
		for _, fork := range forks {
			s.box(fork.ID).remove()
		}
		return took
	}
}

func (r *rig) fork() []Result {
	s := r.serve(r.newDir("server"))
	b, c := s.create(), r.bareBeside(s).start(sleeper)
	m := r.medians(r.few(), r.timeFork(s, b, 10), func() float64 {
		var restored []container
		dir := r.newDir("checkpoint")
		syscall.Sync()
		took := r.timed(func() {
			c.checkpoint(dir)
			for i := range 10 {
				restored = append(restored, c.restore(dir))
				restored[i].exec("true")
			}
		})
		for _, fork := range restored {
			fork.remove()
		}
		return took
	})
	return []Result{timing("fork_ten", "Fork 10 until all answer", m[0], "checkpoint, 10 restores and execs", m[1], 1.2)}
}

// emptyAndFull returns two sandboxes that differ by 2 GiB of files, all on disk.
func (r *rig) emptyAndFull(s *server) (empty, full box) {
	empty, full = s.create(), s.create()
	full.sh(`python3 -c '
import os
data = os.urandom(1 << 20)
for n in range(2048): open(str(n), "wb").write(data)
'`)
	for _, b := range []box{empty, full} {
		must(b.Pause(r.ctx))
		b.resume()
	}
	s.awaitPool()
	return empty, full
}

func (r *rig) files() []Result {
	dir := r.newDir("server")
	s := r.serve(dir)
	empty, full := r.emptyAndFull(s)
	m := r.medians(r.Samples, r.timePause(full), r.timePause(empty))
	results := []Result{timing("pause_files", "Pause with 2 GiB of settled files", m[0], "with none", m[1], 1.2)}

	reflinked := timing("fork_files", "Fork with 2 GiB of settled files, with reflinks", 0, "with none", 0, 1.3)
	if !sparse.CanReflink(dir) {
		m = r.medians(min(r.few(), 3), r.timeFork(s, full, 1), r.timeFork(s, empty, 1), func() float64 {
			to := r.newDir("copy")
			defer os.RemoveAll(to)
			syscall.Sync()
			return r.timed(func() {
				r.command("cp", filepath.Join(s.data, "sandboxes", full.ID, "disk.img"), to)
				syncDir(to)
			})
		})
		results = append(results, timing("fork_copy", "What those files add to a fork without reflinks", m[0]-m[1], "cp and sync", m[2], 1))
		full.remove()
		if _, err := exec.LookPath("mkfs.xfs"); err != nil {
			reflinked.Skipped = "install xfsprogs, or put --dir on XFS or Btrfs"
			return append(results, reflinked)
		}
		s = r.serve(r.mountXFS())
		empty, full = r.emptyAndFull(s)
	}
	m = r.medians(r.Samples, r.timeFork(s, full, 1), r.timeFork(s, empty, 1))
	reflinked.Value, reflinked.BaselineValue = m[0], m[1]
	return append(results, reflinked)
}

// mountXFS makes a file system with reflinks in a file.
func (r *rig) mountXFS() (dir string) {
	dir = r.newDir("xfs")
	must(os.WriteFile(dir+".img", nil, 0o600))
	must(os.Truncate(dir+".img", 16<<30))
	r.command("mkfs.xfs", "-q", dir+".img")
	r.command("mount", "-o", "loop", dir+".img", dir)
	r.later(func() { _ = syscall.Unmount(dir, syscall.MNT_DETACH) })
	return dir
}

func (r *rig) store() []Result {
	s := r.serve(r.newDir("server"), "--sink-after=0s")
	b := s.create()
	b.sh("head -c 200M /dev/urandom >file; " + holder + " >/dev/null 2>&1 & " + awaitHolder)
	var sizes []float64
	for range 10 {
		get(b.Snapshot(r.ctx, api.SnapshotRequest{}))
		r.await(func() bool {
			latest, _, err := s.Snapshots(r.ctx, client.SnapshotOptions{})
			must(err)
			return latest[0].Sleep == api.SleepStore
		})
		size := get(sparse.Allocated(filepath.Join(s.data, "store"))) + get(sparse.Allocated(filepath.Join(s.data, "snapshots")))
		sizes = append(sizes, float64(size)/(1<<20))
		b.sh(`echo >/tmp/ask; cat /tmp/answer; python3 -c '
import os, random
f = os.open("file", os.O_WRONLY)
for page in random.sample(range(51200), 512): os.pwrite(f, os.urandom(4096), page << 12)
'`)
	}
	return []Result{{
		Name: "stored_size", Measure: "Stored size of 10 snapshots, 1% changed between each",
		Value: sizes[9], Unit: "MiB", Baseline: "one", BaselineValue: sizes[0], Target: 1.3,
	}}
}
