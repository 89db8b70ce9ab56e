package agentrpc

import (
	"bufio"
	"encoding/json"
	"errors"
	"net"
	"sync"

	"github.com/torpor-sandbox/torpor/internal/fault"
)

// remembered is how many finished once-only requests can still be repeated.
// It is several times the calls that a host has in flight.
const remembered = 1024

// Server is the agent's side of the protocol. Register every handler before
// the first ServeConn.
type Server struct {
	handlers map[string]func(args json.RawMessage, data []byte) (reply, []byte)

	mu       sync.Mutex
	once     map[string]func() reply
	finished []string
}

// NewServer returns a server with no operations.
func NewServer() *Server {
	return &Server{
		handlers: map[string]func(json.RawMessage, []byte) (reply, []byte){},
		once:     map[string]func() reply{},
	}
}

// Handle registers an operation that carries no raw data.
func (op Op[A, R]) Handle(s *Server, fn func(A) (R, error)) {
	op.HandleData(s, func(args A, _ []byte) (R, []byte, error) {
		result, err := fn(args)
		return result, nil, err
	})
}

// HandleData registers an operation. A once-only one may not return data.
func (op Op[A, R]) HandleData(s *Server, fn func(A, []byte) (R, []byte, error)) {
	s.handlers[op.name] = func(raw json.RawMessage, in []byte) (reply, []byte) {
		var args A
		if err := json.Unmarshal(raw, &args); err != nil {
			return refusal(err), nil
		}
		result, out, err := fn(args, in)
		if err != nil {
			return refusal(err), nil
		}
		encoded, err := json.Marshal(result)
		if err != nil {
			return refusal(err), nil
		}
		if len(encoded) > maxHeader-1024 {
			return refusal(fault.New(fault.TooLarge, "the answer is over %d MiB; ask for less at a time", maxHeader>>20)), nil
		}
		return reply{Result: encoded}, out
	}
}

func refusal(err error) reply {
	if e, ok := errors.AsType[*fault.Error](err); ok {
		return reply{Error: e}
	}
	return reply{Error: &fault.Error{Code: fault.ExecFailed, Message: err.Error()}}
}

// ServeConn answers requests until the connection breaks, and closes it.
func (s *Server) ServeConn(c net.Conn) {
	defer c.Close()
	reader := bufio.NewReader(c)
	for {
		var req request
		data, err := readFrame(reader, &req)
		if err != nil {
			return
		}
		answer, out := s.answer(req, data)
		if writeFrame(c, answer, out) != nil {
			return
		}
	}
}

func (s *Server) answer(req request, data []byte) (reply, []byte) {
	handler, ok := s.handlers[req.Op]
	if !ok {
		return refusal(fault.New(fault.Conflict, "this sandbox's agent is too old for %q; create a new sandbox", req.Op)), nil
	}
	if req.Once == "" {
		return handler(req.Args, data)
	}
	s.mu.Lock()
	run, ok := s.once[req.Once]
	if !ok {
		run = sync.OnceValue(func() reply {
			defer s.retire(req.Once)
			answer, _ := handler(req.Args, data)
			return answer
		})
		s.once[req.Once] = run
	}
	s.mu.Unlock()
	return run(), nil
}

func (s *Server) retire(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.finished = append(s.finished, id); len(s.finished) > remembered {
		delete(s.once, s.finished[0])
		s.finished = s.finished[1:]
	}
}
