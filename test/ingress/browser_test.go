package ingress

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// reportAddress is where the pages in testdata end up.
const reportAddress = "127.0.0.1:18000"

// sightings are what those pages saw.
type sightings struct {
	TokenInURL, SecureContext, Socket, NeighbourSocket bool
	OwnCookies, AppCookies, Posted, NeighbourCookies   string
	NeighbourAPI                                       int
}

func TestBrowser(t *testing.T) {
	testserver.RequirePrograms(t, "chromium")
	cert := testserver.NewCertificate(t, t.TempDir(), domain, "*."+domain)
	server := testserver.New(t, testserver.Options{Args: []string{"--domain", domain + ":8443", "--tls-cert", cert.CertFile, "--tls-key", cert.KeyFile}})
	private := server.Create(t, api.CreateRequest{})
	private.StartWebApp()
	for _, page := range []string{"private.html", "neighbour.html"} {
		file, err := os.Open("testdata/" + page)
		testserver.Must(t, err)
		_, err = private.WriteFile(t.Context(), "/tmp/"+page, file, 0)
		testserver.Must(t, errors.Join(err, file.Close()))
	}
	forks, err := private.Fork(t.Context(), api.ForkRequest{})
	testserver.Must(t, err)
	privateURL := publish(t, private, testserver.WebPort, api.AccessPrivate)
	neighbourURL := publish(t, server.Box(t, forks[0]), testserver.WebPort, api.AccessPublic)
	token, err := private.PreviewToken(t.Context(), testserver.WebPort, api.TokenRequest{})
	testserver.Must(t, err)

	for name, convert := range map[string]*strings.Replacer{
		"domain":    strings.NewReplacer(),
		"localhost": strings.NewReplacer("https://", "http://", domain+":8443", strings.Replace(server.URL, "http://127.0.0.1", "localhost", 1)),
	} {
		t.Run(name, func(t *testing.T) {
			testserver.Must(t, private.Pause(t.Context()))
			link := convert.Replace(privateURL) + "/private.html?" + url.Values{
				token.QueryParam: {token.Token}, "next": {convert.Replace(neighbourURL) + "/neighbour.html"},
				"api": {convert.Replace("https://" + domain + ":8443")},
			}.Encode()
			// The page that takes the report is another site's, and shows the link in a frame.
			framed := convert.Replace(privateURL) + "/framed-" + name
			reports := make(chan string, 1)
			serveReports(t, func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/report" {
					fmt.Fprintf(w, `<!doctype html><iframe src="%s"></iframe>`, html.EscapeString(framed+"?"+token.QueryParam+"="+token.Token))
					reports <- r.FormValue("seen")
				}
			})
			browse(t, cert, link)
			var seen sightings
			select {
			case report := <-reports:
				testserver.Must(t, json.Unmarshal([]byte(report), &seen))
			case <-time.After(testserver.Patience):
				t.Fatalf("the pages did not finish; the app was asked for:\n%s", private.Sh("cat /tmp/requests"))
			}
			want := sightings{
				SecureContext: true, Socket: true, Posted: "hello", NeighbourAPI: http.StatusUnauthorized,
				OwnCookies: "server=1; script=1", AppCookies: "server=1; script=1",
			}
			if seen != want {
				t.Errorf("the browser saw %+v\nwant %+v", seen, want)
			}
			var requests string
			testserver.Eventually(t, "the frame loads", func() bool {
				requests = private.Sh("cat /tmp/requests")
				return strings.Contains(requests, "/framed-"+name)
			})
			if strings.Contains(requests, "from-neighbour") || strings.Contains(requests, token.Token) {
				t.Errorf("the private app was asked for:\n%s", requests)
			}
		})
	}
}

func serveReports(t *testing.T, handler http.HandlerFunc) {
	listener, err := net.Listen("tcp", reportAddress)
	testserver.Must(t, err)
	server := &http.Server{Handler: handler}
	t.Cleanup(func() { _ = server.Close() })
	go server.Serve(listener) //nolint:errcheck // It ends with the test.
}

// browse opens a URL in a new Chromium, which is told of the domain and of nothing under localhost.
func browse(t *testing.T, cert testserver.Certificate, url string) {
	key, home := sha256.Sum256(cert.Leaf.RawSubjectPublicKeyInfo), t.TempDir()
	cmd := exec.Command("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server",
		"--disable-background-networking", "--disable-component-update", "--disable-sync", "--user-data-dir="+home,
		"--no-sandbox", // These tests run as root, where Chromium starts only without one.
		"--host-resolver-rules=MAP *"+domain+" 127.0.0.1",
		"--ignore-certificate-errors-spki-list="+base64.StdEncoding.EncodeToString(key[:]), "--remote-debugging-port=0", url)
	cmd.Env = append(os.Environ(), "HOME="+home, "TMPDIR="+home)
	background(t, cmd)
}
