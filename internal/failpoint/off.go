//go:build !failpoints

// Package failpoint labels the steps at which the crash tests stop the server
// or make it fail. Release builds compile the labels to nothing.
package failpoint

// Hit marks a step. It returns nil unless built with the failpoints tag.
func Hit(string) error { return nil }
