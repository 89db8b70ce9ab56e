package conformance

import (
	"compress/gzip"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// edge is the world as the tests of rules and secrets need it.
type edge struct {
	*testserver.Server
	env       map[string]string
	asked     *sync.Map     // the names that reached the name server
	strangers *atomic.Int32 // the connections that reached $CLOSED
	// first and second are the secret's values. They are random, so that a search
	// can find them only where they have leaked.
	first, second string
}

// ServeHTTP names the credential that it got. Under /echo it repeats it, and
// under /repo.git it is an empty repository that asks for it.
func (e *edge) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	got := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	if _, password, ok := r.BasicAuth(); ok {
		got = password
	}
	verdict := map[string]string{e.first: "first", e.second: "second", "": "none"}[got]
	switch {
	case r.URL.Path == "/echo":
		w.Header().Set("X-Echo", r.Header.Get("Authorization"))
		w.Header().Set("Content-Encoding", "gzip")
		z := gzip.NewWriter(w)
		fmt.Fprint(z, got)
		z.Close()
	case r.URL.Path == "/version":
		fmt.Fprint(w, verdict, " ", r.Proto)
	case verdict == "":
		http.Error(w, "unknown", http.StatusUnauthorized)
	case strings.HasPrefix(r.URL.Path, "/repo.git/") && verdict == "none":
		w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
		w.WriteHeader(http.StatusUnauthorized)
	case r.URL.Path == "/repo.git/info/refs":
		fmt.Fprintf(w, "%s\trefs/heads/%s\n", strings.Repeat("1", 40), verdict)
	case r.URL.Path == "/repo.git/HEAD":
		http.NotFound(w, r)
	default:
		fmt.Fprint(w, verdict)
	}
}

func TestEdge(t *testing.T) {
	outside := outsideWorld(t)
	e := &edge{first: rand.Text(), second: rand.Text(), strangers: new(atomic.Int32)}
	e.asked = outside.nameServer(t, map[string]string{
		"api.example.com.": publicAddress, "git.example.com.": publicAddress, "www.example.com.": publicAddress, "unlisted.example.com.": otherAddress,
	})
	plain, secure, root := outside.serve(t, e)
	closed, closedPort := outside.listen(t)
	go func() {
		for conn, err := closed.Accept(); err == nil; conn, err = closed.Accept() {
			e.strangers.Add(1)
			_, _ = io.WriteString(conn, "HTTP/1.0 200 OK\r\n\r\n")
			conn.Close()
		}
	}()
	_, echo, _ := strings.Cut(outside.echo(t), "/")
	e.env = map[string]string{
		"API": fmt.Sprint("https://api.example.com:", secure), "GIT": fmt.Sprint("git.example.com:", secure), "WWW": fmt.Sprint("https://www.example.com:", secure),
		"PLAIN": fmt.Sprint(plain), "CLOSED": fmt.Sprint(closedPort), "ECHO": echo,
	}
	eachEngine(t, testserver.Options{Env: []string{"SSL_CERT_FILE=" + root}}, func(t *testing.T, s *testserver.Server) {
		e.Server = s
		// The steps build on each other, as one sandbox serves them all.
		created := s.Create(t, api.CreateRequest{EnvVars: e.env, Network: api.Network{AllowOut: []string{"api.example.com", "www.example.com"}}}).Created
		for _, step := range []struct {
			name string
			run  func(*testing.T, *testserver.Box)
		}{
			{"allowlist", e.allowlist}, {"tighten", e.tighten}, {"attach", e.attach}, {"programs", e.programs}, {"Go and Chromium", e.heavyPrograms},
			{"fork", e.fork}, {"restart", e.restart}, {"search", e.search}, {"detach", e.detach},
		} {
			if !t.Run(step.name, func(t *testing.T) { step.run(t, s.Box(t, created)) }) {
				return
			}
		}
	})
}

func wantText(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%.2000q lacks %q", got, part)
		}
	}
}

func setRules(t *testing.T, box *testserver.Box, rules api.Network) {
	t.Helper()
	_, err := box.SetNetwork(t.Context(), rules)
	testserver.Must(t, err)
}

// awaitRow waits for a row of the log, described as "host verdict match_rule".
func awaitRow(t *testing.T, box *testserver.Box, want string) {
	t.Helper()
	testserver.Eventually(t, "the network log has "+want, func() bool {
		log, err := box.NetworkLog(t.Context(), client.NetworkLogOptions{Limit: 200})
		testserver.Must(t, err)
		return slices.ContainsFunc(log.Data, func(row api.NetworkEvent) bool {
			return strings.TrimSpace(fmt.Sprintln(row.Host, row.Verdict, row.MatchRule)) == want
		})
	})
}

func (e *edge) allowlist(t *testing.T, box *testserver.Box) {
	box.Expect("curl -sS $WWW", "none")
	const other = otherAddress + ":$CLOSED"
	box.Expect(`for args in "http://`+other+`" "-HHost:www.example.com http://`+other+`" "--connect-to ::`+other+` $WWW"; do
		curl -so /dev/null -w '%{http_code} ' $args; done; true`, "403 403 403")
	wantText(t, box.Sh("curl -sS https://unlisted.example.com:$CLOSED"), "unlisted.example.com is not in the sandbox's allow_out")
	wantSame(t, "connections to a host that is not allowed", e.strangers.Load(), 0)
	box.Sh("getent hosts leak.example.com; bash -c 'echo >/dev/udp/" + otherAddress + "/443'")
	for _, name := range []string{"unlisted.example.com.", "leak.example.com."} {
		_, asked := e.asked.Load(name)
		wantSame(t, "the name server's seeing "+name, asked, false)
	}
	for _, row := range []string{"www.example.com allowed domain", "unlisted.example.com blocked implicit-deny", "blocked protocol"} {
		awaitRow(t, box, row)
	}
}

func (e *edge) tighten(t *testing.T, box *testserver.Box) {
	d := spawnDialogue(t, box, api.ExecRequest{Stdin: true, Command: "bash", Args: []string{"-c", `
exec 3<>/dev/tcp/api.example.com/$ECHO 4<>/dev/tcp/www.example.com/$ECHO
try() { (echo open >&$1 && head -n1 <&$1 | grep open) 2>/dev/null || echo closed; }
while read; do echo $(try 3) $(try 4); done`}})
	d.say("")
	d.hear("open open")
	setRules(t, box, api.Network{
		AllowOut:  []string{"api.example.com", "git.example.com"},
		HTTPRules: []api.HTTPRule{{Host: "git.example.com", Action: "deny", Methods: []string{"PUT"}, Path: "/pulls/*/merge"}},
	})
	d.say("")
	d.hear("open closed")
	testserver.Must(t, d.CloseStdin())
	d.end(client.Exit{})
	box.Expect("curl -sS https://$GIT/pulls/1/merge", "none")
	wantText(t, box.Sh("curl -sS -XPUT https://$GIT/pulls/1/merge"), "deny PUT git.example.com/pulls/*/merge")
}
