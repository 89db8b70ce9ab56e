package gateway

import (
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

func init() {
	_ = flag.Set("rapid.seed", "1") // the command line can still override it
}

func loadNames(t testing.TB, limit int, file string) *nameTable {
	t.Helper()
	table := newNameTable(limit, func(err error) { t.Error(err) })
	check(t, table.use(file))
	return table
}

func (t *nameTable) contents() string {
	all := map[string]string{}
	for addr, e := range t.byAddr {
		all[addr.String()] = e.Value.(binding).name
	}
	return fmt.Sprint(all)
}

func TestNameFileAlwaysMatchesTable(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		const limit = 4
		file := filepath.Join(t.TempDir(), "names")
		table := loadNames(t, limit, file)
		given := map[netip.Addr]string{}
		for _, n := range rapid.SliceOfN(rapid.IntRange(0, 9), 1, 30).Draw(rt, "names") {
			name := fmt.Sprintf("n%d.test", n)
			addr := table.addr(name)
			if old, used := given[addr]; used && old != name || !syntheticRange.Contains(addr) || table.addr(name) != addr {
				rt.Fatalf("%s got %s, once %q", name, addr, old)
			}
			given[addr] = name
			loaded := loadNames(t, limit, file)
			if loaded.contents() != table.contents() || len(table.byAddr) > limit || loaded.lines > 4*limit {
				rt.Fatalf("table %s; file of %d lines %s", table.contents(), loaded.lines, loaded.contents())
			}
			if rapid.Bool().Draw(rt, "restart") {
				table = loaded
			}
		}
	})
}

func TestNameInUseOutlivesAWholeCycle(t *testing.T) {
	table := newNameTable(4, nil)
	hot := table.addr("hot.test")
	for i := range 140_000 {
		addr := table.addr(fmt.Sprint(i))
		if name, _ := table.name(hot); name != "hot.test" || !syntheticRange.Contains(addr) {
			t.Fatalf("name %d got %s, and %s is now %q", i, addr, hot, name)
		}
	}
}

func TestNameFileIsLazyAndToleratesATornTail(t *testing.T) {
	file := filepath.Join(t.TempDir(), "names")
	table := loadNames(t, maxNames, file)
	if _, err := os.Stat(file); err == nil {
		t.Error("the file was made before any name")
	}
	first, second := table.addr("first.test"), table.addr("second.test")
	whole, err := os.ReadFile(file)
	check(t, err)
	for size := strings.Index(string(whole), "\n") + 1; size < len(whole); size++ {
		check(t, os.WriteFile(file, whole[:size], 0o600))
		torn := loadNames(t, maxNames, file)
		if name, ok := torn.name(second); ok {
			t.Errorf("a torn line gave %q", name)
		}
		third := torn.addr("third.test")
		equal(t, "after repair", loadNames(t, maxNames, file).contents(),
			fmt.Sprint(map[string]string{first.String(): "first.test", third.String(): "third.test"}))
	}
}

func TestNamesFromBeforeTheFileAreKept(t *testing.T) {
	for _, text := range []string{"", "add 198.18.0.0 saved.test\n"} {
		file := filepath.Join(t.TempDir(), "names")
		check(t, os.WriteFile(file, []byte(text), 0o600))
		table := newNameTable(maxNames, func(err error) { t.Error(err) })
		early := table.addr("early.test")
		check(t, table.use(file))
		equal(t, "address", table.addr("early.test"), early)
		equal(t, "names", len(table.byAddr), 1+strings.Count(text, "\n"))
		equal(t, "file", loadNames(t, maxNames, file).contents(), table.contents())
	}
}

func FuzzNameFile(f *testing.F) {
	f.Add("add 198.18.0.1 a.test\ndrop 198.18.0.1\nadd 198.18.0.2 b\nadd 198.18.0.3 b\nlast 198.19.255.254\nadd 10.0.0.1 c\nadd 198.")
	f.Fuzz(func(t *testing.T, text string) {
		table := newNameTable(4, nil)
		for line := range strings.Lines(text) {
			table.replayLocked(line)
		}
		table.addr("new.test")
		if len(table.byAddr) > 4 || len(table.byAddr) != table.recent.Len() {
			t.Errorf("table %s", table.contents())
		}
		for name, e := range table.byName {
			if b := e.Value.(binding); !egress.ValidName(name) || !syntheticRange.Contains(b.addr) || table.byAddr[b.addr] != e {
				t.Errorf("%q has %v", name, b)
			}
		}
	})
}
