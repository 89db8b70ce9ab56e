package treediff

import (
	"path"
	"slices"
	"strings"

	"github.com/torpor-sandbox/torpor/internal/fault"
)

// maxFilters bounds the paths, and the patterns, of one Filter.
const maxFilters = 100

// Filter chooses the files to compare. The zero value chooses all.
type Filter struct {
	paths    []string
	excludes []string
}

// NewFilter chooses what is at or under any of the clean, absolute paths, or
// everything if there are none, less what is at or under a match of a pattern.
// A pattern that starts with a slash matches from the root, and any other
// matches the end of a path.
func NewFilter(paths, excludes []string) (Filter, error) {
	if max(len(paths), len(excludes)) > maxFilters {
		return Filter{}, fault.New(fault.BadRequest, "a diff takes at most %d paths and %[1]d patterns to exclude", maxFilters)
	}
	var f Filter
	if !slices.Contains(paths, "/") {
		f.paths = paths
	}
	for _, raw := range excludes {
		pattern := path.Clean(strings.TrimSuffix(strings.TrimPrefix(raw, "**/"), "/**"))
		if _, err := path.Match(pattern, ""); err != nil || pattern == "." || pattern == "/" || len(pattern) > maxPath || strings.Contains(pattern, "**") {
			return Filter{}, fault.New(fault.BadRequest, "cannot exclude %.200q; write a pattern with *, ? or [a-z], like node_modules, *.pyc or /var/log", raw)
		}
		f.excludes = append(f.excludes, pattern)
	}
	return f, nil
}

func under(file, dir string) bool {
	return len(file) > len(dir) && file[len(dir)] == '/' && strings.HasPrefix(file, dir)
}

// chooses reports whether a file that is not excluded is to be compared.
func (f Filter) chooses(file string) bool {
	return len(f.paths) == 0 || slices.ContainsFunc(f.paths, func(p string) bool { return p == file || under(file, p) })
}

// leadsOn reports whether one of the paths lies under dir.
func (f Filter) leadsOn(dir string) bool {
	return slices.ContainsFunc(f.paths, func(p string) bool { return under(p, dir) })
}

func (f Filter) excluded(file string) bool {
	return slices.ContainsFunc(f.excludes, func(pattern string) bool {
		tail := file
		if pattern[0] != '/' {
			start := len(file)
			for range strings.Count(pattern, "/") + 1 {
				if start = strings.LastIndexByte(file[:start], '/'); start < 0 {
					return false
				}
			}
			tail = file[start+1:]
		}
		matched, _ := path.Match(pattern, tail)
		return matched
	})
}
