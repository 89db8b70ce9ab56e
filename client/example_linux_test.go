package client_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestMain(m *testing.M) { testserver.Main(m) }

// The example has no Output comment, since it needs a server. This gives it one.
func TestExample(t *testing.T) {
	s := testserver.New(t, testserver.Options{})
	t.Setenv("TORPOR_URL", s.URL)
	t.Setenv("TORPOR_API_KEY", s.Key)
	out, err := os.Create(filepath.Join(t.TempDir(), "stdout"))
	testserver.Must(t, err)
	defer out.Close()
	stdout := os.Stdout
	defer func() { os.Stdout = stdout }()
	os.Stdout = out
	Example()
	os.Stdout = stdout
	if got, err := os.ReadFile(out.Name()); err != nil || string(got) != "42\nexit code 0\n" {
		t.Fatalf("the example printed %q, %v", got, err)
	}
}
