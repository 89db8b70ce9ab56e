package gateway

import (
	"context"
	"errors"
	"net"
	"time"
)

// DialMachine is Dial for a guest behind a tap. One that is starting may drop the
// first packet, and TCP would wait a second or more to send it again.
func (l *Link) DialMachine(ctx context.Context, port int) (net.Conn, error) {
	for patience := 20 * time.Millisecond; ; patience = min(patience*5/4, 10*time.Second) {
		attempt, cancel := context.WithTimeout(ctx, patience)
		conn, err := l.Dial(attempt, port)
		cancel()
		if ctx.Err() != nil || !errors.Is(err, context.DeadlineExceeded) {
			return conn, err
		}
	}
}
