// Package crash breaks the server at seeded random points and checks that it
// keeps every promise that it had made.
package crash

import (
	"testing"

	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestMain(m *testing.M) { ts.Main(m) }
