package aptsource

import (
	"math"
	"slices"
	"strconv"
	"strings"
)

// A source is an enabled entry for binary packages.
type source struct {
	uris, suites, components []string
	signedBy                 string
}

// parseOneLine reads a .list file. Like the other parsers it skips what it
// cannot read: reporting that is apt's job.
func parseOneLine(text string) []source {
	var sources []source
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		fields := strings.Fields(line)
		if len(fields) == 0 || fields[0] != "deb" {
			continue
		}
		var s source
		rest := strings.Join(fields[1:], " ")
		if bracketed, ok := strings.CutPrefix(rest, "["); ok {
			var options string
			options, rest, _ = strings.Cut(bracketed, "]")
			for option := range strings.FieldsSeq(options) {
				if value, ok := strings.CutPrefix(option, "signed-by="); ok {
					s.signedBy = strings.Trim(value, `"`)
				}
			}
		}
		if fields = strings.Fields(strings.ReplaceAll(rest, `"`, "")); len(fields) >= 3 {
			s.uris, s.suites, s.components = fields[:1], fields[1:2], fields[2:]
			sources = append(sources, s)
		}
	}
	return sources
}

// parseDeb822 reads a .sources file.
func parseDeb822(text string) []source {
	var sources []source
	stanza, key := map[string][]string{}, ""
	for line := range strings.Lines(text + "\n\n") {
		trimmed := strings.TrimSpace(line)
		name, value, _ := strings.Cut(trimmed, ":")
		name = strings.ToLower(strings.TrimSpace(name))
		switch {
		case strings.HasPrefix(trimmed, "#"):
		case trimmed == "":
			if slices.Contains(stanza["types"], "deb") && !isFalse(strings.Join(stanza["enabled"], "")) {
				sources = append(sources, source{stanza["uris"], stanza["suites"], stanza["components"], strings.Join(stanza["signed-by"], " ")})
			}
			stanza, key = map[string][]string{}, ""
		case (line[0] == ' ' || line[0] == '\t') && !slices.Contains(fieldNames, name):
			stanza[key] = append(stanza[key], strings.Fields(trimmed)...)
		default:
			key = name
			stanza[key] = strings.Fields(value)
		}
	}
	return sources
}

// fieldNames start a field even after a stray indent, which otherwise
// continues the field above.
var fieldNames = []string{"types", "uris", "suites", "components", "signed-by", "enabled"}

func isFalse(value string) bool {
	return slices.Contains([]string{"no", "false", "off", "0", "without", "disable"}, strings.ToLower(value))
}

// parseMirrorList returns the preferred mirror in a list for apt's mirror
// transport, or "" if there is none. Tags other than a priority mark a partial
// mirror, which is passed over.
func parseMirrorList(text string) string {
	best, bestPriority := "", math.MaxInt
lines:
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		fields := strings.Fields(line)
		if len(fields) == 0 || !usable(fields[0]) {
			continue
		}
		priority := math.MaxInt
		for _, tag := range fields[1:] {
			n, err := strconv.Atoi(strings.TrimPrefix(tag, "priority:"))
			if err != nil {
				continue lines
			}
			priority = n
		}
		if best == "" || priority < bestPriority {
			best, bestPriority = fields[0], priority
		}
	}
	return best
}
