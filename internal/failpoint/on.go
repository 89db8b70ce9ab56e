//go:build failpoints

// Package failpoint labels the steps at which the crash tests stop the server
// or make it fail. In this build each label is put to the test, over the Unix
// socket named by TORPOR_FAILPOINTS, and the server waits for its verdict.
package failpoint

import (
	"fmt"
	"net"
	"os"
	"syscall"
	"time"
)

// Hit marks a step that can be made to fail. The test answers with an errno,
// or with 0 to let it pass.
func Hit(label string) error {
	socket := os.Getenv("TORPOR_FAILPOINTS")
	if socket == "" {
		return nil
	}
	var errno syscall.Errno
	if conn, err := net.Dial("unix", socket); err == nil {
		defer conn.Close()
		fmt.Fprintln(conn, label)
		_, _ = fmt.Fscanln(conn, &errno)
	}
	if errno == 0 {
		return nil
	}
	return errno
}

// Step marks a place to stop at.
func Step(label string) { _ = Hit("step:" + label) }

var ahead, _ = time.ParseDuration(os.Getenv("TORPOR_CLOCK_AHEAD"))

// Now is the server's clock, which runs TORPOR_CLOCK_AHEAD of the host's.
func Now() time.Time { return time.Now().Add(ahead) }
