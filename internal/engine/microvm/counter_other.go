//go:build !amd64

package microvm

// readCounter lets the client build for other processors, where no server runs.
func readCounter() int64 { return 0 }
