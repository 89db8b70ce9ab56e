package bench

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/ca"
)

// The guest reaches one web server in three ways: by these names, and at routedAddr.
const (
	relayedHost = "relayed.bench.test"
	secretHost  = "secret.bench.test"
	secretValue = "the-real-value-of-the-benchmark"
	openConns   = 1000
)

// site sends bytes for a second under /bulk, and elsewhere a short reply to whoever has the secret.
func site(w http.ResponseWriter, r *http.Request) {
	switch {
	case r.URL.Path == "/bulk":
		piece := make([]byte, 1<<20)
		for began := time.Now(); time.Since(began) < time.Second; {
			_, _ = w.Write(piece)
		}
	case r.Header.Get("Authorization") == "Bearer "+secretValue:
		_, _ = io.WriteString(w, `{"ok":true}`)
	default:
		w.WriteHeader(http.StatusUnauthorized)
	}
}

// serveSite returns the ports of site, plain and secure, on the listeners that listen makes.
func (r *rig) serveSite(leaves []tls.Certificate, listen func() net.Listener) (plain, secure int) {
	server := &http.Server{
		Handler: http.HandlerFunc(site), ErrorLog: log.New(io.Discard, "", 0),
		TLSConfig: &tls.Config{Certificates: leaves, NextProtos: []string{"h2", "http/1.1"}},
	}
	r.later(func() { server.Close() })
	first, second := listen(), listen()
	go server.Serve(first)             //nolint:errcheck // It ends with the measure.
	go server.ServeTLS(second, "", "") //nolint:errcheck // So does this.
	return first.Addr().(*net.TCPAddr).Port, second.Addr().(*net.TCPAddr).Port
}

func (r *rig) network() []Result {
	authority, root := get(ca.New()), filepath.Join(r.newDir("root"), "root.pem")
	var leaves []tls.Certificate
	for _, host := range []string{routedAddr.String(), relayedHost, secretHost} {
		leaves = append(leaves, *get(authority.Leaf(host)))
	}
	must(os.WriteFile(root, authority.PEM(), 0o600))
	trusted := os.Getenv("SSL_CERT_FILE")
	must(os.Setenv("SSL_CERT_FILE", root))
	r.later(func() { _ = os.Setenv("SSL_CERT_FILE", trusted) })

	s := r.serve(r.newDir("server"), "--pool=0", "--resolve="+relayedHost+"=127.0.0.1", "--resolve="+secretHost+"=127.0.0.1")
	get(s.CreateSecret(r.ctx, api.SecretRequest{Name: "key", Value: secretValue, Hosts: []string{secretHost}, Auth: api.SecretAuth{Type: "bearer"}}))
	b := s.box(get(s.Create(r.ctx, api.CreateRequest{Name: "bench", Secrets: map[string]string{"KEY": "key"}})).ID)
	plain, secure := r.serveSite(leaves, func() net.Listener { return get(net.Listen("tcp4", "127.0.0.1:0")) })
	routedPlain, routedSecure := r.serveSite(leaves, r.routeAround(s))

	results := []Result{r.openConnections(s, b, secure)} // first, while the server's heap is as it started
	download := func(host any, port int) func() float64 {
		return func() float64 {
			return 1000 * (1 << 30) / b.figures(fmt.Sprintf("curl -fsSo /dev/null -w '%%{speed_download}' http://%v:%d/bulk", host, port))[0]
		}
	}
	m := r.medians(r.few(), download(relayedHost, plain), download(routedAddr, routedPlain))
	// The throughput must be 0.7 of the baseline's.
	results = append(results, timing("download", "Download, for each GiB", m[0], "a routed link", m[1], 1.43))

	for _, version := range []string{"1.1", "2"} {
		requests := func(key string, host any, port int) func() float64 {
			return func() float64 {
				times := b.figures(fmt.Sprintf(`curl -fsS --fail-early --http%s -o /dev/null -w '%%{time_total} ' -H "Authorization: Bearer %s" 'https://%v:%d/[1-200]'`, version, key, host, port))
				return 1e6 * slices.Sorted(slices.Values(times))[len(times)/2]
			}
		}
		m = r.medians(r.few(), requests("$KEY", secretHost, secure), requests(secretValue, routedAddr, routedSecure))
		results = append(results, Result{
			Name: "substitution_http" + version[:1], Value: m[0] - m[1], Unit: "µs", Target: 1000,
			Measure: fmt.Sprintf("Kept-alive HTTP/%s request with a secret: added to a routed link's %.0f µs", version, m[1]),
		})
	}
	return results
}

// openConnections weighs the costlier kind of connection: intercepted, each after a request.
func (r *rig) openConnections(s *server, b box, port int) Result {
	b.sh(fmt.Sprintf(`ulimit -n 4096; python3 -c '
import http.client, os, ssl, time
context, held = ssl.create_default_context(cafile="/usr/local/share/ca-certificates/torpor-host.crt"), []
for _ in range(%d):
    held.append(http.client.HTTPSConnection("%s", %d, context=context))
    held[-1].request("GET", "/", headers={"Authorization": "Bearer " + os.environ["KEY"]})
    assert held[-1].getresponse().read()
print("open", flush=True)
time.sleep(3600)' >/tmp/held 2>&1 & echo $! >/tmp/holder`, openConns, secretHost, port))
	r.await(func() bool {
		time.Sleep(time.Second)
		return len(get(b.ReadFile(r.ctx, "/tmp/held"))) > 0
	})
	b.sh("grep -qx open /tmp/held || ! cat /tmp/held >&2")
	defer b.sh("kill $(cat /tmp/holder)")
	var kib float64
	_, rest, _ := strings.Cut(string(get(os.ReadFile(fmt.Sprintf("/proc/%d/status", s.pid)))), "RssAnon:")
	get(fmt.Sscan(rest, &kib))
	return Result{Name: "connections_memory", Measure: "1,000 intercepted connections: all the server's private memory", Value: kib / 1024, Unit: "MiB", Target: 100}
}

// figures returns the numbers that a shell line prints.
func (b box) figures(line string) (figures []float64) {
	result := get(b.Exec(b.ctx, api.ExecRequest{Command: line}))
	if result.ExitCode != 0 {
		must(fmt.Errorf("%s: exit code %d: %s", line, result.ExitCode, result.Stderr))
	}
	for field := range strings.FieldsSeq(result.Stdout) {
		figures = append(figures, get(strconv.ParseFloat(field, 64)))
	}
	return figures
}
