package guest

import (
	"sync"
	"time"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
)

const (
	// outputLimit is how much of a command's latest output is kept.
	outputLimit = 1 << 20
	// pieceCost is charged for each piece besides its bytes, so that tiny
	// writes to alternate streams are bounded too.
	pieceCost = 64
	// pieceSize is the size up to which writes are merged.
	pieceSize = 32 << 10
	// readLimit leaves the writer half of the buffer while a reply is on its way.
	readLimit = outputLimit / 2
)

// output is a command's bounded output. With no cursor on it the oldest bytes
// give way; with one, the writer waits for it.
type output struct {
	mu      sync.Mutex
	changed sync.Cond
	pieces  []piece
	// start and end are the offsets of what pieces holds.
	start, end int64
	cursors    map[*cursor]struct{}
	exit       *agentrpc.Exit
	// collected is set once a reader has been given the exit.
	collected bool
}

type piece struct {
	stream agentrpc.Stream
	data   []byte
}

// A cursor is one reader's place.
type cursor struct {
	out *output
	// offset is guarded by out.mu.
	offset int64
}

func newOutput() *output {
	o := &output{cursors: map[*cursor]struct{}{}}
	o.changed.L = &o.mu
	return o
}

func (o *output) sizeLocked() int {
	return int(o.end-o.start) + pieceCost*len(o.pieces)
}

// trimLocked drops old pieces that no cursor needs, and reports whether the
// rest fits in limit.
func (o *output) trimLocked(limit int) bool {
	for o.sizeLocked() > limit {
		next := o.start + int64(len(o.pieces[0].data))
		for c := range o.cursors {
			if c.offset < next {
				return false
			}
		}
		o.pieces[0] = piece{}
		o.pieces, o.start = o.pieces[1:], next
	}
	return true
}

func (o *output) write(stream agentrpc.Stream, data []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for !o.trimLocked(outputLimit) {
		o.changed.Wait()
	}
	if n := len(o.pieces); n > 0 && o.pieces[n-1].stream == stream && len(o.pieces[n-1].data)+len(data) <= pieceSize {
		o.pieces[n-1].data = append(o.pieces[n-1].data, data...)
	} else {
		o.pieces = append(o.pieces, piece{stream, append([]byte(nil), data...)})
	}
	o.end += int64(len(data))
	o.changed.Broadcast()
}

func (o *output) finish(exit agentrpc.Exit) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.exit = &exit
	o.changed.Broadcast()
}

func (o *output) open() *cursor {
	o.mu.Lock()
	defer o.mu.Unlock()
	c := &cursor{out: o}
	o.cursors[c] = struct{}{}
	return c
}

func (c *cursor) release() {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	delete(c.out.cursors, c)
	c.out.changed.Broadcast()
}

// awaitLocked waits until ready holds, for at most limit.
func (o *output) awaitLocked(limit time.Duration, ready func() bool) {
	if ready() || limit <= 0 {
		return
	}
	expired := false
	timer := time.AfterFunc(limit, func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		expired = true
		o.changed.Broadcast()
	})
	defer timer.Stop()
	for !ready() && !expired {
		o.changed.Wait()
	}
}

// awaitExit returns the exit, or nil if there is none within limit.
func (o *output) awaitExit(limit time.Duration) *agentrpc.Exit {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.awaitLocked(limit, func() bool { return o.exit != nil })
	return o.exit
}

// read acknowledges all before offset and returns what follows, waiting up to
// limit for there to be some.
func (c *cursor) read(offset int64, limit time.Duration) (agentrpc.OutputResult, []byte) {
	o := c.out
	o.mu.Lock()
	defer o.mu.Unlock()
	offset = min(offset, o.end)
	c.offset = max(c.offset, offset)
	o.changed.Broadcast()
	o.awaitLocked(limit, func() bool {
		_, open := o.cursors[c]
		return o.end > offset || o.exit != nil || !open
	})

	result := agentrpc.OutputResult{Offset: max(offset, o.start)}
	data := make([]byte, 0, min(o.end-result.Offset, readLimit+pumpSize))
	skip := result.Offset - o.start
	for _, p := range o.pieces {
		if skip >= int64(len(p.data)) {
			skip -= int64(len(p.data))
			continue
		}
		if len(data) >= readLimit {
			return result, data
		}
		data = append(data, p.data[skip:]...)
		result.Segments = append(result.Segments, agentrpc.Segment{Stream: p.stream, Len: len(p.data) - int(skip)})
		skip = 0
	}
	result.Exit = o.exit
	o.collected = o.exit != nil
	return result, data
}

func (a *agent) output(args agentrpc.OutputArgs, _ []byte) (agentrpc.OutputResult, []byte, error) {
	c, err := holdOf(a, args.Hold, func() (*cursor, error) {
		p, err := a.processes.find(args.ID)
		if err != nil {
			return nil, err
		}
		return p.out.open(), nil
	})
	if err != nil {
		return agentrpc.OutputResult{}, nil, err
	}
	result, data := c.read(args.Offset, agentrpc.MaxWait)
	return result, data, nil
}
