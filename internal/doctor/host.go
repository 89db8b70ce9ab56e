package doctor

import (
	"io/fs"
	"slices"
	"strings"
)

// host is a machine's root directory. It is given absolute paths.
type host struct{ root fs.FS }

func relative(path string) string {
	if path == "/" {
		return "."
	}
	return strings.TrimPrefix(path, "/")
}

// read returns a file's trimmed text, or "" if it cannot be read.
func (h host) read(path string) string {
	text, _ := fs.ReadFile(h.root, relative(path))
	return strings.TrimSpace(string(text))
}

func (h host) has(path string) bool {
	_, err := fs.Stat(h.root, relative(path))
	return err == nil
}

// rows returns the fields of each line of a file that has at least n.
func (h host) rows(path string, n int) (rows [][]string) {
	for line := range strings.Lines(h.read(path)) {
		if fields := strings.Fields(line); len(fields) >= n {
			rows = append(rows, fields)
		}
	}
	return rows
}

// cpu returns the values of a one-word field of the first processor.
func (h host) cpu(field string) []string {
	for _, row := range h.rows("/proc/cpuinfo", 3) {
		if row[0] == field {
			return row[2:]
		}
	}
	return nil
}

func (h host) bootedWith(argument string) bool {
	return slices.Contains(strings.Fields(h.read("/proc/cmdline")), argument)
}
