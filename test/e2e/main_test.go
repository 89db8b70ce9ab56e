// Package e2e tests the server as its users meet it: the real binary, real
// sandboxes and the public SDK.
package e2e

import (
	"testing"

	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestMain(m *testing.M) { testserver.Main(m) }
