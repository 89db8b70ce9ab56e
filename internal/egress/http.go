package egress

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The actions of an HTTPRule.
const (
	Allow = "allow"
	Deny  = "deny"
)

const (
	maxMethods     = 16
	maxPatternSize = 512
)

// HTTPRule allows or denies some requests to a host. Of the rules that cover a
// host, the first to match decides. A request that matches none is blocked if
// any of them allows something, and passes otherwise.
type HTTPRule struct {
	// Host is a domain as in AllowOut.
	Host   string `json:"host"`
	Action string `json:"action"`
	// Methods is empty for any method.
	Methods []string `json:"methods,omitempty"`
	// Path is empty for any path. In it, "*" stands for any text within a
	// segment, and a segment "**" for any number of segments.
	Path string `json:"path,omitempty"`
}

// ParseHTTPRule reads a rule as String writes it: "ACTION [METHOD,...] HOST[/PATH]".
func ParseHTTPRule(text string) (HTTPRule, error) {
	fields := strings.Fields(trim(text))
	if len(fields) < 2 {
		return HTTPRule{}, fmt.Errorf("HTTP rule %s: want allow or deny, methods if not all, and a host with a path if not all, such as %q",
			quote(text), "deny PUT api.github.com/repos/*/*/pulls/*/merge")
	}
	last := len(fields) - 1
	rule := HTTPRule{Action: fields[0], Host: fields[last]}
	rule.Methods = strings.FieldsFunc(strings.Join(fields[1:last], ","), func(r rune) bool { return r == ',' })
	if i := strings.IndexByte(rule.Host, '/'); i >= 0 {
		rule.Host, rule.Path = rule.Host[:i], rule.Host[i:]
	}
	rule, errs := rule.normalize()
	if len(errs) > 0 {
		return HTTPRule{}, fmt.Errorf("HTTP rule %s: %w", quote(text), errors.Join(errs...))
	}
	return rule, nil
}

func (r HTTPRule) String() string {
	if len(r.Methods) == 0 {
		return r.Action + " " + r.Host + r.Path
	}
	return r.Action + " " + strings.Join(r.Methods, ",") + " " + r.Host + r.Path
}

func (r HTTPRule) normalize() (out HTTPRule, errs []error) {
	var err error
	if out.Host, err = normalizeHost(r.Host); err != nil {
		errs = append(errs, fmt.Errorf("host %s: %w", quote(r.Host), err))
	}
	if out.Action = strings.ToLower(trim(r.Action)); out.Action != Allow && out.Action != Deny {
		errs = append(errs, fmt.Errorf("action %s: want allow or deny", quote(r.Action)))
	}
	if len(r.Methods) > maxMethods {
		return out, append(errs, fmt.Errorf("a rule takes at most %d methods; leave them out to mean all", maxMethods))
	}
	for _, text := range r.Methods {
		method := strings.ToUpper(trim(text))
		if !httpguts.ValidHeaderFieldName(method) || len(method) > 32 || strings.ContainsAny(method, "*.|") {
			errs = append(errs, fmt.Errorf("method %s: want one method, such as GET; leave methods out to mean all", quote(text)))
		}
		out.Methods = appendNew(out.Methods, method)
	}
	if out.Path = trim(r.Path); out.Path != "" {
		if err := checkPattern(out.Path); err != nil {
			errs = append(errs, fmt.Errorf("path %s: %w", quote(r.Path), err))
		}
	}
	return out, errs
}

func checkPattern(pattern string) error {
	switch {
	case len(pattern) > maxPatternSize:
		return fmt.Errorf("longer than %d bytes; use * or **", maxPatternSize)
	case pattern[0] != '/':
		return errors.New("must start with /")
	case strings.ContainsAny(pattern, "?#"):
		return errors.New("rules do not look at the query; leave it out")
	case strings.ContainsFunc(pattern, func(r rune) bool { return r <= ' ' || r == 0x7f || r == '\\' || r == ';' }):
		return errors.New("must have no space, control character, backslash or semicolon; write a space as %20")
	}
	for segment := range strings.SplitSeq(strings.TrimSuffix(pattern[1:], "/"), "/") {
		switch {
		case segment == "." || segment == ".." || segment == "" && pattern != "/":
			return errors.New("must have no empty, . or .. segment")
		case segment != "**" && strings.Contains(segment, "**"):
			return errors.New("** must be a whole segment, as in /repos/**")
		}
	}
	return nil
}
