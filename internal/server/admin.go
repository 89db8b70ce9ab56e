package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/torpor-sandbox/torpor/internal/local"
)

// maxRequest bounds what the operator's socket reads.
const maxRequest = 1 << 20

// A message is one line of an answer on the operator's socket. The last has an outcome or an error.
type message struct {
	Progress string   `json:"progress,omitempty"`
	Outcome  *Outcome `json:"outcome,omitempty"`
	Error    string   `json:"error,omitempty"`
}

// adminSocket is where the server of a data directory takes the operator's
// commands. They name paths on the host, so they are no part of the API.
func adminSocket(data string) (string, error) {
	dir, err := local.RunDir(data)
	return filepath.Join(dir, "admin", "socket"), err
}

// serveAdmin takes commands until stop, which cancels and awaits those under way.
func serveAdmin(p *parts) (stop func(), err error) {
	path, err := adminSocket(p.data)
	if err != nil {
		return nil, err
	}
	// The directory keeps all but root out from the start, whatever the umask.
	dir := filepath.Dir(path)
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o700)); err != nil {
		return nil, err
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, errors.Join(err, os.Remove(dir))
	}
	ctx, cancel := context.WithCancel(context.Background())
	var tasks sync.WaitGroup
	tasks.Go(func() {
		for ctx.Err() == nil {
			if conn, err := listener.Accept(); err == nil {
				tasks.Go(func() { p.answer(ctx, conn) })
			} else if ctx.Err() == nil {
				time.Sleep(100 * time.Millisecond) // Out of file descriptors, perhaps.
			}
		}
	})
	return func() {
		cancel()
		_ = listener.Close()
		tasks.Wait()
		_ = os.RemoveAll(dir)
	}, nil
}

// answer runs one command, which ends early if its caller leaves.
func (p *parts) answer(ctx context.Context, conn net.Conn) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	out := json.NewEncoder(conn)
	var command Command
	if err := json.NewDecoder(io.LimitReader(conn, maxRequest)).Decode(&command); err != nil {
		_ = out.Encode(message{Error: "the command cannot be read: " + err.Error()})
		return
	}
	go func() {
		_, _ = io.Copy(io.Discard, conn)
		cancel()
	}()
	outcome, err := p.operate(ctx, command, func(step string) { _ = out.Encode(message{Progress: step}) })
	if err != nil {
		_ = out.Encode(message{Error: err.Error()})
	} else {
		_ = out.Encode(message{Outcome: outcome})
	}
}

// ask has the running server of a data directory carry out a command.
func ask(ctx context.Context, data string, command Command, progress func(string)) (*Outcome, error) {
	path, err := adminSocket(data)
	if err != nil {
		return nil, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return nil, fmt.Errorf("%s is in use by a server that is starting or stopping, or by another backup, restore, fsck or gc; try again once that is done", data)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := json.NewEncoder(conn).Encode(command); err != nil {
		return nil, err
	}
	for in := json.NewDecoder(conn); ; {
		var m message
		switch err := in.Decode(&m); {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case err != nil:
			return nil, errors.New("the server stopped before this was done; run it again")
		case m.Error != "":
			return nil, errors.New(m.Error)
		case m.Outcome != nil:
			return m.Outcome, nil
		}
		progress(m.Progress)
	}
}
