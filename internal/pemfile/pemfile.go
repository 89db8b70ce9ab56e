// Package pemfile reads certificates and keys that people have edited or pasted.
package pemfile

import (
	"bytes"
	"fmt"
	"io"
	"os"
)

const maxSize = 1 << 20

// Read returns a file's text without byte order marks, carriage returns and the
// spaces around its lines.
func Read(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxSize+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxSize {
		return nil, fmt.Errorf("%s is over %d MiB, so it is no PEM file", path, maxSize>>20)
	}
	lines := bytes.FieldsFunc(text, func(r rune) bool { return r == '\n' || r == '\r' || r == '\ufeff' })
	for i, line := range lines {
		lines[i] = bytes.TrimSpace(line)
	}
	return bytes.Join(lines, []byte("\n")), nil
}
