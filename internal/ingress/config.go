// Package ingress is the way in from a browser: the names of previews, the proxy
// that serves them, and the certificates of a server that has a domain.
package ingress

import (
	"cmp"
	"errors"
	"fmt"
	"net/mail"
	"net/netip"
	"net/url"
	"os/exec"
	"strconv"
	"strings"

	"golang.org/x/net/idna"
)

// Proxied is the Config.Listen of a server whose HTTPS another program ends.
const Proxied = "none"

// Config is what the operator chooses. The zero value serves previews under
// localhost, and no HTTPS.
type Config struct {
	// Domain is the API's public name, with the port that clients use if that is
	// not Listen's.
	Domain string
	// PreviewDomain is the name that previews are under. Empty means Domain.
	PreviewDomain string
	// Listen is the address of HTTPS, or Proxied. Empty means Domain's port, or 443.
	Listen string

	CertFile, KeyFile string
	// ACMEEmail turns ACME on. ACMEDirectory empty means Let's Encrypt.
	ACMEEmail, ACMEDirectory string
	// ACMEHook is a program that publishes DNS records, which a wildcard needs.
	ACMEHook string
}

// Check returns the configuration with its defaults filled in and Domain's port
// taken off, and that port or zero. It reports every mistake at once.
func (c Config) Check() (_ Config, port int, err error) {
	if c.Domain == "" {
		if c != (Config{}) {
			err = errors.New("--preview-domain, --https-listen, --tls-* and --acme-* need --domain, the server's public name")
		}
		return c, 0, err
	}
	var problems []error
	complain := func(format string, args ...any) { problems = append(problems, fmt.Errorf(format, args...)) }

	name, portText, hasPort := strings.Cut(strings.TrimSpace(c.Domain), ":")
	domain, ok := cleanDomain(name)
	if port, _ = strconv.Atoi(portText); !ok || (hasPort && (port < 1 || port > 65535)) {
		complain("--domain %.300q must be a host name of at most %d characters, like torpor.example.com or torpor.example.com:8443", c.Domain, maxDomain)
	}
	previews, ok := cleanDomain(cmp.Or(c.PreviewDomain, name))
	if !ok && c.PreviewDomain != "" {
		complain("--preview-domain %.300q must be a host name with no port and no *, like previews.example.net", c.PreviewDomain)
	}
	c.Domain, c.PreviewDomain = domain, previews
	c.Listen = cmp.Or(c.Listen, ":"+strconv.Itoa(cmp.Or(port, 443)))

	files, acme := c.CertFile != "" || c.KeyFile != "", c.ACMEEmail != ""
	switch {
	case c.Listen == Proxied && (files || acme):
		complain("--https-listen %s leaves HTTPS to a proxy, so it takes no --tls-cert or --acme-email", Proxied)
	case files && acme:
		complain("--tls-cert and --acme-email are two sources of certificates; choose one")
	case files && (c.CertFile == "" || c.KeyFile == ""):
		complain("--tls-cert and --tls-key go together")
	case !files && !acme && c.Listen != Proxied:
		complain("--domain needs certificates: give --tls-cert and --tls-key, or --acme-email to get them from Let's Encrypt, "+
			"or --https-listen %s behind a proxy that has them", Proxied)
	}
	if !acme && (c.ACMEDirectory != "" || c.ACMEHook != "") {
		complain("--acme-directory and --acme-dns-hook need --acme-email")
	}
	if address, err := mail.ParseAddress(c.ACMEEmail); acme && (err != nil || address.Address != c.ACMEEmail) {
		complain("--acme-email %.300q must be a plain address, like admin@example.com", c.ACMEEmail)
	}
	if u, err := url.Parse(c.ACMEDirectory); c.ACMEDirectory != "" && (err != nil || u.Scheme != "https" || u.Host == "") {
		complain("--acme-directory %.300q must be an https:// URL", c.ACMEDirectory)
	}
	if _, err := exec.LookPath(c.ACMEHook); c.ACMEHook != "" && err != nil {
		complain("--acme-dns-hook must be a program: %w", err)
	}
	return c, port, errors.Join(problems...)
}

// maxDomain leaves room, in a name of 253, for a preview's label.
const maxDomain = 253 - len("65535-") - idLength - 1

var domainProfile = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.VerifyDNSLength(true))

// cleanDomain returns a name as it appears in a Host header.
func cleanDomain(name string) (string, bool) {
	name, err := domainProfile.ToASCII(strings.TrimSuffix(strings.TrimSpace(name), "."))
	_, notAddress := netip.ParseAddr(name)
	return name, err == nil && notAddress != nil && len(name) <= maxDomain && !strings.HasSuffix(name, ".")
}
