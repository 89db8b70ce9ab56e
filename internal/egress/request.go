package egress

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// maxPathSize bounds the work of matching one request.
const maxPathSize = 4096

// Many servers let these headers stand in for the method and the path.
var (
	methodHeaders = []string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}
	pathHeaders   = []string{"X-Original-Url", "X-Rewrite-Url"}
)

// Request is what HTTP rules look at: each method and path that a server might
// take a request to have.
type Request struct{ methods, paths []string }

// NewRequest describes r as it will be sent on.
func NewRequest(r *http.Request) Request {
	req := Request{methods: []string{strings.ToUpper(r.Method)}, paths: []string{r.URL.EscapedPath()}}
	addMethod := func(list string) {
		for method := range strings.SplitSeq(list, ",") {
			if len(req.methods) <= maxOverrides {
				req.methods = appendNew(req.methods, strings.ToUpper(strings.TrimSpace(method)))
			}
		}
	}
	for name, values := range r.Header {
		name = http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-")) // CGI reads both alike
		for _, value := range values {
			if slices.Contains(methodHeaders, name) {
				addMethod(value)
			} else if slices.Contains(pathHeaders, name) && len(req.paths) <= maxOverrides {
				path, _, _ := strings.Cut(value, "?")
				req.paths = appendNew(req.paths, path)
			}
		}
	}
	for pair := range strings.FieldsFuncSeq(r.URL.RawQuery, func(r rune) bool { return r == '&' || r == ';' }) {
		if key, value, _ := strings.Cut(pair, "="); unescape(key) == "_method" {
			addMethod(unescape(value))
		}
	}
	return req
}

// maxOverrides is the most methods or paths that one request may claim.
const maxOverrides = 2

// Inspects reports whether host has HTTP rules.
func (f *Filter) Inspects(host string) bool {
	return slices.ContainsFunc(f.http, func(m httpMatcher) bool { return covers(m.Host, host) })
}

// JudgeHTTP decides on a request to host. Servers read one path in many ways, so
// the request must be allowed in all of them.
func (f *Filter) JudgeHTTP(host string, req Request) Decision {
	var rules []*httpMatcher
	for i := range f.http {
		if covers(f.http[i].Host, host) {
			rules = append(rules, &f.http[i])
		}
	}
	if len(rules) == 0 {
		return Decision{Allowed: true, Match: MatchDefault}
	}
	if max(len(req.methods), len(req.paths)) > maxOverrides {
		return Decision{Match: MatchHTTP, Reason: host + " has HTTP rules, and the request overrides its method or path more than once"}
	}
	for _, path := range req.paths {
		if problem := checkPath(path); problem != "" {
			return Decision{Match: MatchHTTP, Reason: fmt.Sprintf("%s has HTTP rules, which cannot judge a path that %s", host, problem)}
		}
		for way := range readings {
			segments := way.split(path)
			for _, method := range req.methods {
				if why := firstMatch(rules, method, way, segments); why != "" {
					return Decision{Match: MatchHTTP, Reason: fmt.Sprintf("%.32s %s%.200s %s", method, host, path, why)}
				}
			}
		}
	}
	return Decision{Allowed: true, Match: MatchHTTP}
}

// firstMatch returns why a request is blocked, or nothing.
func firstMatch(rules []*httpMatcher, method string, way reading, segments []string) string {
	var why string
	for _, rule := range rules {
		switch matches := rule.matches(method, way, segments); {
		case matches && rule.Action == Allow:
			return ""
		case matches:
			return "is blocked by the sandbox's HTTP rule: " + rule.String()
		case rule.Action == Allow:
			why = "matches none of the allow rules in the sandbox's http_rules"
		}
	}
	return why
}

type httpMatcher struct {
	HTTPRule
	patterns [readings][]string
}

func newHTTPMatcher(rule HTTPRule) httpMatcher {
	m := httpMatcher{HTTPRule: rule}
	for way := range readings {
		m.patterns[way] = way.split(rule.Path)
	}
	return m
}

func (m *httpMatcher) matches(method string, way reading, segments []string) bool {
	if len(m.Methods) > 0 && !slices.Contains(m.Methods, method) && (method != http.MethodHead || !slices.Contains(m.Methods, http.MethodGet)) {
		return false
	}
	pattern := m.patterns[way]
	return m.Path == "" || glob(len(pattern), len(segments),
		func(p int) bool { return pattern[p] == "**" },
		func(p, s int) bool { return globSegment(pattern[p], segments[s]) })
}

func globSegment(pattern, text string) bool {
	return glob(len(pattern), len(text), func(p int) bool { return pattern[p] == '*' }, func(p, t int) bool { return pattern[p] == text[t] })
}

// glob matches a pattern of np items, of which some are stars, to a text of nt.
func glob(np, nt int, star func(p int) bool, same func(p, t int) bool) bool {
	p, t, lastStar, resume := 0, 0, -1, 0
	for t < nt {
		switch {
		case p < np && star(p):
			lastStar, resume = p, t
			p++
		case p < np && same(p, t):
			p++
			t++
		case lastStar >= 0:
			resume++
			p, t = lastStar+1, resume
		default:
			return false
		}
	}
	for p < np && star(p) {
		p++
	}
	return p == np
}

// reading is one way to read a path: a set of liberties that servers take. All
// readings decode escapes once and skip empty segments.
type reading int

const (
	decodeFirst reading = 1 << iota // escapes are decoded to the end, so %2F and \ part segments and %3F ends the path
	trimSegment                     // ";parameters" and final dots and spaces do not count
	foldCase
	readings // how many there are
)

func (way reading) split(path string) []string {
	if way&decodeFirst != 0 {
		path = decodeAll(path)
		if i := strings.IndexAny(path, "?#"); i >= 0 {
			path = path[:i]
		}
	}
	var segments []string
	for segment := range strings.SplitSeq(path, "/") {
		segment = unescape(segment)
		if way&trimSegment != 0 {
			segment, _, _ = strings.Cut(segment, ";")
			segment = strings.TrimRight(segment, ". ")
		}
		if way&foldCase != 0 {
			segment = strings.ToLower(strings.ToUpper(segment))
		}
		if segment != "" {
			segments = append(segments, segment)
		}
	}
	return segments
}

// checkPath names what makes a path unsafe to match, if anything.
func checkPath(path string) string {
	if len(path) > maxPathSize {
		return fmt.Sprintf("is longer than %d bytes", maxPathSize)
	}
	if !strings.HasPrefix(path, "/") {
		return "does not start with /"
	}
	if path = decodeAll(path); unescape(path) != path {
		return "is escaped too many times"
	}
	if strings.ContainsFunc(path, func(r rune) bool { return r < ' ' || r == 0x7f }) {
		return "has a control character"
	}
	for segment := range strings.SplitSeq(path, "/") {
		if i := strings.IndexAny(segment, ";?#"); i >= 0 {
			segment = segment[:i]
		}
		if segment = strings.TrimSpace(segment); segment == "." || segment == ".." {
			return "has a . or .. segment"
		}
	}
	return ""
}

func decodeAll(path string) string {
	return strings.ReplaceAll(unescape(unescape(unescape(path))), `\`, "/")
}

// unescape decodes the escapes that are well formed, and keeps the rest.
func unescape(s string) string {
	if !strings.Contains(s, "%") {
		return s
	}
	var out strings.Builder
	for i := 0; i < len(s); i++ {
		if s[i] == '%' && i+3 <= len(s) {
			if decoded, err := url.PathUnescape(s[i : i+3]); err == nil {
				out.WriteString(decoded)
				i += 2
				continue
			}
		}
		out.WriteByte(s[i])
	}
	return out.String()
}
