package gateway

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/torpor-sandbox/torpor/internal/egress"
	"github.com/torpor-sandbox/torpor/internal/scrub"
)

const (
	pieceSize = 32 << 10
	// maxHints bounds the interim replies to one request.
	maxHints = 16
)

var pieces = sync.Pool{New: func() any { return new([pieceSize]byte) }}

// hints passes on interim replies, which come on the transport's goroutine.
type hints struct {
	x *exchange

	mu      sync.Mutex
	count   int
	stopped bool
}

func (h *hints) pass(status int, header http.Header) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.count++; h.count > maxHints {
		return errors.New("too many interim replies")
	}
	// The server sends its own 100 when the body is first read.
	if !h.stopped && status != http.StatusContinue {
		h.x.scrubber.Header(header)
		maps.Copy(h.x.w.Header(), header)
		h.x.w.WriteHeader(status)
		clear(h.x.w.Header())
	}
	return nil
}

func (h *hints) stop() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stopped = true
}

// deliver passes the host's reply to the guest as it comes.
func (x *exchange) deliver(reply *http.Response) {
	if reply.StatusCode == http.StatusSwitchingProtocols {
		x.deliverSocket(reply)
		return
	}
	bodiless := x.in.Method == http.MethodHead || reply.StatusCode == http.StatusNoContent || reply.StatusCode == http.StatusNotModified || reply.ContentLength == 0
	var codings scrub.Codings
	if !x.scrubber.Empty() && !bodiless {
		var err error
		if codings, err = scrub.ParseCodings(reply.Header); err != nil {
			x.withhold(reply, err)
			return
		}
		if codings.Costly() {
			if x.s.l.decoders.Acquire(x.in.Context(), 1) != nil {
				panic(http.ErrAbortHandler)
			}
			defer x.s.l.decoders.Release(1)
		}
	}
	x.audit(reply.StatusCode, reply.StatusCode, "")

	header := x.w.Header()
	dropHopHeaders(reply.Header)
	x.scrubber.Header(reply.Header)
	header["Content-Type"], header["Date"] = nil, nil // which keeps the server from making them up
	maps.Copy(header, reply.Header)
	if x.scrubber.Header(reply.Trailer); len(reply.Trailer) > 0 {
		header.Set("Trailer", strings.Join(slices.Sorted(maps.Keys(reply.Trailer)), ", "))
	}
	x.closeIfUploading()
	if err := x.deliverBody(reply, codings, bodiless); err != nil {
		if !x.in.ProtoAtLeast(1, 1) {
			x.s.guest.Close() // only a reset tells it that the body is cut short
		}
		panic(http.ErrAbortHandler)
	}
	x.scrubber.Header(reply.Trailer)
	for name, values := range reply.Trailer {
		header[http.TrailerPrefix+name] = values
	}
}

func (x *exchange) withhold(reply *http.Response, why error) {
	x.answer(problem{
		status: http.StatusBadGateway, Code: egress.Unscrubbable,
		Message: fmt.Sprintf("the reply of %s is withheld, as it cannot be searched for the secret: %v", x.s.host(), why),
	}, reply.StatusCode)
}

func (x *exchange) deliverBody(reply *http.Response, codings scrub.Codings, bodiless bool) error {
	header := x.w.Header()
	if bodiless {
		x.w.WriteHeader(reply.StatusCode)
		_, err := io.Copy(io.Discard, reply.Body) // for the trailers
		return err
	}
	buf := pieces.Get().(*[pieceSize]byte)
	defer pieces.Put(buf)
	if size := reply.ContentLength; len(codings) == 0 && 0 < size && size <= pieceSize && !strings.HasPrefix(header.Get("Content-Type"), "text/event-stream") {
		// A short body of known length keeps one, and goes in a single write.
		if _, err := io.ReadFull(reply.Body, buf[:size]); err != nil {
			return err
		}
		whole := x.scrubber.Bytes(buf[:size])
		header.Set("Content-Length", strconv.Itoa(len(whole)))
		x.w.WriteHeader(reply.StatusCode)
		_, writeErr := x.w.Write(whole)
		_, err := io.Copy(io.Discard, reply.Body) // for the trailers
		return errors.Join(writeErr, err)
	}
	if !x.scrubber.Empty() {
		header.Del("Content-Length")
	}
	if len(codings) > 0 {
		for _, name := range []string{"Content-Encoding", "Content-Md5", "Content-Digest", "Digest", "Repr-Digest"} {
			header.Del(name)
		}
	}
	x.w.WriteHeader(reply.StatusCode)
	guest := flushing{x.w, http.NewResponseController(x.w)}
	if err := guest.Flush(); err != nil {
		return err
	}
	body, err := codings.Decode(reply.Body)
	if err != nil {
		return err
	}
	out := x.scrubber.NewWriter(guest)
	defer out.Stop()
	if _, err := io.CopyBuffer(out, struct{ io.Reader }{body}, buf[:]); err != nil {
		return err
	}
	return out.Close()
}

// flushing sends each write at once.
type flushing struct {
	w io.Writer
	*http.ResponseController
}

func (f flushing) Write(p []byte) (int, error) {
	n, err := f.w.Write(p)
	if err == nil {
		err = f.Flush()
	}
	return n, err
}

// deliverSocket carries a WebSocket until either peer ends it.
func (x *exchange) deliverSocket(reply *http.Response) {
	outside, ok := reply.Body.(io.ReadWriteCloser)
	if !ok || x.out.Header.Get("Upgrade") == "" || !strings.EqualFold(reply.Header.Get("Upgrade"), "websocket") ||
		!x.scrubber.Empty() && reply.Header.Get("Sec-Websocket-Extensions") != "" {
		x.withhold(reply, errors.New("it switches to a protocol or an extension that was not asked for"))
		return
	}
	guest, buffered, err := http.NewResponseController(x.w).Hijack()
	if err != nil {
		x.fail(err)
		return
	}
	defer guest.Close()
	x.audit(reply.StatusCode, reply.StatusCode, "")
	x.scrubber.Header(reply.Header)
	_, _ = buffered.WriteString("HTTP/1.1 101 Switching Protocols\r\n")
	_ = reply.Header.Write(buffered)
	_, _ = buffered.WriteString("\r\n")
	if buffered.Flush() != nil { // which reports the errors above
		return
	}
	var wg sync.WaitGroup
	wg.Go(func() {
		defer outside.Close()
		_, _ = io.CopyBuffer(outside, struct{ io.Reader }{buffered}, make([]byte, 4096))
	})
	// A socket's own frames say whether it ended cleanly.
	if x.scrubber.Empty() {
		_, _ = io.CopyBuffer(guest, outside, make([]byte, 4096))
	} else {
		_ = x.scrubber.CopyWebSocket(guest, outside)
	}
	guest.Close()
	outside.Close()
	wg.Wait()
}
