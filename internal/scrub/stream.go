package scrub

import (
	"io"
	"sync"
	"time"
)

// quiet is how long a stream must be silent for its last word to be let go.
const quiet = 100 * time.Millisecond

// stream scrubs a text that comes in pieces.
//
// It holds back the unfinished word at the end of each piece, whatever that is.
// To hold back only what begins a secret would tell a guest that can have its own
// text echoed whether it has guessed the next character.
type stream struct {
	r         *Replacer
	held, out []byte
}

// next takes a piece and returns what may be passed on, which is valid until
// the next call. hold says where the part to keep starts.
func (s *stream) next(piece []byte, hold func([]byte) int) []byte {
	if len(s.held) > 0 {
		s.held = append(s.held, piece...)
		piece = s.held
	}
	out, rest := s.r.replace(s.out[:0], piece, hold(piece))
	s.out, s.held = out, append(s.held[:0], rest...)
	return out
}

func holdNothing(text []byte) int { return len(text) }

// Writer scrubs a stream. Whole lines pass at once.
type Writer struct {
	mu     sync.Mutex
	dst    io.Writer // nil once stopped
	stream stream
	wrote  time.Time
	timer  *time.Timer
}

// NewWriter returns a writer to dst, which it may also write to between calls,
// until Close or Stop.
func (r *Replacer) NewWriter(dst io.Writer) *Writer { return &Writer{dst: dst, stream: stream{r: r}} }

func (w *Writer) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.passLocked(p, w.stream.r.wordStart); err != nil {
		return 0, err
	}
	switch w.wrote = time.Now(); {
	case len(w.stream.held) == 0:
	case w.timer == nil:
		w.timer = time.AfterFunc(quiet, w.release)
	default:
		w.timer.Reset(quiet)
	}
	return len(p), nil
}

func (w *Writer) release() {
	w.mu.Lock()
	defer w.mu.Unlock()
	// A write that the guest held up is no silence of the host's.
	if time.Since(w.wrote) >= quiet {
		_ = w.passLocked(nil, w.stream.r.prefixStart) // the next write fails too
	}
}

func (w *Writer) passLocked(p []byte, hold func([]byte) int) error {
	if w.dst == nil {
		return io.ErrClosedPipe
	}
	out := w.stream.next(p, hold)
	if len(out) == 0 {
		return nil
	}
	_, err := w.dst.Write(out)
	return err
}

// Close ends a stream that is whole, and passes on what was held back.
func (w *Writer) Close() error {
	defer w.Stop()
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.passLocked(nil, holdNothing)
}

// Stop ends a stream that was cut short, and drops what was held back.
func (w *Writer) Stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dst = nil
	if w.timer != nil {
		w.timer.Stop()
	}
}
