package egress

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"reflect"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestNormalize(t *testing.T) {
	got, err := Rules{
		AllowOut: []string{"\ufeff API.Example.com. \r", "api.example.com", "*.X.com", "1.2.3.4", "1.2.3.4/24", "::ffff:1.2.3.0/120", "bücher.example", "2001:DB8::1"},
		DenyOut:  []string{"0.0.0.0/0"},
		HTTP:     []HTTPRule{{Host: "X.com", Action: "Deny ", Methods: []string{"put", "PUT"}, Path: " /a/**"}},
	}.Normalize()
	const want = "{[api.example.com *.x.com 1.2.3.4 1.2.3.0/24 xn--bcher-kva.example 2001:db8::1] [0.0.0.0/0] [deny PUT x.com/a/**]}"
	if err != nil || fmt.Sprint(got) != want {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestBadRulesNameTheCure(t *testing.T) {
	for entry, want := range map[string]string{
		"": "want a host name", "*": "wildcard", "a.*.com": "wildcard", "*x.com": "wildcard", "https://x.com": "no scheme", "x.com:443": "no scheme",
		"1.2.3.4/33": "prefix length", "1.2.3": "ends in a number", "010.1.1.1": "ends in a number", "a.com,b.com": "one host to an entry", "fe80::1%eth0": "bare host",
	} {
		if _, err := (Rules{AllowOut: []string{entry}}).Normalize(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, want %q", entry, err, want)
		}
	}
	for text, want := range map[string]string{
		"x.com": "want allow or deny", "block x.com": "want allow or deny", "deny * x.com": "leave methods out", "deny x.com/a?b": "query",
		"deny x.com/a**": "whole segment", "deny x.com/a/../b": ".. segment", "deny x.com//": "empty", "deny https://x.com/": "no scheme",
	} {
		if _, err := ParseHTTPRule(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, want %q", text, err, want)
		}
	}
	_, err := Rules{AllowOut: []string{"*", "ok.com"}, DenyOut: []string{"x.com"}, HTTP: []HTTPRule{{}}}.Normalize()
	if err == nil || strings.Count(err.Error(), "\n") != 3 || !strings.Contains(err.Error(), "list the others in allow_out") {
		t.Errorf("several errors: %v", err)
	}
	if _, err := (Rules{DenyOut: make([]string, MaxEntries+1)}).Normalize(); err == nil || !strings.Contains(err.Error(), "at most 256") {
		t.Errorf("too many: %v", err)
	}
}

func compile(t rapid.TB, r Rules, http ...string) *Filter {
	for _, text := range http {
		rule, err := ParseHTTPRule(text)
		if err != nil {
			t.Fatal(err)
		}
		r.HTTP = append(r.HTTP, rule)
	}
	f, err := r.Compile()
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func TestJudge(t *testing.T) {
	for _, c := range []struct{ allow, deny, name, addr, want string }{
		{"", "", "x.com", "1.1.1.1", "true default"},
		{"x.com", "0.0.0.0/0", "x.com", "1.1.1.1", "true domain"},
		{"x.com", "0.0.0.0/0", "y.com", "", "false cidr"},
		{"x.com", "", "ax.com", "1.1.1.1", "false implicit-deny"},
		{"*.x.com", "", "x.com", "", "false implicit-deny"},
		{"*.x.com", "", "a.b.x.com", "", "true domain"},
		{"*.x.com", "", "", "1.1.1.1", "false implicit-deny"},
		{"1.1.1.1", "1.0.0.0/8", "", "::ffff:1.1.1.1", "true cidr"},
		{"1.1.1.0/24", "", "x.com", "", "false implicit-deny"},
		{"0.0.0.0/0", "", "x.com", "", "true cidr"},
		{"", "1.1.1.0/24", "x.com", "", "true default"},
		{"", "1.1.1.0/24", "x.com", "2002:101:101::1", "false cidr"},
		{"", "0.0.0.0/0", "x.com", "2001:db8::1", "false cidr"},
		{"", "128.0.0.0/1 64.0.0.0/2 0.0.0.0/2 1.1.1.1", "x.com", "", "false cidr"},
		{"", "128.0.0.0/1 0.0.0.0/2", "x.com", "", "true default"},
	} {
		addr, _ := netip.ParseAddr(c.addr)
		d := compile(t, Rules{AllowOut: strings.Fields(c.allow), DenyOut: strings.Fields(c.deny)}).Judge(c.name, addr)
		if got := fmt.Sprint(d.Allowed, " ", d.Match); got != c.want || d.Allowed != (d.Reason == "") {
			t.Errorf("%+v: %+v", c, d)
		}
	}
}

// allows takes "METHOD TARGET [NAME VALUE]".
func allows(f *Filter, request string) bool {
	fields := strings.Split(request, " ")
	target, err := url.ParseRequestURI(fields[1])
	if err != nil {
		return false
	}
	r := &http.Request{Method: fields[0], URL: target, Header: http.Header{}}
	if len(fields) == 4 {
		r.Header.Add(fields[2], fields[3])
	}
	return f.JudgeHTTP("x.com", NewRequest(r)).Allowed
}

func TestJudgeHTTP(t *testing.T) {
	for _, c := range []struct{ rules, allowed, blocked []string }{{
		rules:   []string{"deny PUT x.com/repos/*/*/pulls/*/merge", "allow y.com"},
		allowed: []string{"GET /repos/a/b/pulls/1/merge", "PUT /repos/a/b/pulls/1", "PUT /repos/a/b/pulls/1/merged", "PUT /a%2Fb/..c/100%25", "PUT /"},
		blocked: []string{
			"PUT /repos/a/b/pulls/1/merge?x", "put /repos/a/b/pulls/1/merge", "PUT /repos/a/b/pulls/1/merge/", "PUT //repos/a/b//pulls/1/merge",
			"PUT /repos/a/b/pulls/1/%6Derge", "PUT /repos/a/b/pulls/1/%256derge", "PUT /repos/a/b/pulls/1/MERGE", "PUT /repos/a/b/pulls/1%2Fmerge",
			`PUT /repos/a/b/pulls/1\merge`, "PUT /repos/a%2Fz/b/pulls/1/merge", "PUT /repos/a/b/pulls/1/merge;x", "PUT /repos/a/b/pulls/1/merge.",
			"PUT /repos/a/b/pulls/1/merge%20", "PUT /repos/a/b/pulls/1/merge%00", "PUT /repos/a/b/pulls/1/merge#x", "PUT /repos/a/b/pulls/1/merge%3Fx",
			"PUT /repos/a/b/pulls/1/./merge", "PUT /x/%2e%2E/repos/a/b/pulls/1/merge", "PUT /x/..;/repos/a/b/pulls/1/merge", "PUT /repo%C5%BF/a/b/pulls/1/merge",
			"PUT http://x.com/repos/a/b/pulls/1/merge", "PUT *", "PUT /%2525252e", "PUT /" + strings.Repeat("x", maxPathSize),
			"POST /repos/a/b/pulls/1/merge X-HTTP-Method-Override PUT", "POST /repos/a/b/pulls/1/merge X_Method_Override get,put",
			"POST /repos/a/b/pulls/1/merge?a=1&%5fmethod=put", "PUT / X-Original-URL /repos/a/b/pulls/1/merge",
		},
	}, {
		rules:   []string{"deny *.com/public/secret/**", "allow GET x.com/public/**", "allow POST x.com/p/a%2Fb/*.json"},
		allowed: []string{"GET /public", "HEAD /public/a/b", "GET /public/a%2Fb", "POST /p/a%2fb/c.json"},
		blocked: []string{"GET /", "GET /publicity", "POST /public/a", "GET /public/../x", "GET /public/secret", "GET /Public/a", "POST /p/a/b/c.json", "POST /p/a%2Fb/x;.json"},
	}} {
		f := compile(t, Rules{}, c.rules...)
		for want, requests := range map[bool][]string{true: c.allowed, false: c.blocked} {
			for _, request := range requests {
				if allows(f, request) != want {
					t.Errorf("under %v, %.80s: allowed is not %v", c.rules, request, want)
				}
			}
		}
	}
}

func TestGlobAgreesWithPathMatch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pattern, text := rapid.StringMatching(`[ab*]{0,7}`).Draw(t, "pattern"), rapid.StringMatching(`[ab]{0,9}`).Draw(t, "text")
		if want, _ := path.Match(pattern, text); globSegment(pattern, text) != want {
			t.Fatalf("want %v", want)
		}
	})
}

func FuzzRules(f *testing.F) {
	f.Add("*.Example.com.", "::ffff:1.2.3.0/120", "deny put,GET x.com/a/*/**")
	f.Add("bücher.example", "1.2.3.4", "allow *.x.com")
	f.Fuzz(func(t *testing.T, allow, deny, text string) {
		rules := Rules{AllowOut: []string{allow}, DenyOut: []string{deny}}
		if rule, err := ParseHTTPRule(text); err == nil {
			if again, err := ParseHTTPRule(rule.String()); err != nil || !reflect.DeepEqual(again, rule) {
				t.Fatalf("%v read back as %v, %v", rule, again, err)
			}
			rules.HTTP = []HTTPRule{rule}
		}
		once, err := rules.Normalize()
		if err != nil {
			return
		}
		if twice, err := once.Normalize(); err != nil || !reflect.DeepEqual(once, twice) {
			t.Fatalf("%v became %v, %v", once, twice, err)
		}
		name, addr := strings.Replace(once.AllowOut[0], "*", "a", 1), netip.Addr{}
		if prefix, ok := parseRange(name); ok {
			name, addr = "", prefix.Addr()
		}
		if !compile(t, once).Judge(name, addr).Allowed {
			t.Fatalf("%v does not allow what it lists", once)
		}
	})
}

// No path that a typical server routes to /admin/ may pass a rule that denies it.
func FuzzPath(f *testing.F) {
	for _, seed := range []string{"/admin/x", "/a/../admin", "/%61dmin", "/a/b", "//admin;x"} {
		f.Add(seed)
	}
	filter := compile(f, Rules{}, "deny x.com/admin/**")
	f.Fuzz(func(t *testing.T, target string) {
		parsed, err := url.ParseRequestURI(target)
		if err != nil || strings.Contains(target, " ") {
			return
		}
		if routed := strings.ToLower(path.Clean(parsed.Path)) + "/"; allows(filter, "GET "+target) && strings.HasPrefix(routed, "/admin/") {
			t.Fatalf("%q is allowed", target)
		}
	})
}
