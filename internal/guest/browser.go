package guest

import (
	"bytes"
	"encoding/pem"
	"os"
	"path/filepath"
	"syscall"

	"github.com/torpor-sandbox/torpor/internal/nssdb"
)

const (
	browserRoots = home + "/.pki/nssdb/cert9.db"
	// newerBrowserRoots is where Chromium makes a database if it finds none. One
	// at browserRoots would hide it.
	newerBrowserRoots = home + "/.local/share/pki/nssdb/cert9.db"
)

// trustInBrowser has Chromium trust a bundle, unless the user has a database of their own.
func trustInBrowser(bundle []byte) {
	var roots [][]byte
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		roots = append(roots, block.Bytes)
	}
	owner, err := os.Stat(home)
	if err != nil || len(roots) == 0 {
		return
	}
	old, err := os.ReadFile(browserRoots)
	switch ours, changed := nssdb.Ours(old); {
	case err != nil:
		if _, err := os.Stat(newerBrowserRoots); err == nil {
			return
		}
	case !ours || bytes.Contains(old, roots[len(roots)-1]): // which is the newest
		return
	case changed:
		writeConfig(browserRoots+".old", old)
	}
	writeConfig(browserRoots, nssdb.Build(roots))
	stat := owner.Sys().(*syscall.Stat_t)
	for path := browserRoots; path != home; path = filepath.Dir(path) {
		_ = os.Lchown(path, int(stat.Uid), int(stat.Gid))
	}
}
