// Package version holds the release's name.
package version

// Version is set by the Makefile.
var Version = "dev"
