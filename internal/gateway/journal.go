package gateway

import (
	"fmt"
	"strings"
	"sync"
	"time"
	"unicode"

	"golang.org/x/time/rate"

	"github.com/torpor-sandbox/torpor/internal/egress"
)

const (
	maxEventText = 1024
	// dropReport is how long dropped events are counted before one row tells of them.
	dropReport = 5 * time.Second
)

// Sink keeps the network log.
type Sink interface {
	// Record is called from many goroutines, and must not block.
	Record(egress.Event)
}

// journal passes a link's events to the sink, at a rate that no guest can raise.
// Each sort has its own allowance, so that a flood of one hides no other.
type journal struct {
	sink                            Sink
	sandbox                         func() string
	connections, refusals, requests *rate.Limiter

	mu      sync.Mutex
	dropped int
	timer   *time.Timer
}

func newJournal(sink Sink, lim limits, sandbox func() string) *journal {
	allowance := func() *rate.Limiter { return rate.NewLimiter(lim.eventRate, lim.eventBurst) }
	return &journal{sink: sink, sandbox: sandbox, connections: allowance(), refusals: allowance(), requests: allowance()}
}

// record reports whether the event was within the allowance.
func (j *journal) record(e egress.Event) bool {
	allowance := j.connections
	if e.Kind == egress.KindRequest {
		allowance = j.requests
	} else if e.Verdict == egress.Blocked {
		allowance = j.refusals
	}
	if allowance.Allow() {
		j.send(e)
		return true
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.dropped++; j.timer == nil {
		j.timer = time.AfterFunc(dropReport, j.flush)
	}
	return false
}

// flush tells of the events that were dropped.
func (j *journal) flush() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.timer == nil {
		return
	}
	j.timer.Stop()
	j.send(egress.Event{
		Kind: egress.KindConnection, Time: time.Now(), Verdict: egress.Failed, MatchRule: egress.MatchLimit,
		Reason: fmt.Sprintf("%d events are missing here: the sandbox made more than %v a second", j.dropped, j.refusals.Limit()),
	})
	j.dropped, j.timer = 0, nil
}

func (j *journal) send(e egress.Event) {
	if e.Sandbox = j.sandbox(); e.Sandbox == "" || j.sink == nil {
		return
	}
	for _, text := range []*string{&e.Host, &e.Method, &e.Path, &e.Reason} {
		*text = plainText(*text)
	}
	j.sink.Record(e)
}

// plainText makes a guest's or a host's text safe to store and to print.
func plainText(s string) string {
	s = strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, s[:min(len(s), maxEventText)])
	return strings.Clone(strings.ToValidUTF8(s[:min(len(s), maxEventText)], ""))
}
