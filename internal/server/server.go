// Package server assembles the parts into one running Torpor.
package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/torpor-sandbox/torpor/internal/control"
	"github.com/torpor-sandbox/torpor/internal/db"
	"github.com/torpor-sandbox/torpor/internal/doctor"
	"github.com/torpor-sandbox/torpor/internal/engine"
	"github.com/torpor-sandbox/torpor/internal/engine/gvisor"
	"github.com/torpor-sandbox/torpor/internal/fault"
	"github.com/torpor-sandbox/torpor/internal/gateway"
	"github.com/torpor-sandbox/torpor/internal/httpapi"
	"github.com/torpor-sandbox/torpor/internal/image"
	"github.com/torpor-sandbox/torpor/internal/local"
	"github.com/torpor-sandbox/torpor/internal/node"
	"github.com/torpor-sandbox/torpor/internal/payload"
	"github.com/torpor-sandbox/torpor/internal/store"
)

// The server's own files in the data directory.
const (
	databaseFile = "torpor.db"
	storeKeyFile = "store.key"
	storeDir     = "store"
)

// Config is what the operator chooses.
type Config struct {
	Data, Listen string
	// Engine is "auto" or an engine's name.
	Engine string
	// Cache holds the base template's image, for all servers on the host.
	Cache string
	// Store is a directory or an S3 URL. Empty means the last one used, at first one inside Data.
	Store string
	// Build is a directory to use in place of the embedded engine and agent.
	Build   string
	Gateway gateway.Config
	// Pool is how many sandboxes are kept ready.
	Pool int
	// MemoryMiB and FloorMiB are as in node.Config.
	MemoryMiB, FloorMiB            int
	Frozen, SinkAfter, ExecTimeout time.Duration
	// Out takes what is meant for a person.
	Out    io.Writer
	Logger *slog.Logger
}

// Run serves until ctx ends, then saves every sandbox and leaves the host clean.
func Run(ctx context.Context, cfg Config) (err error) {
	engineName, err := chooseEngine(cfg.Engine)
	if err != nil {
		return err
	}
	if err := doctor.Blocker(); err != nil {
		return err
	}
	if cfg.Data, err = filepath.Abs(cfg.Data); err != nil {
		return err
	}
	unlock, err := lockData(cfg.Data)
	if err != nil {
		return err
	}
	defer unlock()
	if err := refuseHalfRestored(cfg.Data); err != nil {
		return err
	}
	key, err := adminKey(cfg.Data)
	if err != nil {
		return err
	}
	front, err := listen(cfg)
	if err != nil {
		return err
	}
	closeFront := sync.OnceFunc(front.close)
	defer closeFront()

	parts, err := open(ctx, cfg, engineName)
	if err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	closeAdmin, err := serveAdmin(parts)
	if err != nil {
		return errors.Join(err, parts.close())
	}
	front.serve(httpapi.New(parts.control, key, cfg.Logger))
	greet(cfg, front.url, engineName)
	<-ctx.Done()
	fmt.Fprintln(cfg.Out, "Saving every sandbox, then stopping.")
	closeAdmin()
	err = parts.stop()
	// The database outlasts the last request.
	closeFront()
	return errors.Join(err, parts.db.Close())
}

func chooseEngine(name string) (string, error) {
	if name != "auto" && name != gvisor.Name {
		return "", fmt.Errorf("there is no engine %q; use auto or %s", name, gvisor.Name)
	}
	return gvisor.Name, nil
}

func greet(cfg Config, url, engineName string) {
	command := os.Args[0]
	if len(local.Servers()) > 1 {
		command += " --data " + cfg.Data
	}
	fmt.Fprintf(cfg.Out, "Torpor is ready at %s\n  engine:  %s\n  API key: %s\nTry, in another terminal:\n  %s run -- python3 -c 'print(6 * 7)'\n",
		url, engineName, filepath.Join(cfg.Data, local.KeyFile), command)
}

// parts is what a running server is made of.
type parts struct {
	data    string
	db      *db.DB
	store   *store.Store
	node    *node.Node
	control *control.Control
	// backingUp is held by the one backup that may run.
	backingUp sync.Mutex
}

// open starts the parts.
func open(ctx context.Context, cfg Config, engineName string) (_ *parts, err error) {
	p := &parts{data: cfg.Data}
	if p.db, err = db.Open(ctx, filepath.Join(cfg.Data, databaseFile)); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, p.close())
		}
	}()
	if p.store, err = chooseStore(ctx, cfg.Data, cfg.Store, cfg.Logger); err != nil {
		return nil, err
	}
	if err := restartTimersOnce(ctx, cfg.Data, p.db); err != nil {
		return nil, err
	}
	nodeConfig, err := cfg.nodeConfig()
	if err != nil {
		return nil, err
	}
	base, err := image.Base{CacheDir: cfg.Cache, Progress: cfg.Out, RunInSandbox: builder{nodeConfig, engineName, cfg.Cache}.run}.Ensure(ctx)
	if err != nil {
		return nil, fmt.Errorf("building the base template: %w", err)
	}
	nodeConfig.Store = p.store
	if p.node, err = node.Open(context.WithoutCancel(ctx), nodeConfig); err != nil {
		return nil, err
	}
	if err := p.node.AddImage(base.Path, base.Digest); err != nil {
		return nil, err
	}
	if err := p.node.Prune(base.Digest); err != nil {
		cfg.Logger.Warn("old engine builds and images are kept", "error", err)
	}
	shape := node.Shape{Engine: engineName, Image: base.Digest, VCPU: 1, MemoryMiB: 1024, DiskMiB: 4096}
	p.control, err = control.Open(ctx, control.Config{
		DB: p.db, Node: p.node, Base: shape, ExecTimeout: cfg.ExecTimeout, SinkAfter: cfg.SinkAfter, Logger: cfg.Logger,
	})
	if err != nil {
		return nil, err
	}
	// A full host must still serve, so that its users can make room.
	if err := p.node.SetPool(ctx, shape, cfg.Pool); fault.CodeOf(err) == fault.HostCapacity {
		cfg.Logger.Warn("creates will be refused", "error", err)
	} else if err != nil {
		return nil, fmt.Errorf("%w\nRun: torpor doctor", err)
	}
	return p, nil
}

func (p *parts) close() error { return errors.Join(p.stop(), p.db.Close()) }

// stop saves every sandbox and ends its guest.
func (p *parts) stop() (err error) {
	if p.control != nil {
		err = p.control.Close()
	}
	if p.node != nil {
		err = errors.Join(err, p.node.Close())
	}
	return err
}

func (cfg Config) nodeConfig() (node.Config, error) {
	var build fs.FS
	var err error
	if cfg.Build != "" {
		build = os.DirFS(cfg.Build)
	} else {
		build, err = payload.FS()
	}
	cfg.Gateway.Logger = cfg.Logger
	return node.Config{
		Dir: cfg.Data, Engines: engines(), Build: build, Gateway: gateway.New(cfg.Gateway),
		Frozen: cfg.Frozen, MemoryMiB: cfg.MemoryMiB, FloorMiB: cfg.FloorMiB, Logger: cfg.Logger,
	}, err
}

func engines() []engine.Engine { return []engine.Engine{&gvisor.Engine{}} }

// front is the listener. It is up first, so that a taken port is found before
// anything slow, and /health can say that the server is starting.
type front struct {
	url      string
	http     *http.Server
	handler  atomic.Pointer[http.Handler]
	requests sync.WaitGroup
	withdraw func()
}

func listen(cfg Config) (*front, error) {
	listener, err := net.Listen("tcp", cfg.Listen)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another address with --listen", err)
	}
	addr := *listener.Addr().(*net.TCPAddr)
	if addr.IP.IsUnspecified() {
		addr.IP = net.IPv4(127, 0, 0, 1)
	}
	f := &front{url: "http://" + addr.String()}
	if f.withdraw, err = (local.Server{URL: f.url, Data: cfg.Data, PID: os.Getpid()}).Post(); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	f.http = &http.Server{
		Handler: f, ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: 64 << 10,
		ErrorLog: slog.NewLogLogger(cfg.Logger.Handler(), slog.LevelWarn),
	}
	go f.http.Serve(listener) //nolint:errcheck // It retries all but its own closing.
	return f, nil
}

func (f *front) serve(handler http.Handler) { f.handler.Store(&handler) }

func (f *front) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f.requests.Add(1)
	defer f.requests.Done()
	if handler := f.handler.Load(); handler != nil {
		(*handler).ServeHTTP(w, r)
	} else {
		httpapi.WriteError(w, &fault.Error{Code: fault.Unavailable, Message: "the server is starting; try again shortly"})
	}
}

// close gives the last streams a moment to tell their clients why they end.
func (f *front) close() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	if f.http.Shutdown(ctx) == nil {
		go func() {
			f.requests.Wait() // Shutdown does not wait for WebSockets.
			cancel()
		}()
		<-ctx.Done()
	}
	_ = f.http.Close()
	f.withdraw()
}
