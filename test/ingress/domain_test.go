package ingress

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestCertificateFiles(t *testing.T) {
	const previews = "previews.test"
	dir := t.TempDir()
	cert := testserver.NewCertificate(t, dir, domain, "*."+previews)
	files := []string{"--tls-cert", cert.CertFile, "--tls-key", cert.KeyFile}
	server := testserver.New(t, testserver.Options{Args: append([]string{"--domain", domain, "--preview-domain", previews}, files...)})
	visitor := testserver.Visitor(&tls.Config{RootCAs: cert.Roots})
	defer visitor.CloseIdleConnections()

	// The SDK works over HTTP/2, and its WebSockets beside that.
	c, err := client.New("https://"+domain, server.Key)
	testserver.Must(t, err)
	server.Client.HTTP.CloseIdleConnections()
	c.HTTP, server.Client = visitor, c
	box := server.Create(t, api.CreateRequest{})
	box.StartWebApp()
	tunnel, err := box.Dial(t.Context(), testserver.EchoPort)
	testserver.Must(t, err)
	testserver.Must(t, tunnel.Close())

	url := publish(t, box, testserver.WebPort, api.AccessPublic)
	if resp, _ := get(t, visitor, 200, url+"/health"); url != "https://3000-"+box.ID+"."+previews || resp.ProtoMajor != 2 {
		t.Fatalf("%s was served over %s", url, resp.Proto)
	}
	get(t, visitor, 404, "https://www."+previews+"/health")
	if status := statusAs(t, server, "3000-"+box.ID+"."+domain); status != 404 {
		t.Fatalf("under the API's own domain, a preview got %d", status)
	}

	for words, args := range map[string][]string{
		"choose another address with --https-listen": append([]string{"--domain", domain}, files...),
		"must have the names other.test":             append([]string{"--domain", "other.test:8443"}, files...),
		"--domain needs certificates":                {"--domain", domain},
	} {
		output, err := exec.Command(testserver.Binary(), append([]string{"serve", "--data", t.TempDir(), "--listen", "127.0.0.1:0"}, args...)...).CombinedOutput()
		if err == nil || !strings.Contains(string(output), words) {
			t.Errorf("serve %q: %v\n%s", args, err, output)
		}
	}

	// A broken file changes nothing, and a renewed one needs no restart.
	testserver.Must(t, os.WriteFile(cert.KeyFile, nil, 0o600))
	testserver.Eventually(t, "the broken key is noticed", func() bool {
		visitor.CloseIdleConnections()
		get(t, visitor, 200, "https://"+domain+"/health")
		return strings.Contains(server.Log(), "keeping the certificate")
	})
	renewed := testserver.Visitor(&tls.Config{RootCAs: testserver.NewCertificate(t, dir, domain, "*."+previews).Roots})
	awaitCertificate(t, renewed, url)

	server.Stop()
	server.Args, server.Client = []string{"--domain", domain, "--https-listen", "none"}, nil
	server.Start()
	url = publish(t, server.Box(t, box.Created), testserver.WebPort, "")
	if status := statusAs(t, server, strings.TrimPrefix(url, "https://")); url != "https://3000-"+box.ID+"."+domain || status != 200 {
		t.Fatalf("behind a proxy, %s got %d", url, status)
	}
}

// statusAs asks the plain listener for /health under another name, as a proxy would.
func statusAs(t *testing.T, server *testserver.Server, host string) int {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL+"/health", nil)
	testserver.Must(t, err)
	req.Host, req.Close = host, true
	resp, err := http.DefaultClient.Do(req)
	testserver.Must(t, err)
	defer resp.Body.Close()
	return resp.StatusCode
}

// awaitCertificate returns the certificate of a URL once the visitor trusts it.
func awaitCertificate(t *testing.T, visitor *http.Client, url string) (leaf *x509.Certificate) {
	t.Helper()
	defer visitor.CloseIdleConnections()
	testserver.Eventually(t, url+" has a certificate", func() bool {
		resp, err := visitor.Get(url)
		if err == nil {
			leaf = resp.TLS.PeerCertificates[0]
			_ = resp.Body.Close()
		}
		return err == nil
	})
	return leaf
}
