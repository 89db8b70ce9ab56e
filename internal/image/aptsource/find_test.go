package aptsource

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

const (
	key      = "/usr/share/keyrings/debian-archive-keyring.gpg"
	archive  = "http://mirror.example/debian"
	security = "http://security.example/debian-security"

	thirdParties = `deb [arch=amd64 signed-by=/etc/apt/keyrings/vendor.gpg] https://a.example/debian bookworm main
deb https://b.example/linux/debian bookworm stable
deb https://c.example/debian stable main
deb https://d.example/repos/apt bookworm-extra main
deb https://e.example bookworm main
deb https://f.example/flat ./
`
	deb822 = `# The usual pair.
Types: deb deb-src
URIs: ` + archive + `/ http://spare.example/debian
# A comment does not end a stanza.
Suites: trixie
 trixie-updates
Components: contrib main
Signed-By: ` + key + `

types: deb
uris: ` + security + `
suites: trixie-security
components: main
`
)

type files map[string]string

var hosts = map[string]struct {
	files files
	want  Mirror
}{
	"one-line": {files{"sources.list": `deb cdrom:[Debian GNU/Linux 12 _Bookworm_]/ bookworm main
#deb http://old.example/debian bookworm main
deb-src http://source.example/debian bookworm main
deb [ arch=amd64 ] ` + archive + `/ bookworm main contrib # the mirror
deb ` + security + ` bookworm-security main`}, Mirror{archive, security}},
	"deb822 among third parties": {files{"sources.list.d/a.list": thirdParties, "sources.list.d/z.sources": deb822}, Mirror{archive, security}},
	"lookalike first": {files{
		"sources.list.d/a.list": "deb http://board.example/debian bookworm main",
		"sources.list.d/z.list": "deb http://cache.example/apt stable main\ndeb http://cache.example/apt stable-updates main",
	}, Mirror{URL: "http://cache.example/apt"}},
	"cloud image": {files{
		"sources.list.d/debian.sources": "Types: deb\nURIs: mirror+file:///etc/apt/mirrors/debian.list\nSuites: bookworm bookworm-updates\nComponents: main\n\n" +
			"Types: deb\nURIs: mirror+file:/etc/apt/mirrors/security.list\nSuites: bookworm-security\nComponents: main\n",
		"mirrors/debian.list":   "# mirrors\nhttp://part.example/debian\tpriority:1 type:index\nhttp://slow.example/debian\n" + archive + "\tpriority:2\n",
		"mirrors/security.list": security + "\n",
	}, Mirror{archive, security}},
	"ubuntu": {files{
		"sources.list":          "deb http://mirror.example/ubuntu noble main\ndeb http://mirror.example/ubuntu noble-updates main\ndeb http://mirror.example/ubuntu noble-security main",
		"sources.list.d/a.list": thirdParties,
	}, Mirror{}},
	"disabled":      {files{"sources.list.d/debian.sources": "Enabled: No\n" + deb822}, Mirror{}},
	"ignored files": {files{"sources.list.d/debian.sources.bak": deb822, "sources.list.d/.x.sources": deb822}, Mirror{}},
	"no apt":        {files{}, Mirror{}},
}

func find(t *testing.T, files files, rewrite func(string) string) (Mirror, error) {
	root := t.TempDir()
	for name, text := range files {
		path := filepath.Join(root, "etc/apt", name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(rewrite(text)), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return Find(root)
}

func TestFind(t *testing.T) {
	for name, host := range hosts {
		got, err := find(t, host.files, strings.Clone)
		if got != host.want || errors.Is(err, ErrNoMirror) != (host.want == Mirror{}) {
			t.Errorf("%s: got %+v (%v), want %+v", name, got, err, host.want)
		}
	}
}

func TestFindIgnoresHowAFileWasSaved(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		bom := rapid.SampledFrom([]string{"", "\ufeff"}).Draw(r, "bom")
		indent := rapid.StringMatching(`[ \t]{0,2}`).Draw(r, "indent")
		end := rapid.StringMatching(`[ \t]{0,2}(\n|\r\n|\r)`).Draw(r, "end")
		for name, host := range hosts {
			got, _ := find(t, host.files, func(s string) string { return bom + indent + strings.ReplaceAll(s, "\n", end+indent) })
			if got != host.want {
				r.Fatalf("%s: got %+v, want %+v", name, got, host.want)
			}
		}
	})
}

func TestFindNamesASkippedFile(t *testing.T) {
	for want, text := range map[string]string{"over 1 MiB": strings.Repeat("#", maxFileBytes+1), "UTF-8": "d\x00e\x00b\x00"} {
		_, err := find(t, files{"sources.list": text}, strings.Clone)
		if !errors.Is(err, ErrNoMirror) || !strings.Contains(err.Error(), "sources.list") || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error about %q", err, want)
		}
	}
}

func TestPublic(t *testing.T) {
	private := []string{
		"https://me:secret@mirror.example/debian", "file:///srv/debian", "http://localhost:3142/debian", "http://aptcache/debian",
		"http://apt.corp.internal/debian", "http://127.0.0.1/debian", "http://10.0.0.1/debian", "http://[fd00::1]/debian",
	}
	for _, uri := range append(private, archive, "http://192.0.2.1/debian") {
		want := !slices.Contains(private, uri)
		if (Mirror{URL: uri}).Public() != want || (Mirror{archive, uri}).Public() != want {
			t.Errorf("%s: want public = %v", uri, want)
		}
	}
}

// FuzzFind checks that whatever is found can be written out and found again.
func FuzzFind(f *testing.F) {
	f.Add(deb822)
	f.Add(hosts["one-line"].files["sources.list"])
	f.Fuzz(func(t *testing.T, text string) {
		m, err := find(t, files{"sources.list": text, "sources.list.d/a.sources": text}, strings.Clone)
		if err != nil {
			return
		}
		for name, written := range map[string]string{"sources.list": m.OneLine("trixie", key), "sources.list.d/a.sources": m.Deb822("trixie", key)} {
			if again, err := find(t, files{name: written}, strings.Clone); again != m {
				t.Errorf("%+v came back from %s as %+v (%v)", m, name, again, err)
			}
		}
	})
}
