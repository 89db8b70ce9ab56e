// Package payload carries the programs that the server runs: gVisor and the
// guest agent.
package payload

import (
	"embed"
	"errors"
	"io/fs"
)

//go:embed all:files
var files embed.FS

// FS returns the programs, laid out as a build directory.
func FS() (fs.FS, error) {
	if _, err := fs.Stat(files, "files/build/runsc"); err != nil {
		return nil, errors.New("this torpor was built without its engine; build it with: make build")
	}
	return fs.Sub(files, "files/build")
}
