//go:build !failpoints

// Package failpoint labels the steps at which the crash tests stop the server
// or make it fail. Release builds compile the labels to nothing.
package failpoint

import "time"

// Hit marks a step that can be made to fail.
func Hit(string) error { return nil }

// Step marks a place to stop at.
func Step(string) {}

// Now is the server's clock.
func Now() time.Time { return time.Now() }
