// Package ingress tests a server under a domain, with a real browser and a real
// certificate authority.
package ingress

import (
	"bytes"
	"io"
	"net/http"
	"os/exec"
	"syscall"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestMain(m *testing.M) { testserver.Main(m) }

const domain = "torpor.test"

// background runs a program and its children until the test ends.
func background(t *testing.T, cmd *exec.Cmd) {
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = &output, &output, &syscall.SysProcAttr{Setpgid: true}
	testserver.Must(t, cmd.Start())
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		if _ = cmd.Wait(); t.Failed() {
			t.Logf("%s printed:\n%s", cmd.Path, output.Bytes()[max(0, output.Len()-4000):])
		}
	})
}

// get checks the status of a reply, and returns it with its body.
func get(t *testing.T, visitor *http.Client, status int, url string) (*http.Response, string) {
	t.Helper()
	resp, err := visitor.Get(url)
	testserver.Must(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != status {
		t.Fatalf("GET %s: %s, %v, want %d\n%s", url, resp.Status, err, status, body)
	}
	return resp, string(body)
}

func publish(t *testing.T, box *testserver.Box, port int, access api.Access) string {
	t.Helper()
	published, err := box.Publish(t.Context(), port, access)
	testserver.Must(t, err)
	return published.URL
}
