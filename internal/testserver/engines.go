package testserver

import (
	"cmp"
	"os"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/internal/engine/microvm"
)

// Engines lists those to test: gVisor and QEMU, or what TORPOR_TEST_ENGINES names.
func Engines() []string {
	return strings.Split(cmp.Or(os.Getenv("TORPOR_TEST_ENGINES"), "gvisor,qemu"), ",")
}

// Emulated reports whether the tests themselves run in the emulated rig.
func Emulated() bool { return os.Getenv("TORPOR_TEST_EMULATED") != "" }

// RequireEngine skips a test whose engine this host lacks, or under CI fails it.
func RequireEngine(t testing.TB, name string) {
	t.Helper()
	if _, err := microvm.FindQEMU(); name == microvm.QEMUName && err != nil {
		if os.Getenv("CI") != "" {
			t.Fatal(err)
		}
		t.Skip(err)
	}
}

// Machine reports whether the sandbox has a kernel of its own.
func (b *Box) Machine() bool { return b.Created.Engine != "gvisor" }

// Light reports whether to spare the sandbox heavy work: it is a machine, which may
// be emulated, and the long tests were not asked for.
func (b *Box) Light() bool { return b.Machine() && os.Getenv("TORPOR_TEST_LONG") == "" }

// Rounds is how often to repeat something in the sandbox: full times, or if Light a fifth of that.
func (b *Box) Rounds(full int) int {
	if b.Light() {
		return max(full/5, 2)
	}
	return full
}
