package cli

import (
	"bytes"
	"errors"
	"flag"
	"path"
	"slices"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"pgregory.net/rapid"

	"github.com/torpor-sandbox/torpor/api"
)

func init() {
	_ = flag.Set("rapid.seed", "1") // The command line can still override it.
}

func TestEveryCommandHasAnExample(t *testing.T) {
	var check func(*cobra.Command)
	check = func(cmd *cobra.Command) {
		if cmd.Name() == "help" || cmd.Name() == "completion" {
			return
		}
		if !strings.Contains(cmd.Example, cmd.CommandPath()) || cmd.Short == "" {
			t.Errorf("%s lacks a summary or an example of itself", cmd.CommandPath())
		}
		for _, sub := range cmd.Commands() {
			check(sub)
		}
	}
	check(newRoot(nil))
}

func TestParseSeconds(t *testing.T) {
	for text, want := range map[string]int{"0": 0, "90": 90, "10m": 600, "1h30m": 5400, "7d": 604800, "0.5d": 43200, "1ms": 1} {
		if got, err := parseSeconds(text); got != want || err != nil {
			t.Errorf("%s: got %d, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "-1", "-5m", "d", "10 minutes", "NaN", "Inf", "1e30", "1,5h"} {
		if got, err := parseSeconds(text); err == nil {
			t.Errorf("%q was read as %d", text, got)
		}
	}
}

func TestEscapeLeavesOnlyText(t *testing.T) {
	if got, want := escape("é \"a\\b\"\t\x1b[2J\u009b\u202e\xff"), `é "a\b"\t\x1b[2J\u009b\u202e\xff`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	rapid.Check(t, func(t *rapid.T) {
		if got := escape(string(rapid.SliceOf(rapid.Byte()).Draw(t, "text"))); !utf8.ValidString(got) || strings.ContainsFunc(got, unicode.IsControl) {
			t.Fatalf("%q", got)
		}
	})
}

func TestDetachKeysAreFoundHoweverSplit(t *testing.T) {
	key := rapid.ByteRange('a', 'c')
	rapid.Check(t, func(t *rapid.T) {
		scanner := keyScanner{keys: rapid.SliceOfN(key, 1, 3).Draw(t, "keys")}
		pieces := rapid.SliceOf(rapid.SliceOfN(key, 0, 3)).Draw(t, "pieces")
		var got, pass []byte
		var found bool
		for _, piece := range pieces {
			pass, found = scanner.scan(piece)
			if got = append(got, pass...); found {
				break
			}
		}
		want, _, wantFound := bytes.Cut(slices.Concat(pieces...), scanner.keys)
		if got = append(got, scanner.flush()...); !bytes.Equal(got, want) || found != wantFound {
			t.Fatalf("passed %q, found %v", got, found)
		}
	})
}

func TestWhatANameMeans(t *testing.T) {
	lineage := []api.LineageEntry{
		{ID: "db001111", Name: "web"}, {ID: "db002222", Name: "cafe"}, {ID: "cafe3333", Name: "twin"},
		{ID: "44444444", Name: "twin"}, {ID: "55555555", Name: "web", Status: deleted},
	}
	for ref, want := range map[string]string{"web": "db001111", "db001": "db001111", "cafe": "db002222", "cafe3": "cafe3333", "5555": "55555555"} {
		if got, err := findInLineage(lineage, "", ref); got.ID != want {
			t.Errorf("%s: got %q, %v", ref, got.ID, err)
		}
	}
	for ref, want := range map[string]error{"db": errNoMatch, "we": errNoMatch, "db00": errAmbiguous, "twin": errAmbiguous} {
		if _, err := findInLineage(lineage, "", ref); !errors.Is(err, want) {
			t.Errorf("%s: got %v", ref, err)
		}
	}
}

func TestParsePlace(t *testing.T) {
	for typed, want := range map[string]place{
		"dev:":        {ref: "dev", path: "/home/user"},
		"dev:~/a:b":   {ref: "dev", path: "/home/user/a:b", name: "a:b"},
		"dev:../x/":   {ref: "dev", path: "/home/x", name: "x", slash: true},
		"dev:/src/.":  {ref: "dev", path: "/src", slash: true},
		"dev:-":       {ref: "dev", path: "/home/user/-", name: "-"},
		"./12:30.log": {path: "./12:30.log", name: "12:30.log"},
		"-":           {path: "-"},
	} {
		want.typed = typed
		if got, err := parsePlace(typed); got != want || err != nil {
			t.Errorf("got %+v, %v, want %+v", got, err, want)
		}
	}
}

func FuzzArguments(f *testing.F) {
	for _, seed := range []string{"dev:~/../a/.", "1h30m", "ctrl-p,x", "7d"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if p, err := parsePlace(text); err == nil && (p.name == ".." || strings.Contains(p.name, "/") || (p.ref != "" && !path.IsAbs(p.path))) {
			t.Fatalf("%+v", p)
		}
		if seconds, _ := parseSeconds(text); seconds < 0 {
			t.Fatal(seconds)
		}
		var keys detachKeys
		if keys.Set(text) == nil && (len(keys.keys) == 0) != (text == "none") {
			t.Fatalf("%+v", keys)
		}
	})
}
