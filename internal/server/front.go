package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/torpor-sandbox/torpor/internal/fault"
	"github.com/torpor-sandbox/torpor/internal/httpapi"
	"github.com/torpor-sandbox/torpor/internal/local"
)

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
