// Package egress defines what a sandbox may reach, the secrets that it may use
// there, and the record of what it did. The gateway enforces these and the
// control plane stores them; this package depends on neither.
package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// MaxEntries bounds each of a sandbox's three lists.
const MaxEntries = 256

// Rules are a sandbox's network rules, as they are written on the wire and
// stored. The zero value allows every public address.
type Rules struct {
	// AllowOut holds addresses, ranges and domains. "*.x.com" covers any depth, but not x.com.
	AllowOut []string `json:"allow_out,omitempty"`
	// DenyOut holds addresses and ranges.
	DenyOut []string `json:"deny_out,omitempty"`
	// HTTP narrows what may be asked of hosts that the lists allow.
	HTTP []HTTPRule `json:"http_rules,omitempty"`
}

// Normalize returns the rules in their canonical spelling, without repeats. Its
// error is written for the user, and names every bad entry on a line of its own.
func (r Rules) Normalize() (Rules, error) {
	if n := max(len(r.AllowOut), len(r.DenyOut), len(r.HTTP)); n > MaxEntries {
		return Rules{}, fmt.Errorf("allow_out, deny_out and http_rules take at most %d entries each, not %d; use ranges and wildcards", MaxEntries, n)
	}
	var out Rules
	var errs []error
	for _, text := range r.AllowOut {
		entry, err := normalizeEntry(text)
		if err != nil {
			errs = append(errs, fmt.Errorf("allow_out %s: %w", quote(text), err))
		}
		out.AllowOut = appendNew(out.AllowOut, entry)
	}
	for _, text := range r.DenyOut {
		entry, err := normalizeEntry(text)
		if _, isRange := parseRange(entry); err == nil && !isRange {
			err = errors.New("want an address or a range, such as 203.0.113.0/24; to block a domain, list the others in allow_out")
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("deny_out %s: %w", quote(text), err))
		}
		out.DenyOut = appendNew(out.DenyOut, entry)
	}
	for i, rule := range r.HTTP {
		rule, problems := rule.normalize()
		for _, err := range problems {
			errs = append(errs, fmt.Errorf("http_rules[%d]: %w", i, err))
		}
		out.HTTP = append(out.HTTP, rule)
	}
	if len(errs) > 0 {
		return Rules{}, errors.Join(errs...)
	}
	return out, nil
}

func normalizeEntry(text string) (string, error) {
	text = trim(text)
	if prefix, ok := parseRange(text); ok {
		if strings.Contains(text, "/") {
			return prefix.String(), nil
		}
		return prefix.Addr().String(), nil
	}
	if before, _, _ := strings.Cut(text, "/"); before != text {
		if _, err := netip.ParseAddr(before); err == nil {
			return "", errors.New("not a range; want an address and a prefix length, such as 203.0.113.0/24")
		}
	}
	return normalizeHost(text)
}

// parseRange reads a range or a single address.
func parseRange(text string) (netip.Prefix, bool) {
	p, err := netip.ParsePrefix(text)
	if err != nil {
		addr, err := netip.ParseAddr(text)
		if err != nil || addr.Zone() != "" {
			return netip.Prefix{}, false
		}
		p = netip.PrefixFrom(addr, addr.BitLen())
	}
	if p.Addr().Is4In6() && p.Bits() >= 96 {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	return p.Masked(), true
}

func appendNew(list []string, s string) []string {
	if slices.Contains(list, s) {
		return list
	}
	return append(list, s)
}

func trim(s string) string {
	return strings.TrimSpace(strings.TrimPrefix(strings.TrimSpace(s), "\ufeff"))
}

// quote keeps an error short whatever the input.
func quote(s string) string {
	if len(s) > 100 {
		s = s[:100] + "..."
	}
	return fmt.Sprintf("%q", s)
}
