package control

import (
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/internal/fault"
)

func FuzzGuestPath(f *testing.F) {
	for _, seed := range []string{"", "/", "//", "/a/./b/", "/a/..", "/..a", "//./proc/1", "/procedure", "/.torpor", "a", "/\x00", "/\xff"} {
		f.Add(seed, false)
	}
	barred := regexp.MustCompile(`^/(proc|sys|dev|\.torpor)(/|$)|/\.\.(/|$)|\x00`)
	f.Fuzz(func(t *testing.T, raw string, rootOK bool) {
		clean, err := guestPath("path", raw, rootOK)
		if err != nil {
			if fault.CodeOf(err) != fault.BadRequest || !strings.HasPrefix(err.Error(), "path ") {
				t.Fatalf("%q was refused with %v", raw, err)
			}
			return
		}
		again, err := guestPath("path", clean, rootOK)
		if err != nil || again != clean || !path.IsAbs(clean) || barred.MatchString(clean) || barred.MatchString(raw) || (clean == "/" && !rootOK) {
			t.Fatalf("%q was taken as %q, and that as %q, %v", raw, clean, again, err)
		}
	})
}
