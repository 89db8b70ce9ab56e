// Package transfer tests diff, export and import on real servers.
package transfer

import (
	"bytes"
	"os/exec"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestMain(m *testing.M) { testserver.Main(m) }

var must = testserver.Must

func fork(t *testing.T, s *testserver.Server, source *testserver.Box, name string) *testserver.Box {
	t.Helper()
	forks, err := source.Fork(t.Context(), api.ForkRequest{Name: name})
	must(t, err)
	return s.Box(t, forks[0])
}

// run runs a command that must end with that exit code.
func run(t *testing.T, cmd *exec.Cmd, code int) (stdout, stderr string) {
	t.Helper()
	var out, errOut bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != code {
		t.Fatalf("%v: %v, want exit code %d\n%.2000s%.2000s", cmd.Args, err, code, &out, &errOut)
	}
	return out.String(), errOut.String()
}
