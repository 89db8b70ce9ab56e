package aptsource

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strings"
)

// Mirror is where Debian's packages are. Its URLs may hold credentials.
type Mirror struct {
	URL      string
	Security string // "" if no mirror of the security archive is known
}

// ParseMirror reads a mirror's URL, optionally followed by a space and the URL
// of a security mirror.
func ParseMirror(s string) (Mirror, error) {
	urls := strings.Fields(s)
	if len(urls) == 0 || len(urls) > 2 || !usable(urls[0]) || !usable(urls[len(urls)-1]) {
		// The value is not quoted, as it may hold a password.
		return Mirror{}, errors.New("give the http, https or file URL of a Debian mirror, then optionally a space and that of its security mirror")
	}
	m := Mirror{URL: urls[0]}
	if len(urls) == 2 {
		m.Security = urls[1]
	}
	return m, nil
}

// usable reports whether apt can fetch from uri with no plug-in, and whether
// uri can be written in a sources file as it is.
func usable(uri string) bool {
	u, err := url.Parse(uri)
	if err != nil || strings.ContainsAny(uri, `#"`) || len(strings.Fields(uri)) != 1 {
		return false
	}
	switch u.Scheme {
	case "http", "https":
		return u.Hostname() != ""
	case "file", "copy":
		return u.Host == "" && u.Path != ""
	}
	return false
}

// Public reports whether, going by its URLs alone, the mirror is of use to a
// sandbox: it needs no credentials and is not on the host or a private network.
func (m Mirror) Public() bool {
	return public(m.URL) && (m.Security == "" || public(m.Security))
}

func public(uri string) bool {
	u, err := url.Parse(uri)
	if err != nil || u.User != nil || u.RawQuery != "" {
		return false
	}
	host := strings.ToLower(strings.TrimSuffix(u.Hostname(), "."))
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip.IsGlobalUnicast() && !ip.IsPrivate()
	}
	dot := strings.LastIndexByte(host, '.')
	switch host[dot+1:] {
	case "localhost", "local", "localdomain", "internal", "lan", "arpa":
		return false
	}
	return dot > 0
}

// each lists the archives of a release, with their suites.
func (m Mirror) each(release string, visit func(uri string, suites ...string)) {
	if m.Security == "" {
		visit(m.URL, release)
		return
	}
	visit(m.URL, release, release+"-updates")
	visit(m.Security, release+"-security")
}

// OneLine returns a sources.list for the release's main component, with its
// updates and security suites if there is a security mirror.
func (m Mirror) OneLine(release, keyring string) string {
	var b strings.Builder
	m.each(release, func(uri string, suites ...string) {
		for _, suite := range suites {
			fmt.Fprintf(&b, "deb [signed-by=%s] %s %s main\n", keyring, uri, suite)
		}
	})
	return b.String()
}

// Deb822 is OneLine in the form of a .sources file.
func (m Mirror) Deb822(release, keyring string) string {
	var stanzas []string
	m.each(release, func(uri string, suites ...string) {
		stanzas = append(stanzas, fmt.Sprintf("Types: deb\nURIs: %s\nSuites: %s\nComponents: main\nSigned-By: %s\n",
			uri, strings.Join(suites, " "), keyring))
	})
	return strings.Join(stanzas, "\n")
}
