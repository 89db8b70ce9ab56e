package ingress

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

const (
	nameServer = "127.0.0.1:18053"
	directory  = "https://localhost:14000/dir"
	management = "https://localhost:15000"
)

// hook keeps each TXT record as a file beside itself.
const hook = `#!/bin/sh
cd "$(dirname "$0")"
case $1 in
present) touch "$2$3" ;;
cleanup) rm "$2$3" ;;
esac
`

// serveNames gives every name the address 127.0.0.1, and the TXT records in dir.
func serveNames(t *testing.T, dir string) {
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply, question := new(dns.Msg).SetReply(query), query.Question[0]
		header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET}
		switch question.Qtype {
		case dns.TypeA:
			reply.Answer = []dns.RR{&dns.A{Hdr: header, A: net.IPv4(127, 0, 0, 1)}}
		case dns.TypeTXT:
			files, _ := os.ReadDir(dir)
			for _, file := range files {
				if value, ok := strings.CutPrefix(file.Name(), question.Name); ok {
					reply.Answer = append(reply.Answer, &dns.TXT{Hdr: header, Txt: []string{value}})
				}
			}
		}
		_ = w.WriteMsg(reply)
	})
	// Which of the two Pebble asks depends on its version.
	for _, network := range []string{"udp", "tcp"} {
		server := &dns.Server{Addr: nameServer, Net: network, Handler: handler}
		go server.ListenAndServe() //nolint:errcheck // Without it no certificate comes.
		t.Cleanup(func() { _ = server.Shutdown() })
	}
}

// startPebble starts an authority that really validates. It returns the file that
// vouches for its own HTTPS, and a visitor who trusts what it issues.
func startPebble(t *testing.T, dir string) (certFile string, visitor *http.Client) {
	serveNames(t, dir)
	cert := testserver.NewCertificate(t, dir, "localhost")
	config, _ := json.Marshal(map[string]any{"pebble": map[string]any{
		"listenAddress": "127.0.0.1:14000", "managementListenAddress": "127.0.0.1:15000",
		"certificate": cert.CertFile, "privateKey": cert.KeyFile, "httpPort": 80, "tlsPort": 443,
	}})
	testserver.Must(t, os.WriteFile(filepath.Join(dir, "pebble.json"), config, 0o644))
	cmd := exec.Command("pebble", "-config", filepath.Join(dir, "pebble.json"), "-dnsserver", nameServer)
	cmd.Env = []string{"PEBBLE_VA_NOSLEEP=1", "PEBBLE_WFE_NONCEREJECT=0", "PEBBLE_AUTHZREUSE=0"}
	background(t, cmd)

	operator := testserver.Visitor(&tls.Config{RootCAs: cert.Roots})
	defer operator.CloseIdleConnections()
	awaitCertificate(t, operator, directory)
	awaitCertificate(t, operator, management)
	_, root := get(t, operator, 200, management+"/roots/0")
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(root))
	return cert.CertFile, testserver.Visitor(&tls.Config{RootCAs: roots})
}

func TestACME(t *testing.T) {
	testserver.Require(t)
	testserver.RequirePrograms(t, "pebble")
	dir := t.TempDir()
	certFile, visitor := startPebble(t, dir)
	defer visitor.CloseIdleConnections()
	acme := []string{"--domain", domain, "--acme-email", "admin@example.com", "--acme-directory", directory}
	server := testserver.New(t, testserver.Options{Args: acme, Env: []string{"SSL_CERT_FILE=" + certFile}})
	box := server.Create(t, api.CreateRequest{})
	box.StartWebApp()

	// With no hook, a published port gets a certificate at its first visit, and no other name does.
	first := awaitCertificate(t, visitor, "https://"+domain+"/health")
	url := publish(t, box, testserver.WebPort, api.AccessPrivate)
	if resp, _ := get(t, visitor, 401, url); !slices.Equal(resp.TLS.PeerCertificates[0].DNSNames, []string{"3000-" + box.ID + "." + domain}) {
		t.Fatalf("the preview's certificate is for %v", resp.TLS.PeerCertificates[0].DNSNames)
	}
	unpublished := strings.Replace(url, "3000", "3001", 1)
	for _, url := range []string{unpublished, "https://www." + domain} {
		if _, err := visitor.Get(url); err == nil {
			t.Fatalf("%s got a certificate", url)
		}
	}

	server.Stop()
	visitor.CloseIdleConnections()
	testserver.Must(t, os.WriteFile(filepath.Join(dir, "hook"), []byte(hook), 0o755))
	server.Args = append(acme, "--acme-dns-hook", filepath.Join(dir, "hook"))
	server.Start()
	if again := awaitCertificate(t, visitor, "https://"+domain+"/health"); !again.Equal(first) {
		t.Fatal("a restart got another certificate")
	}
	if wildcard := awaitCertificate(t, visitor, unpublished); !slices.Equal(wildcard.DNSNames, []string{"*." + domain}) {
		t.Fatalf("with a hook, the certificate is for %v", wildcard.DNSNames)
	}
	get(t, visitor, 200, publish(t, box, testserver.WebPortIPv6, api.AccessPublic))
	if left, _ := filepath.Glob(filepath.Join(dir, "_acme-challenge*")); len(left) > 0 {
		t.Fatalf("records were left behind: %v", left)
	}

	// A hook that fails is logged in its own words, and the server serves on.
	server.Stop()
	testserver.Must(t, os.WriteFile(filepath.Join(dir, "hook"), []byte("#!/bin/sh\necho the zone is locked; exit 1\n"), 0o755))
	server.Args = append(server.Args, "--preview-domain", "previews.test")
	server.Start()
	testserver.Eventually(t, "the failure is logged", func() bool { return strings.Contains(server.Log(), "the zone is locked") })
	awaitCertificate(t, visitor, "https://"+domain+"/health")
}
