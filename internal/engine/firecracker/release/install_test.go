package release

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// Spelled out, since they are Firecracker's names and not ours to derive.
const (
	archivePath     = "/mirror/v1.16.1/firecracker-v1.16.1-x86_64.tgz"
	checksumPath    = archivePath + ".sha256.txt"
	firecrackerName = "release-v1.16.1-x86_64/firecracker-v1.16.1-x86_64"
	jailerName      = "release-v1.16.1-x86_64/jailer-v1.16.1-x86_64"
)

// archiveOf packs a pair as a release. last are headers without content.
func archiveOf(p pair, last ...*tar.Header) []byte {
	var out bytes.Buffer
	packed := gzip.NewWriter(&out)
	w := tar.NewWriter(packed)
	files := map[string][]byte{
		firecrackerName: p[0], jailerName: p[1], firecrackerName + ".debug": []byte("symbols"),
		"release-v1.16.1-x86_64/LICENSE": []byte("terms"), "../outside": []byte("stray"),
	}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if files[name] != nil {
			_ = w.WriteHeader(&tar.Header{Name: name, Mode: 0o4777, Size: int64(len(files[name]))})
			_, _ = w.Write(files[name])
		}
	}
	for _, h := range last {
		_ = w.WriteHeader(h)
	}
	_ = w.Close()
	_ = packed.Close()
	return out.Bytes()
}

func checksumOf(archive []byte) string {
	return fmt.Sprintf("%x  firecracker-v1.16.1-x86_64.tgz\n", sha256.Sum256(archive))
}

// site is a mirror's handlers, by path.
type site map[string]http.HandlerFunc

func content(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) }
}

func publish(archive []byte) site {
	return site{archivePath: content(string(archive)), checksumPath: content(checksumOf(archive))}
}

func (s site) with(path string, h http.HandlerFunc) site {
	changed := maps.Clone(s)
	changed[path] = h
	return changed
}

func (s site) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if _, password, _ := r.BasicAuth(); password != "hunter2" {
		w.WriteHeader(http.StatusUnauthorized)
	} else if h := s[r.URL.Path]; h != nil {
		h(w, r)
	} else {
		http.NotFound(w, r)
	}
}

func (s site) installer(t *testing.T, cache string) Installer {
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	return Installer{CacheDir: cache, Mirror: strings.Replace(server.URL, "//", "//me:hunter2@", 1) + "/mirror/", Progress: &strings.Builder{}}
}

// listing returns the files under dir with their modes and sizes, but the lock.
func listing(t *testing.T, dir string) (list string) {
	t.Helper()
	err := fs.WalkDir(os.DirFS(dir), ".", func(path string, d fs.DirEntry, err error) error {
		if err != nil || path == "." || path == "firecracker.lock" {
			return err
		}
		info, err := d.Info()
		if list += path; err == nil && !d.IsDir() {
			list += fmt.Sprintf(" %v %d", info.Mode(), info.Size())
		}
		list += "\n"
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return list
}

func TestInstall(t *testing.T) {
	t.Setenv("PATH", "")
	good := pairOf(Pinned)
	archive := archiveOf(good)
	want := fmt.Sprintf("firecracker\nfirecracker/LICENSE -rw-r--r-- 5\nfirecracker/firecracker -rwxr-xr-x %d\nfirecracker/jailer -rwxr-xr-x %d\n",
		len(good[0]), len(good[1]))
	// As on GitHub, the file is behind a redirect.
	mirror := publish(archive).with(archivePath, http.RedirectHandler("/asset", http.StatusFound).ServeHTTP).
		with("/asset", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			_, _ = w.Write(archive)
		})

	for name, prepare := range map[string]func(cache string){
		"fresh":                  func(cache string) { _ = os.Remove(cache) },
		"over an old release":    func(cache string) { pairOf("v1.15.0").write(t, Dir(cache)) },
		"over a damaged copy":    func(cache string) { pair{good[0][:20], good[1]}.write(t, Dir(cache)) },
		"after a killed install": func(cache string) { pair{good[0], nil}.write(t, Dir(cache)+".new") },
	} {
		t.Run(name, func(t *testing.T) {
			cache := t.TempDir()
			prepare(cache)
			in := mirror.installer(t, cache)
			installed, err := in.Install(t.Context())
			if err != nil || !installed.Downloaded {
				t.Fatalf("got %+v, %v", installed, err)
			}
			if got := listing(t, cache); got != want {
				t.Errorf("the cache holds:\n%swant:\n%s", got, want)
			}
			if firecracker, jailer, err := Find(cache); err != nil || firecracker != installed.Firecracker || jailer != installed.Jailer {
				t.Errorf("Find got %q, %q, %v; want %+v", firecracker, jailer, err, installed)
			}
			if said := fmt.Sprint(in.Progress); !strings.Contains(said, checksumOf(archive)[:64]) || strings.Contains(said, "hunter2") {
				t.Errorf("progress must show the checksum and no password:\n%s", said)
			}
			if again, err := (site{}).installer(t, cache).Install(t.Context()); err != nil || again.Downloaded {
				t.Errorf("a second install must need no download; got %+v, %v", again, err)
			}
		})
	}
}

func TestFailedInstallChangesNothing(t *testing.T) {
	good := pairOf(Pinned)
	archive := archiveOf(good)
	sound := publish(archive)
	announce := func(size int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Content-Length", fmt.Sprint(size)) }
	}
	for name, c := range map[string]struct {
		mirror site
		want   string
	}{
		"altered archive":  {sound.with(archivePath, content(string(archive)+"x")), "does not match its published checksum"},
		"no checksum":      {sound.with(checksumPath, nil), "sha256.txt: the server answered 404"},
		"a login page":     {sound.with(checksumPath, content("<html>Sign in</html>")), "holds no SHA-256 checksum"},
		"endless checksum": {sound.with(checksumPath, content(strings.Repeat("0", 1<<20))), "limit of 64 KiB"},
		"no archive":       {sound.with(archivePath, nil), "tgz: the server answered 404"},
		"huge archive":     {sound.with(archivePath, announce(1<<30)), "larger than the limit"},
		"cut short":        {sound.with(archivePath, announce(100)), "unexpected EOF"},
		"redirect loop":    {sound.with(archivePath, http.RedirectHandler(archivePath, http.StatusFound).ServeHTTP), "redirects"},
		"not an archive":   {publish([]byte("only a few words")), "invalid header"},
		"huge member":      {publish(archiveOf(good, &tar.Header{Name: jailerName, Size: 1 << 40})), "larger than 128 MiB"},
		"jailer is a link": {publish(archiveOf(pair{good[0], nil}, &tar.Header{Name: jailerName, Typeflag: tar.TypeSymlink, Linkname: "/bin/sh"})), "it lacks"},
		"another version":  {publish(archiveOf(pairOf("v1.17.0"))), "it holds v1.17.0"},
	} {
		t.Run(name, func(t *testing.T) {
			cache := t.TempDir()
			pairOf("v1.15.0").write(t, Dir(cache))
			before := listing(t, cache)
			_, err := c.mirror.installer(t, cache).Install(t.Context())
			if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "hunter2") {
				t.Errorf("got %v; want %q and no password", err, c.want)
			}
			if version, err := Version(filepath.Join(Dir(cache), "firecracker")); version != "v1.15.0" || listing(t, cache) != before {
				t.Errorf("the old copy is now %q, %v, in:\n%s", version, err, listing(t, cache))
			}
		})
	}
}

func TestInterruptedInstall(t *testing.T) {
	cache := t.TempDir()
	sound := publish(archiveOf(pairOf(Pinned)))
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	second := sound.installer(t, cache)
	first := sound.with(archivePath, func(_ http.ResponseWriter, r *http.Request) {
		if _, err := second.Install(t.Context()); err == nil || !strings.Contains(err.Error(), "another install") {
			t.Errorf("an install beside another got %v", err)
		}
		interrupt()
		<-r.Context().Done()
	}).installer(t, cache)
	if _, err := first.Install(ctx); !errors.Is(err, context.Canceled) || listing(t, cache) != "" {
		t.Errorf("got %v, and left:\n%s", err, listing(t, cache))
	}
	if _, err := second.Install(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestStalledDownload(t *testing.T) {
	in := site{checksumPath: func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}}.installer(t, "")
	from, _ := parseMirror(in.Mirror)
	from.stall = 50 * time.Millisecond
	if err := from.download(t.Context(), io.Discard, io.Discard); err == nil || !strings.Contains(err.Error(), "nothing came for 50ms") {
		t.Errorf("got %v", err)
	}
}

func TestDownloadStaysOnTLS(t *testing.T) {
	plain := publish(archiveOf(pairOf(Pinned))).installer(t, "").Mirror
	secure := httptest.NewTLSServer(http.RedirectHandler(strings.TrimSuffix(plain, "/mirror/")+checksumPath, http.StatusFound))
	defer secure.Close()
	from, _ := parseMirror(secure.URL)
	from.client.Transport = secure.Client().Transport
	if err := from.download(t.Context(), io.Discard, io.Discard); err == nil || !strings.Contains(err.Error(), "plain http") {
		t.Errorf("got %v", err)
	}
}

func TestBadMirror(t *testing.T) {
	for _, text := range []string{"", "/srv/mirror", "ftp://me:hunter2@127.0.0.1", "http://", "http://me:hunter2@[::1"} {
		if _, err := parseMirror(text); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestParseChecksum(t *testing.T) {
	sum, line := sha256.Sum256(nil), checksumOf(nil)
	other := strings.Replace(checksumOf([]byte("arm")), "x86_64", "aarch64", 1)
	for text, want := range map[string]bool{
		line: true, strings.TrimSpace(line): true, other + line: true, strings.Replace(line, "  ", " *", 1): true,
		"\ufeff " + strings.Replace(line, "\n", " \r\n", 1): true, strings.ToUpper(line[:64]) + line[64:]: true,
		"": false, other: false, line[:64]: false, line[2:]: false, "zz" + line[2:]: false,
	} {
		if got, ok := parseChecksum(text); ok != want || (ok && !bytes.Equal(got, sum[:])) {
			t.Errorf("%q: got %x, %v", text, got, ok)
		}
	}
}

func FuzzParseChecksum(f *testing.F) {
	f.Add(checksumOf(nil))
	f.Fuzz(func(t *testing.T, text string) {
		if sum, ok := parseChecksum(text); ok && (len(sum) != sha256.Size || !strings.Contains(strings.ToLower(text), fmt.Sprintf("%x", sum))) {
			t.Errorf("found %x in %q", sum, text)
		}
	})
}
