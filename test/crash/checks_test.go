package crash

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

// check holds the server to the model after an operation that met fault k.
func (r *rig) check(op operation, k kind, opErr error) {
	ctx := r.t.Context()
	// Only an engine's death may cost memory, and not that of a sandbox at rest.
	if op.wakes {
		op.target.paused = false
	}
	for _, it := range r.boxes {
		it.atRisk = it.atRisk || (k.engine && (!it.paused || (it == op.target && strings.HasPrefix(op.name, "pause") && opErr != nil)))
	}

	sandboxes, snapshots := r.settled()
	var ids []string
	for _, s := range sandboxes {
		ids = append(ids, s.ID)
		if i := slices.IndexFunc(r.boxes, func(it *item) bool { return it.id == s.ID }); i >= 0 && r.boxes[i].paused && s.Status != api.StatusPaused {
			r.t.Fatalf("sandbox %s was paused and is now %s", s.ID, s.Status)
		}
	}
	unknown := r.reconcile(&r.boxes, ids)
	if len(unknown) > 0 && (opErr == nil || len(unknown) != op.makes) {
		r.t.Fatalf("sandboxes %v came from nowhere, or only some of a fork did", unknown)
	}
	for _, id := range unknown {
		r.s.Box(r.t, api.Sandbox{ID: id}).Expect("echo whole", "whole")
		ts.Must(r.t, r.s.Client.Sandbox(id).Delete(ctx))
	}
	ids = nil
	for _, s := range snapshots {
		ids = append(ids, s.ID)
	}
	for _, id := range r.reconcile(&r.snapshots, ids) {
		if opErr == nil || !strings.HasPrefix(op.name, "snapshot") {
			r.t.Fatalf("snapshot %s came from nowhere", id)
		}
		ts.Must(r.t, r.s.Client.DeleteSnapshot(ctx, id))
	}

	// Paused sandboxes are often left so, to meet the next faults at rest.
	for _, it := range r.boxes {
		if !it.paused || r.rand.IntN(4) == 0 {
			r.verify(it)
		}
	}
	r.checkLeaks()
}

// settled returns all that the server lists, once nothing is in a passing state.
func (r *rig) settled() (sandboxes []api.Sandbox, snapshots []api.Snapshot) {
	ts.Eventually(r.t, "nothing is in a passing state", func() bool {
		var err error
		sandboxes, _, err = r.s.Client.List(r.t.Context(), client.ListOptions{})
		ts.Must(r.t, err)
		snapshots, _, err = r.s.Client.Snapshots(r.t.Context(), client.SnapshotOptions{})
		ts.Must(r.t, err)
		return !slices.ContainsFunc(sandboxes, func(s api.Sandbox) bool {
			return s.Status == api.StatusStarting || s.Status == api.StatusPausing || s.Status == api.StatusResuming
		}) && !slices.ContainsFunc(snapshots, func(s api.Snapshot) bool { return s.Status == api.SnapshotStatusCreating })
	})
	return sandboxes, snapshots
}

// reconcile checks that every item is listed, and returns what else is.
func (r *rig) reconcile(items *[]*item, listed []string) (unknown []string) {
	*items = slices.DeleteFunc(*items, func(it *item) bool {
		at := slices.Index(listed, it.id)
		if at >= 0 {
			listed, it.mayBeGone = slices.Delete(listed, at, at+1), false
		} else if !it.mayBeGone {
			r.t.Fatalf("%s was acknowledged and is gone", it.id)
		}
		return at < 0
	})
	return listed
}

// inspect prints a sandbox's files, its counter, and the count that its disk
// holds. The counter writes both, so they differ only if memory and disk are of
// different instants.
const inspect = `mkdir -p ` + workDir + `; cd ` + workDir + `; grep -r . . ; echo "disk:$(cat ../count 2>/dev/null)"
	if n=$(` + ts.CountCommand + `); then echo memory:$n; echo $n >../count; fi`

// verify wakes a sandbox and holds it to the model. It leaves it active, with
// a counter and one more acknowledged file.
func (r *rig) verify(it *item) {
	r.t.Helper()
	box := r.box(it)
	found := map[string]string{}
	for line := range strings.Lines(box.Sh(inspect)) {
		name, content, _ := strings.Cut(strings.TrimSpace(line), ":")
		found[strings.TrimPrefix(name, "./")] = content
	}
	count, noMemory := strconv.Atoi(found["memory"])
	matches := func(s state) bool {
		for name, content := range s.files {
			if found[name] != content {
				return false
			}
		}
		if noMemory != nil {
			return it.atRisk || s.count < 0
		}
		return count == s.count+1 && found["disk"] == strconv.Itoa(s.count)
	}
	switch {
	case matches(it.state):
	case it.instead != nil && matches(*it.instead):
		it.state = *it.instead
	default:
		r.t.Fatalf("sandbox %s (%+v) holds %v\nwant %+v\nor %+v", it.id, box.State(), found, it.state, it.instead)
	}
	if noMemory != nil {
		if state := box.State(); it.count >= 0 && (state.LastResume != "disk" || state.LastResumeReason == "") {
			r.t.Fatalf("sandbox %s lost its memory and does not say so: %+v", it.id, state)
		} else if it.count >= 0 {
			r.tally["outcome: booted from disk after its engine died"]++
		}
		box.StartCounter()
		box.Sh("echo 0 >/home/user/count")
	}
	it.count, it.paused, it.atRisk, it.instead = count, false, false, nil
	r.tally["outcome: sandboxes verified"]++

	if len(it.files) > 20 {
		box.Sh("rm " + workDir + "/*")
		clear(it.files)
	}
	r.write(it)
}

// checkLeaks waits until the host holds just what the model does.
func (r *rig) checkLeaks() {
	names := func(dir string) []string {
		entries, _ := os.ReadDir(filepath.Join(r.s.Data, dir))
		var names []string
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
		return names
	}
	ts.Eventually(r.t, "no directory, guest or loop device is left over", func() bool {
		guests := 0
		for _, it := range r.boxes {
			n := len(r.s.Guests(it.id))
			if guests += n; n > 1 {
				r.t.Fatalf("sandbox %s has %d guests", it.id, n)
			}
		}
		disks := slices.DeleteFunc(r.s.LoopFiles(), func(file string) bool { return strings.Contains(file, "/images/") })
		return len(names("sandboxes")) == len(r.boxes) && len(names("snapshots")) == len(r.snapshots) &&
			len(names("work")) == 0 && len(r.s.Guests("")) == guests && len(disks) == guests
	})
}

// finish verifies all that is left, deletes it, and checks that nothing remains.
func (r *rig) finish() {
	for _, snapshot := range r.snapshots {
		ts.Must(r.t, r.create(snapshot).do())
		ts.Must(r.t, r.s.Client.DeleteSnapshot(r.t.Context(), snapshot.id))
	}
	for _, it := range r.boxes {
		r.verify(it)
		ts.Must(r.t, r.box(it).Delete(r.t.Context()))
	}
	r.boxes, r.snapshots = nil, nil
	r.checkLeaks()
	ts.Eventually(r.t, "the store holds nothing but its marker", func() bool {
		files := 0
		_ = filepath.WalkDir(filepath.Join(r.s.Data, "store"), func(_ string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				files++
			}
			return nil
		})
		return files <= 1
	})
}
