package httpapi

import (
	"bytes"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

func FuzzTextEncoder(f *testing.F) {
	for _, seed := range []string{"", "a\"\\\r\n\t\x00\x7f", "é€🙂", "\u0085\u2028\u2029\ufffd", "\xf0\x9f\x99", "\xe2\x82a\xff\xed\xa0\x80"} {
		f.Add([]byte(seed), uint8(0), uint8(5))
	}
	f.Fuzz(func(t *testing.T, data []byte, step, room uint8) {
		decode := func(quoted []byte) (text string) {
			if err := json.Unmarshal(quoted, &text); err != nil || !utf8.Valid(quoted) {
				t.Fatalf("%q is no JSON string: %v", quoted, err)
			}
			return text
		}
		// Each piece must be a string by itself, as each event is.
		piece := func(e *textEncoder, data []byte, last bool, room int) (string, bool) {
			out, fit := e.encode([]byte{'"'}, data, last, room)
			if len(out)-1 > room || bytes.ContainsAny(out, "\r\n\u0085\u2028\u2029") {
				t.Fatalf("%q breaks a line or is over %d bytes", out, room)
			}
			return decode(append(out, '"')), fit
		}
		standard, _ := json.Marshal(string(data))
		want, got, e := decode(standard), "", &textEncoder{}
		for chunk := range slices.Chunk(data, int(step)+1) {
			text, _ := piece(e, chunk, false, math.MaxInt)
			got += text
		}
		if text, _ := piece(e, nil, true, math.MaxInt); got+text != want {
			t.Fatalf("got %q, want %q", got+text, want)
		}
		if text, fit := piece(e, data, true, int(room)); !strings.HasPrefix(want, text) || fit != (text == want) {
			t.Fatalf("with room for %d: %q, fit %v", room, text, fit)
		}
	})
}
