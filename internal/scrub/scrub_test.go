package scrub

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/base64"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

const secret, shown = "sk-real/0123+4567", "sk-stand-in-abcdefgh"

func replacer(pairs ...string) *Replacer {
	r := new(Replacer)
	for ; len(pairs) > 0; pairs = pairs[2:] {
		r.Add(pairs[0], pairs[1])
	}
	return r
}

func TestSpellings(t *testing.T) {
	const odd = `p&ss "w/rd" <é>`
	r := replacer(odd, shown)
	quoted, _ := json.Marshal(odd)
	for text, want := range map[string]string{
		"a" + odd + odd: "a" + shown + shown, string(quoted): `"` + shown + `"`, url.QueryEscape(odd): shown, odd[1:]: odd[1:],
		base64.StdEncoding.EncodeToString([]byte(odd)): base64.StdEncoding.EncodeToString([]byte(shown)),
	} {
		if got := r.String(text); got != want {
			t.Errorf("%q became %q, want %q", text, got, want)
		}
	}
	for _, before := range []string{"a:", "ab:", "abc:"} {
		got := r.String(base64.URLEncoding.EncodeToString([]byte(before + odd + "!")))
		if decoded, _ := base64.RawURLEncoding.DecodeString(strings.TrimRight(got, "=")); !bytes.Contains(decoded, []byte(shown[1:len(shown)-2])) {
			t.Errorf("after %q, base64 decodes to %q", before, decoded)
		}
	}
}

func TestAnySplitScrubsAlike(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		word := rapid.StringMatching(`[ab ]{1,5}`)
		first, second := word.Draw(t, "first"), word.Draw(t, "second")
		pieces := rapid.SliceOf(rapid.StringMatching(`[ab \n]{0,6}`)).Draw(t, "pieces")
		r := replacer(first, "1", second, "22")
		s := stream{r: r}
		var got []byte
		for _, piece := range pieces {
			got = append(got, s.next([]byte(piece), r.wordStart)...)
			if rapid.Bool().Draw(t, "silence") {
				got = append(got, s.next(nil, r.prefixStart)...)
			}
		}
		got = append(got, s.next(nil, holdNothing)...)
		model := strings.NewReplacer(first, "1", second, "22")
		if len(second) > len(first) {
			model = strings.NewReplacer(second, "22", first, "1")
		}
		if want := model.Replace(strings.Join(pieces, "")); string(got) != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	})
}

func TestWhatIsHeldBackTellsNothingOfTheSecret(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for guess, afterSilence := range map[string]string{"sk-r": "try ", "sk-x": "try sk-x"} {
			var out bytes.Buffer
			w := replacer(secret, shown).NewWriter(&out)
			_, _ = io.WriteString(w, "try "+guess)
			if out.String() != "try " {
				t.Errorf("of the guess %q, %q passed at once", guess, &out)
			}
			time.Sleep(2 * quiet)
			synctest.Wait()
			if out.String() != afterSilence {
				t.Errorf("after a silence, %q had passed", &out)
			}
			if err := w.Close(); err != nil || out.String() != "try "+guess {
				t.Errorf("at the end: %q, %v", &out, err)
			}
		}
	})
}

func TestDecode(t *testing.T) {
	pack := func(text string, open func(io.Writer) io.WriteCloser) string {
		var out strings.Builder
		w := open(&out)
		_, _ = io.WriteString(w, text)
		w.Close()
		return out.String()
	}
	zipped := pack("text", func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) })
	for _, c := range [][3]string{
		{"GZIP", zipped + zipped, "texttext"},
		{"gzip, identity, deflate", pack(zipped, func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) }), "text"},
		{"deflate", pack("text", func(w io.Writer) io.WriteCloser { f, _ := flate.NewWriter(w, 1); return f }), "text"},
		{"gzip", "", ""},
		{"gzip", zipped[:len(zipped)-3], "error"},
		{"gzip", "plain text", "error"},
		{"gzip,gzip,gzip", "", "error"},
		{"compress", "", "error"},
	} {
		var got []byte
		var body io.Reader
		codings, err := ParseCodings(http.Header{"Content-Encoding": {c[0]}})
		if err == nil {
			body, err = codings.Decode(strings.NewReader(c[1]))
		}
		if err == nil {
			got, err = io.ReadAll(body)
		}
		if err != nil {
			got = []byte("error")
		}
		if string(got) != c[2] {
			t.Errorf("%s: got %q, %v", c[0], got, err)
		}
	}
}

func TestWebSocketFragments(t *testing.T) {
	const text, ping = 0x01, 0x09
	var out bytes.Buffer
	err := replacer(secret, shown).CopyWebSocket(&out, bytes.NewReader(bytes.Join([][]byte{
		frame(text, []byte("a "+secret[:5])), frame(finalBit|ping, []byte(secret)), frame(finalBit, []byte(secret[5:])),
		frame(finalBit|opClose, []byte("\x03\xe8"+secret+strings.Repeat("é", 53))),
	}, nil)))
	want := bytes.Join([][]byte{
		frame(text, []byte("a ")), frame(finalBit|ping, []byte(shown)), frame(finalBit, []byte(shown)),
		frame(finalBit|opClose, []byte("\x03\xe8"+shown+strings.Repeat("é", 51))),
	}, nil)
	if err != nil || !bytes.Equal(out.Bytes(), want) {
		t.Errorf("got %q, %v", &out, err)
	}
}

func FuzzWebSocket(f *testing.F) {
	f.Add(frame(finalBit|1, []byte("<"+secret+">")))
	f.Add(append(frame(2, []byte(secret[:3])), frame(finalBit, []byte(secret[3:]+strings.Repeat("x", 200)))...))
	r := replacer(secret, shown)
	f.Fuzz(func(t *testing.T, wire []byte) {
		var out bytes.Buffer
		_ = r.CopyWebSocket(&out, bytes.NewReader(wire))
		var message []byte
		for out.Len() > 0 {
			first, size, err := readFrameHead(&out)
			if err != nil || size > uint64(out.Len()) {
				t.Fatalf("a malformed frame was written: %v", err)
			}
			payload := out.Next(int(size))
			if first&controlBit == 0 {
				message = append(message, payload...)
				if payload = message; first&finalBit != 0 {
					message = nil
				}
			}
			if bytes.Contains(payload, []byte(secret)) {
				t.Fatal("the secret passed")
			}
		}
	})
}
