package envfile

import (
	"encoding/binary"
	"flag"
	"maps"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"
	"unicode/utf8"

	"pgregory.net/rapid"
)

func init() {
	_ = flag.Set("rapid.seed", "1") // The command line can still override it.
}

const sample = `# A comment, with a ' and an =.
PLAIN=one two
export EXPORTED=yes
export=a name
  SPACED = padded  # why
EMPTY=
ONLY_COMMENT= # nothing
HASH=#fff/a#b
URL=postgres://u:p@h/db?a=b
LITERAL=$HOME ${HOME} $(id) C:\new
SINGLE='a \n "b" # c'
DOUBLE=" a\n\"b\" \\ \$ \d " # why
PEM="-----BEGIN-----
# é 😀
-----END-----"
TWICE=1
TWICE=2`

var sampleVars = map[string]string{
	"PLAIN": "one two", "EXPORTED": "yes", "export": "a name", "SPACED": "padded", "EMPTY": "", "ONLY_COMMENT": "",
	"HASH": "#fff/a#b", "URL": "postgres://u:p@h/db?a=b", "LITERAL": `$HOME ${HOME} $(id) C:\new`, "SINGLE": `a \n "b" # c`,
	"DOUBLE": " a\n\"b\" \\ $ \\d ", "PEM": "-----BEGIN-----\n# é 😀\n-----END-----", "TWICE": "2",
}

func inUTF16(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestEveryWayOfSaving(t *testing.T) {
	crlf := strings.ReplaceAll(sample, "\n", "\r\n")
	for name, text := range map[string]string{
		"plain": sample, "BOM": "\ufeff" + sample, "CRLF": crlf + "\r\n", "CR": strings.ReplaceAll(sample, "\n", "\r"),
		"UTF-16LE": inUTF16(binary.LittleEndian, crlf), "UTF-16BE": inUTF16(binary.BigEndian, sample),
		"joined": "TWICE=0\n\ufeff" + sample, "stray spaces": "\n \t\n\u00a0" + sample + "\u00a0 \t\n\n", "Latin-1 comment": "# caf\xe9\n" + sample,
	} {
		if got, err := Parse([]byte(text)); err != nil || !maps.Equal(got, sampleVars) {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestErrorsGiveTheLineAndNoValue(t *testing.T) {
	for text, want := range map[string]string{
		"A=1\n\nsecret":                   "line 3: expected NAME=value",
		"A='x\ny'\r\nsecret/+==":          "line 3: the name",
		"A: secret":                       "line 1: expected NAME=value",
		"=secret":                         "line 1: the name",
		"#\nA=\"secret\nB=2":              "line 2: the value's quote is never closed",
		"A='secret's'":                    "line 1: text follows",
		"A=“secret”":                      "line 1: the value starts with a curly quote",
		"A=secret\xe9":                    "line 1: this is not UTF-8",
		"A\x00=\x00secret":                "line 1: this is not UTF-8",
		"\xff\xfeA\x00=":                  "UTF-16",
		strings.Repeat("secret", MaxSize): "1 MiB",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
}

func TestEndlessFileIsRefused(t *testing.T) {
	if _, err := Read("/dev/zero"); err == nil || !strings.Contains(err.Error(), "1 MiB") {
		t.Fatal(err)
	}
}

func format(vars map[string]string) []byte {
	var b strings.Builder
	for name, value := range vars {
		b.WriteString(name + `="` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\r", `\r`).Replace(value) + "\"\n")
	}
	return []byte(b.String())
}

func TestQuotedValuesSurvive(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values := rapid.Map(rapid.String(), func(s string) string { return strings.ReplaceAll(s, "\x00", "") })
		vars := rapid.MapOf(rapid.StringMatching(`[A-Z_][A-Z0-9_]*`), values).Draw(t, "vars")
		if got, err := Parse(format(vars)); err != nil || !maps.Equal(got, vars) {
			t.Fatalf("got %q, %v", got, err)
		}
	})
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte(inUTF16(binary.LittleEndian, sample)))
	located := regexp.MustCompile(`^line \d+: |UTF-16|MiB`)
	f.Fuzz(func(t *testing.T, data []byte) {
		vars, err := Parse(data)
		if err != nil {
			if !located.MatchString(err.Error()) {
				t.Fatalf("%v names no line", err)
			}
			return
		}
		for name, value := range vars {
			if !validName.MatchString(name) || !utf8.ValidString(value) || strings.ContainsRune(value, 0) {
				t.Fatalf("%q=%q cannot be in an environment", name, value)
			}
		}
		if text := format(vars); len(text) <= MaxSize {
			if again, err := Parse(text); err != nil || !maps.Equal(again, vars) {
				t.Fatalf("%q came back as %q, %v", vars, again, err)
			}
		}
	})
}
