package image

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/internal/image/aptsource"
)

func TestHostSettingsStayOutOfTheImage(t *testing.T) {
	const proxy = `Acquire::http::Proxy "http://me:hunter2@proxy.example:3128";`
	const config = proxy + "\nAcquire::Check-Valid-Until \"false\";\nDPkg::Post-Invoke:: \"host-hook\";\n"
	for url, inGuest := range map[string]bool{
		"http://mirror.example/debian":             true,
		"https://me:hunter2@mirror.example/debian": false,
	} {
		files := bootstrapFiles(aptsource.Mirror{URL: url}, config)
		if conf := files["host.conf"]; !strings.Contains(conf, proxy) || strings.Contains(conf, "host-hook") {
			t.Errorf("the build's settings are:\n%s", conf)
		}
		guest := files["guest.sources"] + files["guest.conf"] + files["setup.sh"]
		if strings.Contains(guest, "hunter2") || strings.Contains(guest, "mirror.example") != inGuest || strings.Contains(guest, "Valid-Until") != inGuest {
			t.Errorf("with %s the guest gets:\n%s", url, guest)
		}
	}
}

// stubborn mounts over $1 and starts a process that leaves its session. That
// process holds the log open, so the log's end proves that it is dead.
const stubborn = `set -e; mount -t tmpfs none "$1"; touch "$1/mounted"; setsid sleep 600 & echo ready; echo ready >&2; wait`

func TestCancelEndsEveryProcess(t *testing.T) {
	needNamespaces(t)
	dir := t.TempDir()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := runIsolated(ctx, io.Discard, func(r io.Reader) error {
		_, err := bufio.NewReader(r).ReadString('\n')
		must(t, err)
		wantNames(t, dir)
		cancel()
		_, err = io.Copy(io.Discard, r)
		return err
	}, stubborn, dir)
	wantError(t, err, "killed")
}

func TestKilledServerEndsEveryProcess(t *testing.T) {
	const envDir = "TORPOR_TEST_ISOLATED_DIR"
	if dir := os.Getenv(envDir); dir != "" {
		must(t, runIsolated(t.Context(), os.Stderr, func(r io.Reader) error {
			_, err := io.Copy(io.Discard, r)
			return err
		}, stubborn, dir))
		return
	}
	needNamespaces(t)
	dir := t.TempDir()
	server := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	server.Env = append(os.Environ(), envDir+"="+dir)
	pipe, err := server.StderrPipe()
	must(t, err)
	must(t, server.Start())
	log := bufio.NewReader(pipe)
	line, _ := log.ReadString('\n')
	must(t, server.Process.Kill())
	_, err = io.Copy(io.Discard, log)
	must(t, err)
	wantError(t, server.Wait(), "killed")
	if line != "ready\n" {
		t.Errorf("the script said %q", line)
	}
	wantNames(t, dir)
}

func TestScriptGetsTheProxyButNoSecrets(t *testing.T) {
	needNamespaces(t)
	t.Setenv("http_proxy", "http://proxy.example")
	t.Setenv("TORPOR_API_KEY", "hunter2")
	var env []byte
	must(t, runIsolated(t.Context(), io.Discard, func(r io.Reader) (err error) {
		env, err = io.ReadAll(r)
		return err
	}, `echo "$http_proxy,$TORPOR_API_KEY"`))
	if string(env) != "http://proxy.example,\n" {
		t.Errorf("the script saw %q", env)
	}
}
