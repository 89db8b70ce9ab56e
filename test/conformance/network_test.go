package conformance

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/archive"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// reaches reports whether an HTTP server at that address answers the sandbox.
func reaches(box *testserver.Box, address string) bool {
	got := box.Sh("curl -so /dev/null -w '%{http_code}%header{x-torpor-error}' http://" + address + "/health || true")
	return got != "000" && got != "403egress_blocked"
}

func TestNetwork(t *testing.T) {
	outside, site := outsideWorld(t), t.TempDir()
	outside.nameServer(t, map[string]string{"www.example.com.": publicAddress, "rebound.example.com.": "10.1.2.3"})
	plain, secure, root := outside.serve(t, http.FileServerFS(os.DirFS(site)))
	testserver.Must(t, os.WriteFile(site+"/hello", []byte("hello"), 0o644))
	onHost, err := net.Listen("tcp4", ":0")
	testserver.Must(t, err)
	defer onHost.Close()
	go http.Serve(onHost, http.NotFoundHandler()) //nolint:errcheck // It ends with the test.

	opts := testserver.Options{
		Args: []string{"--allow-private=192.168.1.0/24", "--resolve=db.internal=172.16.0.9"},
		Env:  []string{"SSL_CERT_FILE=" + root},
	}
	eachEngine(t, opts, func(t *testing.T, s *testserver.Server) {
		created := s.Create(t, api.CreateRequest{EnvVars: map[string]string{
			"PORT": fmt.Sprint(plain), "SITE": fmt.Sprint("https://www.example.com:", secure),
		}}).Created

		t.Run("reach", func(t *testing.T) {
			box := s.Box(t, created)
			want := map[string]bool{publicAddress: true, "www.example.com": true, "db.internal": true, "rebound.example.com": false, "missing.example.com": false}
			for _, address := range privateAddresses {
				want[address] = address == "192.168.1.9"
			}
			for host, open := range want {
				wantSame(t, "reaching "+host, reaches(box, host+":$PORT"), open)
			}
			_, apiPort, _ := net.SplitHostPort(strings.TrimPrefix(s.URL, "http://"))
			for _, host := range []string{hostAddress, "127.0.0.1", "localhost", "169.254.77.1", "0.0.0.0"} {
				for _, port := range []any{apiPort, onHost.Addr().(*net.TCPAddr).Port} {
					address := fmt.Sprint(host, ":", port)
					wantSame(t, "reaching the host at "+address, reaches(box, address), false)
				}
			}
			if !strings.Contains(s.Log(), "--allow-private") {
				t.Error("the server's log does not say how to lift a block")
			}
		})
		t.Run("pause", func(t *testing.T) { networkPause(t, s, s.Box(t, created), outside.echo(t)) })
		t.Run("real work", func(t *testing.T) { networkRealWork(t, s, s.Box(t, created), site) })
	})
}

func networkPause(t *testing.T, s *testserver.Server, box *testserver.Box, echo string) {
	address := box.Sh("getent ahostsv4 www.example.com | awk 'NR == 1 {print $1}'")
	for _, depth := range []api.Sleep{api.SleepMemory, api.SleepDisk} {
		d := spawnDialogue(t, box, api.ExecRequest{Command: "python3", Args: []string{"-uc", `
import socket, sys
s = socket.create_connection(sys.argv[1].split("/"))
s.sendall(b"connected")
print(s.recv(9).decode())
try:
    print(s.recv(1) or "EOF")
except OSError as e:
    print(type(e).__name__)`, echo}})
		d.hear("connected")
		testserver.Must(t, box.Sleep(t.Context(), depth))
		box.Expect("curl -sS http://"+address+":$PORT/hello", "hello")
		d.hear("ConnectionResetError")
		d.end(client.Exit{})
	}
	forks, err := box.Fork(t.Context(), api.ForkRequest{})
	testserver.Must(t, err)
	fork := s.Box(t, forks[0])
	fork.Expect("curl -sS http://"+address+":$PORT/hello", "hello")
	testserver.Must(t, fork.Delete(t.Context()))
}

// publish builds a Git repository, an npm package and a wheel in /site.
const publish = `set -e; mkdir -p /site/simple/tiny /src/package /src/tiny-1.0.dist-info; cd /src
echo 'module.exports = 41' >package/index.js
echo '{"name": "tiny", "version": "1.0.0"}' >package/package.json
tar czf /site/tiny.tgz package
echo '{"name": "tiny", "dist-tags": {"latest": "1.0.0"},
  "versions": {"1.0.0": {"name": "tiny", "version": "1.0.0", "dist": {"tarball": "'$SITE'/tiny.tgz"}}}}' >/site/tiny
echo 'value = 42' >tiny.py
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n' >tiny-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.0.dist-info/WHEEL
touch tiny-1.0.dist-info/RECORD
python3 -m zipfile -c /site/simple/tiny/tiny-1.0-py3-none-any.whl tiny.py tiny-1.0.dist-info
git init -q; git add tiny.py; git -c user.name=test -c user.email=test@example.com commit -qm first
git clone -q --bare . /site/repo.git; git -C /site/repo.git update-server-info`

func networkRealWork(t *testing.T, s *testserver.Server, box *testserver.Box, site string) {
	box.Sh(publish)
	packed, err := box.OpenTar(t.Context(), "/site")
	testserver.Must(t, err)
	defer packed.Close()
	testserver.Must(t, archive.ExtractTar(packed, site))

	// Nothing tells these programs whom to trust.
	box.Expect("curl -sS $SITE/hello", "hello")
	box.Expect("git clone -q $SITE/repo.git && cat repo/tiny.py", "value = 42")
	if box.Light() {
		box.Sh("mkdir -p node_modules/tiny && curl -sS $SITE/tiny.tgz | tar -xz -C node_modules/tiny --strip-components=1")
	} else {
		box.Expect(`python3 -c "import urllib.request as r; print(r.urlopen('$SITE/hello').read().decode())"`, "hello")
		box.Expect(`node -e "fetch('$SITE/hello').then(r => r.text()).then(console.log)"`, "hello")
		box.Expect(`pip install -q --index-url $SITE/simple tiny && python3 -c 'import tiny; print(tiny.value)'`, "42")
		box.Sh("echo {} >package.json; npm install --registry $SITE --no-audit --no-update-notifier tiny")
	}

	_, err = box.Start(t.Context(), api.ExecRequest{
		Command: `node -e "let n = require('tiny'); require('http').createServer((_, r) => r.end(String(n++))).listen(3000)"`,
	})
	testserver.Must(t, err)
	box.Expect("until curl -s localhost:3000; do sleep .1; done", "41")
	neighbour := s.Create(t, api.CreateRequest{})
	for _, host := range []string{box.Sh("hostname -I | cut -d' ' -f1"), hostAddress} {
		wantSame(t, "a neighbour's reaching it at "+host, reaches(neighbour, host+":3000"), false)
	}
	testserver.Must(t, box.Sleep(t.Context(), api.SleepDisk))
	box.Expect("curl -sS localhost:3000", "42")
}
