package testserver

import (
	"os"
	"os/exec"
	"testing"
)

// RequirePrograms skips a test if a program is not on the PATH, or under CI fails it.
func RequirePrograms(t testing.TB, names ...string) {
	t.Helper()
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil && os.Getenv("CI") != "" {
			t.Fatal(err)
		} else if err != nil {
			t.Skipf("%s is not installed; run: make test", name)
		}
	}
}
