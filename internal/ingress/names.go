package ingress

import (
	"net"
	"net/http"
	"strconv"
	"strings"

	"github.com/google/uuid"
)

const (
	idLength = 36
	// localDomain needs no DNS: browsers and curl take every name under it for loopback.
	localDomain = "localhost"
)

// Names says where the API and previews are found.
type Names struct {
	// Domain and PreviewDomain are empty if the server has no public name.
	Domain, PreviewDomain string
	// Port is that of HTTPS as clients see it, and LocalPort that of plain HTTP.
	Port, LocalPort int
}

// A target is one port of one sandbox.
type target struct {
	id   string
	port int
}

func (t target) label() string { return strconv.Itoa(t.port) + "-" + t.id }

// parseLabel takes only the form that label writes, so that a target has one origin.
func parseLabel(label string) (target, bool) {
	port, id, _ := strings.Cut(label, "-")
	number, err := strconv.ParseUint(port, 10, 16)
	parsed, idErr := uuid.Parse(id)
	t := target{id: parsed.String(), port: int(number)}
	return t, err == nil && idErr == nil && t.label() == label
}

// hostname returns a Host header's name in its one spelling.
func hostname(host string) string {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return strings.TrimSuffix(strings.ToLower(host), ".")
}

// IsPreview reports whether a Host header is kept for previews, be there one or
// not. The API must never answer under such a name.
func (n Names) IsPreview(host string) bool {
	name := hostname(host)
	label, _, _ := strings.Cut(name, ".")
	if _, ok := parseLabel(label); ok {
		return true
	}
	within := func(domain string) bool { return name == domain || strings.HasSuffix(name, "."+domain) }
	// A preview domain may be the API's, lie under it, or hold it.
	return n.PreviewDomain != n.Domain && within(n.PreviewDomain) && (!within(n.Domain) || len(n.PreviewDomain) > len(n.Domain))
}

// find returns what a Host header names, and whether browsers reach it by HTTPS.
func (n Names) find(host string) (t target, secure, ok bool) {
	label, domain, _ := strings.Cut(hostname(host), ".")
	t, ok = parseLabel(label)
	public := domain != "" && domain == n.PreviewDomain
	return t, public && domain != localDomain, ok && (public || domain == localDomain)
}

// APIURL is the API's public URL, or "" if it has none.
func (n Names) APIURL() string {
	if n.Domain == "" {
		return ""
	}
	return n.publicURL(n.Domain)
}

func (n Names) publicURL(name string) string {
	if n.Port == 443 {
		return "https://" + name
	}
	return "https://" + name + ":" + strconv.Itoa(n.Port)
}

// PreviewURL returns the URL of a sandbox's port, for the client that sent r.
func (n Names) PreviewURL(r *http.Request, id string, port int) string {
	// A client behind a tunnel or a container's port knows the server by another port.
	localPort := n.LocalPort
	if _, asked, err := net.SplitHostPort(r.Host); err == nil {
		if number, err := strconv.ParseUint(asked, 10, 16); err == nil {
			localPort = int(number)
		}
	}
	return n.previewURL(target{id, port}.label(), localPort)
}

// PreviewPattern shows a person what previews' URLs are like.
func (n Names) PreviewPattern() string { return n.previewURL("PORT-ID", n.LocalPort) }

func (n Names) previewURL(label string, localPort int) string {
	if n.PreviewDomain != "" {
		return n.publicURL(label + "." + n.PreviewDomain)
	}
	return "http://" + label + "." + localDomain + ":" + strconv.Itoa(localPort)
}
