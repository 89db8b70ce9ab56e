package crash

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/torpor-sandbox/torpor/api"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

// state is what a sandbox or snapshot must hold.
type state struct {
	// files have been acknowledged, by a write, a pause or a snapshot.
	files map[string]string
	// count is the number in its counter's memory, or -1 if it has none.
	count int
}

func (s state) clone() state { return state{maps.Clone(s.files), s.count} }

// An item is the model of a sandbox or a snapshot.
type item struct {
	id string
	state
	paused bool
	// atRisk is set if a fault may have taken its memory.
	atRisk bool
	// instead is what it holds if an unacknowledged rollback went through.
	instead *state
	// mayBeGone is set after an unacknowledged delete.
	mayBeGone bool
}

func (it *item) String() string {
	if it == nil {
		return "nothing"
	}
	return it.id
}

// An operation's do updates the model as far as the server acknowledges.
type operation struct {
	name   string
	target *item
	do     func() error
	// wakes is set if it takes its target out of its checkpoint.
	wakes bool
	// makes is how many sandboxes it makes, all or none.
	makes int
}

const workDir = "/home/user/work"

// plan picks an operation and brings its target into the state that it needs.
func (r *rig) plan() operation {
	for {
		var box, snapshot *item
		if len(r.boxes) > 0 {
			box = pick(r, r.boxes)
		}
		if len(r.snapshots) > 0 {
			snapshot = pick(r, r.snapshots)
		}
		roomy := len(r.boxes) < 4
		switch choice := r.rand.IntN(16); {
		case box == nil || (choice == 0 && roomy):
			return r.create(nil)
		case choice == 1 && roomy && snapshot != nil:
			return r.create(snapshot)
		case choice >= 2 && choice <= 4:
			return r.pause(box)
		case choice >= 5 && choice <= 7:
			return r.resume(box)
		case choice >= 8 && choice <= 9 && len(r.snapshots) < 3:
			return r.snapshot(box)
		case choice == 10 && roomy:
			return r.fork(box)
		case choice >= 11 && choice <= 12 && snapshot != nil:
			return r.rollback(box, snapshot)
		case choice >= 13 && choice <= 14 && len(r.boxes) > 2:
			return r.remove("delete", box, &r.boxes, func() error { return r.s.Client.Sandbox(box.id).Delete(r.t.Context()) })
		case choice == 15 && len(r.snapshots) > 1:
			return r.remove("delete snapshot", snapshot, &r.snapshots, func() error { return r.s.Client.DeleteSnapshot(r.t.Context(), snapshot.id) })
		}
	}
}

func (r *rig) box(it *item) *ts.Box { return r.s.Box(r.t, api.Sandbox{ID: it.id}) }

func (r *rig) newFile() (name, content string) {
	r.writes++
	return fmt.Sprint("f", r.writes%7, "-", r.writes), fmt.Sprint(r.rand.Uint64())
}

// write makes a file through the API, which acknowledges it.
func (r *rig) write(it *item) {
	name, content := r.newFile()
	_, err := r.box(it).WriteFile(r.t.Context(), workDir+"/"+name, strings.NewReader(content), 0)
	ts.Must(r.t, err)
	it.files[name] = content
}

// scribble writes a file without syncing it, and returns the state that a
// checkpoint taken now must hold.
func (r *rig) scribble(it *item) state {
	next := it.clone()
	if !it.paused {
		name, content := r.newFile()
		r.box(it).Sh(fmt.Sprintf("printf %s >%s/%s", content, workDir, name))
		next.files[name] = content
	}
	return next
}

func (r *rig) create(from *item) operation {
	op := operation{name: "create", makes: 1}
	req, born := api.CreateRequest{Name: "crash"}, state{map[string]string{}, -1}
	if from != nil {
		op.name, req.FromSnapshot, born = "create from snapshot", from.id, from.clone()
	}
	op.do = func() error {
		created, err := r.s.Client.Create(r.t.Context(), req)
		if err == nil {
			r.boxes = append(r.boxes, &item{id: created.ID, state: born})
		}
		return err
	}
	return op
}

var depths = []api.Sleep{api.SleepMemory, api.SleepDisk, api.SleepStore}

func (r *rig) pause(it *item) operation {
	r.verify(it)
	depth, next := pick(r, depths), r.scribble(it)
	return operation{name: "pause to " + string(depth), target: it, do: func() error {
		err := r.box(it).Sleep(r.t.Context(), depth)
		if err == nil {
			it.state, it.paused = next, true
		}
		return err
	}}
}

func (r *rig) resume(it *item) operation {
	if !it.paused {
		ts.Must(r.t, r.pause(it).do())
	}
	return operation{name: "resume from " + string(r.box(it).State().Sleep), target: it, wakes: true, do: func() error {
		_, err := r.box(it).Resume(r.t.Context())
		return err
	}}
}

func describe(it *item) string {
	if it.paused {
		return " of paused"
	}
	return ""
}

func (r *rig) snapshot(it *item) operation {
	kind := pick(r, []api.SnapshotKind{api.SnapshotKindFull, api.SnapshotKindFull, api.SnapshotKindFiles})
	if it.atRisk {
		r.verify(it)
	}
	kept := r.scribble(it)
	return operation{name: "snapshot " + string(kind) + describe(it), target: it, do: func() error {
		snap, err := r.box(it).Snapshot(r.t.Context(), api.SnapshotRequest{Kind: kind})
		if err == nil {
			if snap.Kind == api.SnapshotKindFiles {
				kept.count = -1
			}
			r.snapshots = append(r.snapshots, &item{id: snap.ID, state: kept})
		}
		return err
	}}
}

func (r *rig) fork(it *item) operation {
	if it.atRisk {
		r.verify(it)
	}
	born := r.scribble(it)
	return operation{name: "fork" + describe(it), target: it, makes: 2, do: func() error {
		forks, err := r.box(it).Fork(r.t.Context(), api.ForkRequest{Count: new(2)})
		for _, fork := range forks {
			r.boxes = append(r.boxes, &item{id: fork.ID, state: born.clone()})
		}
		return err
	}}
}

func (r *rig) rollback(it, to *item) operation {
	return operation{name: "rollback", target: it, wakes: true, do: func() error {
		_, err := r.box(it).Rollback(r.t.Context(), to.id)
		if err == nil {
			it.state = to.clone()
		} else {
			it.instead = new(to.clone())
		}
		return err
	}}
}

func (r *rig) remove(name string, it *item, from *[]*item, remove func() error) operation {
	return operation{name: name, target: it, do: func() error {
		err := remove()
		if it.mayBeGone = true; err == nil {
			*from = slices.DeleteFunc(*from, func(other *item) bool { return other == it })
		}
		return err
	}}
}
