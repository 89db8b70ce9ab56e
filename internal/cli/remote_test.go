package cli

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/client"
)

func TestParseForwarding(t *testing.T) {
	for text, want := range map[string]forwarding{
		"5432": {"127.0.0.1:5432", 5432}, "0:80": {"127.0.0.1:0", 80}, "0.0.0.0:8080:80": {"0.0.0.0:8080", 80}, "[::1]:1:2": {"[::1]:1", 2},
		"": {}, "0": {}, "80:": {}, ":80": {}, "::80": {}, ":8080:80": {}, "65536": {}, "-1": {}, "localhost:80": {}, "1:49983": {},
	} {
		if got, err := parseForwarding(text); got != want || (err == nil) == (want == forwarding{}) {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}

func FuzzParseForwarding(f *testing.F) {
	f.Add("[::1]:8080:80")
	f.Fuzz(func(t *testing.T, text string) {
		if got, err := parseForwarding(text); err == nil {
			if again, err := parseForwarding(fmt.Sprintf("%s:%d", got.Address, got.Port)); again != got {
				t.Fatalf("%q is %v, and then %v, %v", text, got, again, err)
			}
		}
	})
}

func TestServerURL(t *testing.T) {
	for typed, want := range map[string]string{
		" A.test\r\n": "https://a.test", "HTTPS://a.test:443/": "https://a.test", "a.test:8443/torpor/": "https://a.test:8443/torpor",
		"http://[::1]:80": "http://[::1]", "http://a.test:443": "http://a.test:443",
		"": "", "ftp://a.test": "", "me:secret@a.test": "", "a.test?key=1": "", "a b": "",
	} {
		got, err := serverURL(typed)
		if _, refused := client.New(got, ""); got != want || (err == nil) != (refused == nil) {
			t.Errorf("%q: got %q, %v", typed, got, err)
		}
	}
}

func TestShellWord(t *testing.T) {
	words := []string{"/usr/bin/torpor", "a b", "it's", `$(x) "y" \ *`, "~", "#", "é;"}
	line := "printf '%s\\n'"
	for _, word := range words {
		line += " " + shellWord(word)
	}
	if output, err := exec.Command("sh", "-c", line).Output(); string(output) != strings.Join(words, "\n")+"\n" {
		t.Errorf("%s printed %q, %v", line, output, err)
	}
}
