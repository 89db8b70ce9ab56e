// Package conformance holds the promises that every engine must keep. It tests
// the real binary through the HTTP API.
package conformance

import (
	"testing"

	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestMain(m *testing.M) { testserver.Main(m, systemTools, dockerTools) }

// eachEngine runs fn as a subtest on a new server for each engine.
func eachEngine(t *testing.T, opts testserver.Options, fn func(t *testing.T, s *testserver.Server)) {
	t.Helper()
	for _, engine := range testserver.Engines() {
		t.Run(engine, func(t *testing.T) { fn(t, testserver.NewSeeded(t, engine, opts)) })
	}
}
