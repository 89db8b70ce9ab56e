// Package scrub takes secrets out of what a host sends back: headers, streams,
// compressed bodies and WebSocket messages.
package scrub

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"html"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// minDistinct is the shortest secret that is also sought in base64 and in header
// names. A shorter one would be found there by chance.
const minDistinct = 8

// Replacer replaces secrets. The zero value replaces nothing. Once all are added
// it is safe for concurrent use.
type Replacer struct {
	pairs   []pair
	longest int
	loose   bool // some text has a byte that is no tokenByte
}

type pair struct{ from, to []byte }

// spellings are the ways in which a host may write a text that it echoes.
var spellings = []func(string) string{
	func(s string) string { return s },
	url.QueryEscape,
	url.PathEscape,
	func(s string) string { return strings.ReplaceAll(url.QueryEscape(s), "%2F", "/") },
	html.EscapeString,
	func(s string) string { return jsonString(s, true) },
	func(s string) string { return jsonString(s, false) },
	func(s string) string { return strings.ReplaceAll(jsonString(s, false), "/", `\/`) },
}

func jsonString(s string, escapeHTML bool) string {
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(escapeHTML)
	_ = encoder.Encode(s) // a string always encodes
	return out.String()[1 : out.Len()-2]
}

// Add has secret replaced by shown, in each of its spellings. If a secret is
// added twice, the first call holds.
func (r *Replacer) Add(secret, shown string) {
	if secret == "" || r.has(secret) {
		return
	}
	for _, spell := range spellings {
		if from := spell(secret); !r.has(from) {
			r.add(from, spell(shown))
		}
	}
	if len(secret) < minDistinct {
		return
	}
	for _, encoding := range []*base64.Encoding{base64.StdEncoding, base64.URLEncoding} {
		r.add(encoding.EncodeToString([]byte(secret)), encoding.EncodeToString([]byte(shown)))
		for offset := range 3 {
			r.add(within(encoding, secret, offset), within(encoding, shown, offset))
		}
	}
}

// within returns the characters that s alone decides, when it lies offset bytes
// into a longer text that is encoded.
func within(encoding *base64.Encoding, s string, offset int) string {
	encoded := encoding.EncodeToString(append(make([]byte, offset), s...))
	end := (offset + len(s)) * 8 / 6
	return encoded[min((offset*8+5)/6, end):end]
}

func (r *Replacer) has(from string) bool {
	return slices.ContainsFunc(r.pairs, func(p pair) bool { return string(p.from) == from })
}

func (r *Replacer) add(from, to string) {
	if r.has(from) {
		return
	}
	p := pair{[]byte(from), []byte(to)}
	r.pairs = append(r.pairs, p)
	r.longest = max(r.longest, len(from))
	r.loose = r.loose || slices.ContainsFunc(p.from, func(b byte) bool { return !tokenByte(b) })
}

// tokenByte reports whether b is found in the usual keys, escaped or not.
func tokenByte(b byte) bool {
	return 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z' || '0' <= b && b <= '9' || strings.IndexByte(`-_.~+/=%\`, b) >= 0
}

// Empty reports whether there is nothing to replace.
func (r *Replacer) Empty() bool { return len(r.pairs) == 0 }

// Bytes returns a scrubbed copy of text.
func (r *Replacer) Bytes(text []byte) []byte {
	out, _ := r.replace(nil, text, len(text))
	return out
}

// String returns s, scrubbed.
func (r *Replacer) String(s string) string {
	if !slices.ContainsFunc(r.pairs, func(p pair) bool { return len(p.from) <= len(s) }) {
		return s
	}
	return string(r.Bytes([]byte(s)))
}

// Header scrubs the values of h, and drops the fields with a secret in their name.
func (r *Replacer) Header(h http.Header) {
	for name, values := range h {
		if slices.ContainsFunc(r.pairs, func(p pair) bool {
			return len(p.from) >= minDistinct && len(p.from) <= len(name) && bytes.Contains(bytes.ToLower([]byte(name)), bytes.ToLower(p.from))
		}) {
			delete(h, name)
		}
		for i, value := range values {
			values[i] = r.String(value)
		}
	}
}

// replace appends to out the scrubbed form of text up to limit, or to the end of
// a secret that starts before limit, and returns the rest of text. The secret
// that starts first wins, and of those the longest.
func (r *Replacer) replace(out, text []byte, limit int) (_, rest []byte) {
	// Where each is next found, so that many hits do not cost a search for all.
	next := make([]int, len(r.pairs))
	for i := range next {
		next[i] = -1
	}
	done := 0
	for done < limit {
		best := -1
		for i, p := range r.pairs {
			if next[i] < done {
				next[i] = len(text)
				if at := bytes.Index(text[done:], p.from); at >= 0 {
					next[i] = done + at
				}
			}
			if next[i] < limit && (best < 0 || next[i] < next[best] || next[i] == next[best] && len(p.from) > len(r.pairs[best].from)) {
				best = i
			}
		}
		if best < 0 {
			return append(out, text[done:limit]...), text[limit:]
		}
		out = append(append(out, text[done:next[best]]...), r.pairs[best].to...)
		done = next[best] + len(r.pairs[best].from)
	}
	return out, text[done:]
}

// wordStart returns where the run of bytes starts that ends text and might, by
// their kind alone, begin a secret.
func (r *Replacer) wordStart(text []byte) int {
	i := len(text)
	for i > 0 && len(text)-i < r.longest-1 && (tokenByte(text[i-1]) || r.loose && text[i-1] != '\n' && text[i-1] != '\r') {
		i--
	}
	return i
}

// prefixStart returns where the longest end of text starts that does begin a secret.
func (r *Replacer) prefixStart(text []byte) int {
	for i := r.wordStart(text); i < len(text); i++ {
		if slices.ContainsFunc(r.pairs, func(p pair) bool { return len(p.from) > len(text)-i && bytes.HasPrefix(p.from, text[i:]) }) {
			return i
		}
	}
	return len(text)
}
