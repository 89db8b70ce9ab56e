// Package aptsource finds the Debian mirror among a host's apt sources.
package aptsource

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// maxFileBytes is far above any real sources file, inline keys included.
const maxFileBytes = 1 << 20

// ErrNoMirror means that no enabled source looks like Debian's archive.
var ErrNoMirror = errors.New("the host's apt sources name no Debian mirror")

var (
	codenames = []string{"buster", "bullseye", "bookworm", "trixie", "forky", "duke", "sid"}
	// Third parties use these names too, whatever system they serve.
	aliases = []string{"oldoldstable", "oldstable", "stable", "testing", "unstable"}

	partName = regexp.MustCompile(`^[\w-][\w.-]*\.(list|sources)$`) // apt ignores other files
)

// Find returns the Debian mirror that apt uses on the system at root.
//
// It uses no network, so it goes by signs. A source must offer the main
// component of a Debian suite and name no key but Debian's. Among those, it
// counts naming Debian's keyring, having an -updates suite too, and a URL that
// ends in /debian; the first with the best score wins. The caller must still
// verify the mirror against Debian's keyring.
func Find(root string) (Mirror, error) {
	offers, unread := readOffers(root)
	hasUpdates := map[string]bool{}
	for _, o := range offers {
		if strings.HasSuffix(o.suite, "-updates") {
			hasUpdates[o.uri] = true
		}
	}
	var m Mirror
	best, bestSecurity := 0, 0
	for _, o := range offers {
		score := 0
		if o.debianKey {
			score += 2
		}
		if release, ok := strings.CutSuffix(o.suite, "-security"); ok && isRelease(release) {
			if score++; score > bestSecurity {
				m.Security, bestSecurity = o.uri, score
			}
			continue
		}
		if !isRelease(o.suite) {
			continue
		}
		if hasUpdates[o.uri] {
			score += 2
		}
		if path.Base(o.uri) == "debian" && (o.mainFile || slices.Contains(codenames, o.suite)) {
			score++
		}
		if score > 0 && o.mainFile {
			score++
		}
		if score > best {
			m.URL, best = o.uri, score
		}
	}
	if m.URL == "" {
		return Mirror{}, errors.Join(ErrNoMirror, unread)
	}
	return m, nil
}

func isRelease(suite string) bool {
	return slices.Contains(codenames, suite) || slices.Contains(aliases, suite)
}

// An offer is the main component of one suite at one URL.
type offer struct {
	uri, suite string
	debianKey  bool // the source names Debian's keyring
	mainFile   bool // it is where Debian's installers put the mirror
}

// readOffers lists offers in apt's order, and the errors of the files that it
// had to skip.
func readOffers(root string) (offers []offer, unread error) {
	read := func(name string) string {
		text, err := readText(filepath.Join(root, name))
		if !errors.Is(err, fs.ErrNotExist) {
			unread = errors.Join(unread, err)
		}
		return text
	}
	const parts = "etc/apt/sources.list.d"
	files := []string{"etc/apt/sources.list"}
	entries, err := os.ReadDir(filepath.Join(root, parts))
	if !errors.Is(err, fs.ErrNotExist) {
		unread = err
	}
	for _, e := range entries {
		if partName.MatchString(e.Name()) {
			files = append(files, path.Join(parts, e.Name()))
		}
	}
	for i, file := range files {
		parse := parseOneLine
		if path.Ext(file) == ".sources" {
			parse = parseDeb822
		}
		for _, s := range parse(read(file)) {
			debianKey := strings.Contains(s.signedBy, "/debian-archive-")
			if !slices.Contains(s.components, "main") || s.signedBy != "" && !debianKey {
				continue
			}
			// A stanza's other URIs are spares that serve the same suites.
			for _, uri := range s.uris {
				if list, ok := strings.CutPrefix(uri, "mirror+file:"); ok {
					uri = parseMirrorList(read(list))
				}
				if uri = strings.TrimRight(uri, "/"); !usable(uri) {
					continue
				}
				for _, suite := range s.suites {
					offers = append(offers, offer{uri, suite, debianKey, i == 0 || path.Base(file) == "debian.sources"})
				}
				break
			}
		}
	}
	return offers, unread
}

var lineEnds = strings.NewReplacer("\ufeff", "", "\r\n", "\n", "\r", "\n")

func readText(name string) (string, error) {
	f, err := os.Open(name)
	if err != nil {
		return "", err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	switch {
	case err != nil:
		return "", err
	case len(data) > maxFileBytes:
		return "", fmt.Errorf("%s was skipped, as it is over %d MiB", name, maxFileBytes>>20)
	case slices.Contains(data, 0):
		return "", fmt.Errorf("%s was skipped; save it as UTF-8 text", name)
	}
	return lineEnds.Replace(string(data)), nil
}
