//go:build !linux

package local

import (
	"errors"
	"os"
)

// Servers run on Linux alone.

func hold(*os.File) error { return errors.ErrUnsupported }

func held(*os.File) bool { return false }
