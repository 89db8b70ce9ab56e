package image

import (
	"fmt"
	"io"
	"regexp"
	"strings"
	"sync"
	"time"
)

const (
	heartbeat = 5 * time.Second
	// A tool's log may come from a guest, so little of it is kept.
	tailLines    = 20
	maxLineBytes = 1000
)

// progress tells a person how a build is going. As a Writer it takes the log
// of apt and dpkg, which it sums up, keeping the end for an error.
type progress struct {
	mu      sync.Mutex
	out     io.Writer
	started time.Time
	step    stepState
}

type stepState struct {
	fetched, unpacked, configured int
	bytes                         int64
	line                          []byte // not yet ended
	tail                          []string
}

// startProgress prints a heartbeat to out until stop is called.
func startProgress(out io.Writer) (p *progress, stop func()) {
	p = &progress{out: out, started: time.Now()}
	done := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(heartbeat):
				p.beat()
			}
		}
	})
	return p, func() { close(done); wg.Wait() }
}

// WithProgress sums up, on out, the log of apt that run writes. An error gets the log's end.
func WithProgress(out io.Writer, run func(log io.Writer) error) error {
	p, stop := startProgress(out)
	defer stop()
	if err := run(p); err != nil {
		return p.explain(err)
	}
	return nil
}

// begin announces a step and forgets the last one's counts and log.
func (p *progress) begin(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.step = stepState{}
	fmt.Fprintln(p.out, redact(fmt.Sprintf(format, args...)))
}

func (p *progress) beat() {
	p.mu.Lock()
	defer p.mu.Unlock()
	status := "working"
	switch s := &p.step; {
	case s.bytes > 0:
		status = fmt.Sprintf("%d MiB written", s.bytes>>20)
	case s.unpacked > 0:
		status = fmt.Sprintf("%d packages unpacked, %d set up", s.unpacked, s.configured)
	case s.fetched > 0:
		status = fmt.Sprintf("%d files downloaded", s.fetched)
	}
	fmt.Fprintf(p.out, "  %s (%s)\n", status, time.Since(p.started).Round(time.Second))
}

func (p *progress) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range b {
		switch {
		case c == '\n' || c == '\r':
			p.step.endLine()
		case c >= ' ' && len(p.step.line) < maxLineBytes: // no terminal escapes
			p.step.line = append(p.step.line, c)
		}
	}
	return len(b), nil
}

func (s *stepState) endLine() {
	line := string(s.line)
	s.line = s.line[:0]
	switch {
	case line == "":
		return
	case strings.HasPrefix(line, "Get:"):
		s.fetched++
	case strings.HasPrefix(line, "Unpacking "):
		s.unpacked++
	case strings.HasPrefix(line, "Setting up "):
		s.configured++
	}
	s.tail = append(s.tail[max(0, len(s.tail)+1-tailLines):], line)
}

// explain adds the end of the step's log to err.
func (p *progress) explain(err error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.step.endLine()
	if len(p.step.tail) == 0 {
		return err
	}
	return fmt.Errorf("%w; its log ends:\n  %s", err, redact(strings.Join(p.step.tail, "\n  ")))
}

// counted reports what is read from r as written to the image.
func (p *progress) counted(r io.Reader) io.Reader { return io.TeeReader(r, byteCounter{p}) }

type byteCounter struct{ p *progress }

func (c byteCounter) Write(b []byte) (int, error) {
	c.p.mu.Lock()
	defer c.p.mu.Unlock()
	c.p.step.bytes += int64(len(b))
	return len(b), nil
}

var userinfo = regexp.MustCompile(`://[^/\s]*@`)

// redact removes the credentials from the URLs in s.
func redact(s string) string { return userinfo.ReplaceAllString(s, "://") }
