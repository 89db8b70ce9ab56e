package egress

import (
	"errors"
	"strings"

	"golang.org/x/net/idna"
)

// CanonicalName folds the case of a host name and drops its final dot.
func CanonicalName(name string) string {
	// Not strings.ToLower, which turns the Kelvin sign into a k.
	return strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			return r + 'a' - 'A'
		}
		return r
	}, strings.TrimSuffix(name, "."))
}

// ValidName reports whether a canonical name can name a host. Such a name is
// safe in a log line and in a file of lines.
func ValidName(name string) bool {
	if len(name) > 253 {
		return false
	}
	for label := range strings.SplitSeq(name, ".") {
		if label == "" || len(label) > 63 || strings.Trim(label, "abcdefghijklmnopqrstuvwxyz0123456789-_") != "" {
			return false
		}
	}
	return true
}

// normalizeHost reads a host name, which may start with "*.".
func normalizeHost(text string) (string, error) {
	name, wild := strings.CutPrefix(CanonicalName(trim(text)), "*.")
	if len(name) < 1024 && strings.ContainsFunc(name, func(r rune) bool { return r > 127 }) {
		if ascii, err := idna.Lookup.ToASCII(name); err == nil {
			name = ascii
		}
	}
	switch last := name[strings.LastIndexByte(name, '.')+1:]; {
	case name == "":
		return "", errors.New("want a host name, such as api.example.com")
	case strings.Contains(name, "*"):
		return "", errors.New("a wildcard must be the whole first label of a domain, as in *.example.com")
	case strings.ContainsAny(name, "/:"):
		return "", errors.New("want a bare host name, such as api.example.com, with no scheme, port or path")
	case !ValidName(name):
		return "", errors.New("not a host name; use letters, digits, hyphens and dots, one host to an entry")
	case strings.Trim(last, "0123456789") == "":
		return "", errors.New("not a host name, as it ends in a number")
	case wild:
		return "*." + name, nil
	}
	return name, nil
}

// covers reports whether a rule's domain covers a canonical name, at any depth.
func covers(pattern, name string) bool {
	if suffix, wild := strings.CutPrefix(pattern, "*"); wild {
		return len(name) > len(suffix) && strings.HasSuffix(name, suffix)
	}
	return pattern == name
}

// coversOne is covers for a secret's host, whose wildcard stands for one label.
func coversOne(pattern, name string) bool {
	return covers(pattern, name) && strings.Count(pattern, ".") == strings.Count(name, ".")
}
