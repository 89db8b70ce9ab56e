package testserver

import (
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// seeds keeps, for each engine, what its last server had made that another can use.
var seeds struct {
	sync.Mutex
	dir string
}

// NewSeeded is New for a server of engine in a new data directory. A machine's
// server starts with the saved boots of the last one, which spares it an emulated boot.
func NewSeeded(t testing.TB, engine string, opts Options) *Server {
	t.Helper()
	Require(t)
	RequireEngine(t, engine)
	opts.Args = append([]string{"--engine=" + engine}, opts.Args...)
	if engine == "gvisor" {
		return New(t, opts)
	}
	opts.Data = filepath.Join(t.TempDir(), "data")
	sow(t, engine, func(seed string) (from, to string) { return seed, opts.Data })
	t.Cleanup(func() { sow(t, engine, func(seed string) (from, to string) { return opts.Data, seed }) })
	return New(t, opts)
}

func sow(t testing.TB, engine string, route func(seed string) (from, to string)) {
	seeds.Lock()
	defer seeds.Unlock()
	if seeds.dir == "" {
		var err error
		seeds.dir, err = os.MkdirTemp("", "seeds")
		Must(t, err)
	}
	from, to := route(filepath.Join(seeds.dir, engine))
	if _, err := os.Stat(filepath.Join(from, "booted")); err != nil {
		return
	}
	// A saved boot trusts its server's authority.
	const script = `rm -rf "$1" && mkdir -m 711 "$1" && touch "$1/torpor.lock" && cd "$0" && cp -al booted builds gateway-ca.pem "$1"`
	if out, err := exec.Command("sh", "-c", script, from, to).CombinedOutput(); err != nil {
		t.Errorf("seeding a data directory: %v: %s", err, out)
	}
}
