package backup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/torpor-sandbox/torpor/internal/fsck"
	"github.com/torpor-sandbox/torpor/internal/node"
	"github.com/torpor-sandbox/torpor/internal/store"
)

const cureAgain = "run torpor backup again, for a generation that is whole"

// Verify reads all of a backup. It is safe beside a backup to the same place,
// since it speaks only of generations that existed both before and after.
func Verify(ctx context.Context, s *store.Store) (*fsck.Report, error) {
	r := fsck.NewReport()
	err := verify(ctx, s, r)
	if errors.Is(err, store.ErrUnavailable) {
		r = fsck.NewReport()
		r.Outage, r.NotChecked, err = err.Error(), []string{"the backup"}, nil
	}
	return r, err
}

// A hurt is a damaged object of a bundle, and its file if it has one.
type hurt struct {
	file, object string
	err          error
}

func verify(ctx context.Context, s *store.Store, r *fsck.Report) error {
	numbers, err := Generations(ctx, s)
	if err != nil {
		return err
	}
	generations := map[int]*Generation{}
	for _, number := range numbers {
		if generations[number], err = readGeneration(ctx, s, number); err != nil && !node.Lost(err) {
			return err
		}
	}
	hurts := map[string][]hurt{}
	stats, err := s.Verify(ctx, func(p store.Problem) {
		if len(p.Hurts) == 0 {
			r.Add(fsck.Owner{}, node.Damage{File: p.Object, Detail: p.Err.Error(), Cost: node.CostNothing, Cure: cureAgain})
		}
		for _, use := range p.Hurts {
			if !slices.ContainsFunc(hurts[use.Bundle], func(h hurt) bool { return h.file == use.File }) {
				hurts[use.Bundle] = append(hurts[use.Bundle], hurt{use.File, p.Object, p.Err})
			}
		}
	})
	if err != nil {
		return err
	}
	bundles, err := s.List(ctx, "")
	if err != nil {
		return err
	}
	r.Chunks = stats.Chunks
	hurtsOf := func(name string) []hurt {
		if _, found := slices.BinarySearch(bundles, name); !found {
			return []hurt{{object: name, err: errors.New("it is missing")}}
		}
		return hurts[name]
	}
	// A listing is no snapshot, so this one comes after the one that it vouches for.
	remaining, err := Generations(ctx, s)
	for _, number := range numbers {
		if slices.Contains(remaining, number) {
			verifyGeneration(r, number, generations[number], hurtsOf)
		}
	}
	return err
}

// verifyGeneration reports on a generation, whose index g is nil if that is damaged.
func verifyGeneration(r *fsck.Report, number int, g *Generation, hurtsOf func(bundle string) []hurt) {
	add := func(owner fsck.Owner, d node.Damage) {
		d.Detail, d.Cure = fmt.Sprintf("in generation %d, %s", number, d.Detail), cureAgain
		r.Add(owner, d)
	}
	describe := func(h hurt) string { return fmt.Sprintf("object %s is damaged: %v", h.object, h.err) }
	for _, h := range hurtsOf(generationBundle(number)) {
		add(fsck.Owner{}, node.Damage{File: generationBundle(number) + "/" + h.file, Detail: describe(h), Cost: node.CostFiles})
	}
	if g == nil {
		return
	}
	note := fmt.Sprintf("generation %d, of %s, has sandboxes and snapshots: %d", number, g.Time.Format(time.RFC3339), len(g.Items))
	if len(g.Problems) > 0 {
		note += fmt.Sprintf("; problems when it was made: %d", len(g.Problems))
	}
	r.Notes = append(r.Notes, note)
	for _, entry := range g.Items {
		r.Count(entry.Item())
		for _, h := range hurtsOf(itemBundle(number, entry.Item())) {
			add(entry.Owner, node.StoreDamage(entry.Item(), h.file, h.object, h.err))
		}
	}
	assets, users := g.assets()
	for _, a := range assets {
		r.CountAsset(a)
		if hurts := hurtsOf(a.Path()); len(hurts) > 0 {
			for _, owner := range users[a] {
				add(owner, a.Damage(describe(hurts[0])))
			}
		}
	}
}
