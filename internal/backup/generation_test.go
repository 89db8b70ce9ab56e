package backup

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/torpor-sandbox/torpor/internal/node"
)

func TestOnlyCommittedGenerationsAreComplete(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var bundles []string
		var want []int
		for _, number := range rapid.SliceOfDistinct(rapid.IntRange(1, 200), rapid.ID).Draw(t, "runs") {
			it := node.Item{ID: "a", Snapshot: rapid.Bool().Draw(t, "snapshot")}
			if got, path := parseBundle(itemBundle(number, it)); got != number || path != it.Path() {
				t.Fatalf("%s is read as %d, %s", itemBundle(number, it), got, path)
			}
			if bundles = append(bundles, itemBundle(number, it)); rapid.Bool().Draw(t, "finished") {
				bundles, want = append(bundles, generationBundle(number)), append(want, number)
			}
		}
		slices.Sort(bundles)
		slices.Sort(want)
		if got := complete(bundles); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func FuzzComplete(f *testing.F) {
	for _, name := range []string{"generations/1", "generations/01", "generations/-1", "generations/1/x", "items/2/sandboxes/a", ""} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		for _, number := range complete([]string{name}) {
			if number < 1 || generationBundle(number) != name {
				t.Fatalf("%q is taken for generation %d", name, number)
			}
		}
	})
}
