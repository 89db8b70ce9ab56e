// Package duplex joins two connections whose directions end one at a time.
package duplex

import (
	"errors"
	"io"
)

// Conn is a connection that can end its writing and go on reading.
type Conn interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Join copies both ways until both have ended or either side breaks, and closes
// far. It returns far's error if that cut its stream short. The caller closes
// near, and can then tell its peer of the break.
func Join(near, far Conn) error {
	defer far.Close()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		// If far takes no more, what it has sent is still delivered.
		if readErr, _ := pump(far, near); readErr != nil {
			_ = far.Close()
		}
	}()
	readErr, writeErr := pump(near, far)
	if readErr == nil && writeErr == nil {
		<-sent
	}
	if errors.Is(readErr, io.ErrClosedPipe) {
		return nil
	}
	return readErr
}

func pump(to, from Conn) (readErr, writeErr error) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if n > 0 {
			if _, err := to.Write(buffer[:n]); err != nil {
				return nil, err
			}
		}
		if errors.Is(err, io.EOF) {
			return nil, to.CloseWrite()
		} else if err != nil {
			return err, nil
		}
	}
}
