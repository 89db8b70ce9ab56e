package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/torpor-sandbox/torpor/api"
)

func (s *Sandbox) inside(method, path string, query url.Values) call {
	return call{method: method, path: path, query: query, sandbox: s.ID}
}

func (s *Sandbox) post(path string, body any) call {
	what := s.inside(http.MethodPost, path, nil)
	what.json = body
	return what
}

// Exec runs a command and returns up to 8 MiB of its output as text. A non-zero
// exit code is no error. For more output, binary output or input, use Spawn.
func (s *Sandbox) Exec(ctx context.Context, req api.ExecRequest) (api.ExecResult, error) {
	req.TimeoutS = cmp.Or(req.TimeoutS, api.NoTimeout)
	return fetch[api.ExecResult](ctx, s.client, s.post("/exec", req))
}

// Start starts a command in the background.
func (s *Sandbox) Start(ctx context.Context, req api.ExecRequest) (api.Process, error) {
	return fetch[api.Process](ctx, s.client, s.post("/processes", req))
}

// Processes lists running and recently finished commands, oldest first.
func (s *Sandbox) Processes(ctx context.Context) ([]api.Process, error) {
	return fetch[[]api.Process](ctx, s.client, s.inside(http.MethodGet, "/processes", nil))
}

// Process returns a process's state.
func (s *Sandbox) Process(ctx context.Context, id string) (api.Process, error) {
	return fetch[api.Process](ctx, s.client, s.inside(http.MethodGet, "/processes"+segment(id), nil))
}

// Wait returns a process once it has ended. It wakes the sandbox at first, and
// then waits out any pause, and a server that is away for up to two minutes.
func (s *Sandbox) Wait(ctx context.Context, id string) (api.Process, error) {
	process, err := s.Process(ctx, id)
	for err == nil && process.Running {
		process, err = fetch[api.Process](ctx, s.client, s.inside(http.MethodGet, "/processes"+segment(id), params("wait_s", 3600)))
		if err != nil || process.Running {
			err = s.rejoin(ctx, id, nil, func() (err error) {
				process, err = s.Process(ctx, id)
				return err
			})
		}
	}
	return process, err
}

// rejoinLimit is how long a follower waits for a server that has gone away.
const rejoinLimit = 2 * time.Minute

// rejoin calls try until it succeeds or is refused, but never while the sandbox
// is paused, since that would wake it. Closing detached, which may be nil, ends it.
func (s *Sandbox) rejoin(ctx context.Context, processID string, detached <-chan struct{}, try func() error) error {
	for delay, seen := 25*time.Millisecond, time.Now(); ; delay = min(2*delay, time.Second) {
		select {
		case <-time.After(delay):
		case <-detached:
			return ErrDetached
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		state, err := s.Get(ctx)
		if err == nil && (state.Status == api.StatusPaused || state.Status == api.StatusPausing) {
			seen = time.Now()
			continue
		}
		if err == nil {
			err = try()
		}
		if refused, ok := errors.AsType[*Error](err); err == nil || (ok && refused.Status < 500) {
			return err
		}
		if time.Since(seen) > rejoinLimit {
			return fmt.Errorf("lost the connection to process %s, which may still be running: %w", processID, err)
		}
	}
}

// Signal sends a signal such as "SIGTERM". That one and SIGKILL reach every
// descendant of the command; the others reach its process group.
func (s *Sandbox) Signal(ctx context.Context, id, name string) error {
	return s.client.do(ctx, s.post("/processes"+segment(id)+"/signal", api.SignalRequest{Name: name}))
}

// WriteStdin writes to a process that was started with Stdin, and then ends its
// input if asked.
func (s *Sandbox) WriteStdin(ctx context.Context, id string, r io.Reader, thenClose bool) error {
	what := s.inside(http.MethodPost, "/processes"+segment(id)+"/stdin", params("close", thenClose))
	what.body = r
	return s.client.do(ctx, what)
}
