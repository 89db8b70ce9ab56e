package cli

import (
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// progressDelay keeps quick work from flickering.
const progressDelay = 400 * time.Millisecond

// progress is a line on stderr that shows long work going on, if stderr is a terminal.
type progress struct {
	// total is the bytes expected, or zero or less if that is not known.
	total atomic.Int64
	done  atomic.Int64
	// stop erases the line. Call it before printing; calling it again does nothing.
	stop func()
}

// startProgress shows what is being done, such as "Pausing dev", until stop.
func startProgress(cmd *cobra.Command, what string) *progress {
	p := &progress{stop: func() {}}
	out, _ := cmd.ErrOrStderr().(*os.File)
	if out == nil || !isTerminal(out) || os.Getenv("TERM") == "dumb" {
		return p
	}
	quit := make(chan struct{})
	var drawing sync.WaitGroup
	drawing.Go(func() { p.draw(out, escape(what), quit) })
	p.stop = sync.OnceFunc(func() {
		close(quit)
		drawing.Wait()
	})
	return p
}

// withProgress shows what is being done while work runs.
func withProgress[T any](cmd *cobra.Command, what string, work func() (T, error)) (T, error) {
	defer startProgress(cmd, what).stop()
	return work()
}

func (p *progress) draw(out *os.File, what string, quit <-chan struct{}) {
	began := time.Now()
	for frame, wait := 0, progressDelay; ; frame, wait = frame+1, 125*time.Millisecond {
		select {
		case <-quit:
			if frame > 0 {
				fmt.Fprint(out, "\r\x1b[K")
			}
			return
		case <-time.After(wait):
		}
		line := []rune(fmt.Sprintf("%c %s  %s%s", `|/-\`[frame%4], what, p.amount(), time.Since(began).Truncate(time.Second)))
		// A line that wraps cannot be drawn over.
		if width, _, err := term.GetSize(int(out.Fd())); err == nil && width > 0 {
			line = line[:min(len(line), width-1)]
		}
		fmt.Fprintf(out, "\r%s\x1b[K", string(line))
	}
}

func (p *progress) amount() string {
	switch done, total := p.done.Load(), p.total.Load(); {
	case total > 0:
		return fmt.Sprintf("%s of %s  ", byteSize(done), byteSize(total))
	case done > 0:
		return byteSize(done) + "  "
	}
	return ""
}

// Write counts bytes as done.
func (p *progress) Write(data []byte) (int, error) {
	p.done.Add(int64(len(data)))
	return len(data), nil
}

// reader counts what is read from r.
func (p *progress) reader(r io.Reader) io.Reader { return io.TeeReader(r, p) }
