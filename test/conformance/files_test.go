package conformance

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestFiles(t *testing.T) {
	eachEngine(t, testserver.Options{}, func(t *testing.T, s *testserver.Server) {
		box := s.Create(t, api.CreateRequest{})
		for name, fn := range map[string]func(*testing.T, *testserver.Server, *testserver.Box){
			"round trip": filesRoundTrip, "modes and links": filesLinks, "refusals": filesRefusals, "directories": filesDirectories,
			"archives": filesArchives, "abandoned": filesAbandoned, "full disk": filesFullDisk, "interrupted": filesInterrupted,
		} {
			t.Run(name, func(t *testing.T) { fn(t, s, s.Box(t, box.Created)) })
		}
	})
}

func filesRoundTrip(t *testing.T, s *testserver.Server, box *testserver.Box) {
	w := wireToken(t, s, box)
	for _, name := range []string{"a b", "-rf", "é日本🙂", "new\nline", `q?&=#+%41"'\*`, "..dots..", " ", strings.Repeat("n", 255)} {
		path := "/odd/deep/" + name
		body, _ := w.want(200, "POST /files?path="+url.QueryEscape(path), name)
		wantSame(t, "the reply", fromJSON[api.Written](t, body), api.Written{Path: path, Size: int64(len(name))})
		got, err := box.ReadFile(t.Context(), path)
		testserver.Must(t, err)
		wantSame(t, "the content", string(got), name)
		result, err := box.Exec(t.Context(), api.ExecRequest{Command: "cat", Args: []string{path}})
		testserver.Must(t, err)
		wantSame(t, "what a command sees", result.Stdout, name)
	}
	box.Expect("stat -c %a /odd /odd/deep /odd/deep/-rf", "755\n755\n644")
	// Sizes around that of one piece on the agent's connection.
	for _, size := range []int64{0, 1, 1<<20 - 1, 1 << 20, 1<<20 + 1, 2 << 20} {
		_, err := box.WriteFile(t.Context(), "/tmp/sized", seededBytes(size), 0)
		testserver.Must(t, err)
		got, err := box.ReadFile(t.Context(), "/tmp/sized")
		testserver.Must(t, err)
		wantSame(t, fmt.Sprint("the checksum of ", size), checksum(t, bytes.NewReader(got)), checksum(t, seededBytes(size)))
	}
}

func filesLinks(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	write := func(path string, mode fs.FileMode) error {
		_, err := box.WriteFile(t.Context(), path, strings.NewReader("echo ran"), mode)
		return err
	}
	testserver.Must(t, write("/links/script", 0o750))
	box.Expect("cd /links; ./script; chown 12:34 script; ln -s script link; ln -s sub/new dangling; ln -s loop loop", "ran")
	testserver.Must(t, write("/links/link", 0))
	testserver.Must(t, write("/links/dangling", 0))
	testserver.Refused(t, write("/links/loop", 0), "bad_request", "symbolic links")
	box.Expect("cd /links; stat -c '%a %u %g' script; readlink link dangling; cat sub/new", "750 12 34\nscript\nsub/new\necho ran")

	box.Sh("touch -hd @1700000000 /links/link")
	info, err := box.Stat(t.Context(), "/links/link")
	testserver.Must(t, err)
	wantSame(t, "the link", info, api.FileInfo{Name: "link", Type: "symlink", Target: "script", Size: 6, Mode: "0777", ModifiedUnix: 1700000000})
	file, err := box.Open(t.Context(), "/links/link")
	testserver.Must(t, err)
	file.Close()
	wantSame(t, "the download", fmt.Sprint(file.Size, file.Mode, file.Archive), "8 -rwxr-x--- false")
	box.Sh("ln -s sub /links/dir")
	testserver.Must(t, box.Remove(t.Context(), "/links/dir", true))
	box.Expect("ls /links/sub", "new")
}

func filesRefusals(t *testing.T, s *testserver.Server, box *testserver.Box) {
	w := wireToken(t, s, box)
	for path, word := range map[string]string{
		"relative": "absolute", "/tmp/../etc": "..", "/proc/1/status": "/proc", "//sys/x": "/sys", "/./dev/null": "/dev",
		"/.torpor/agent": "/.torpor", "/a\x00b": "NUL", "/a\xff": "UTF-8", "/" + strings.Repeat("a", 4095): "4095",
	} {
		for _, route := range []string{"GET /files?path=", "POST /files?path=", "DELETE /files?path=", "GET /files/list?path=",
			"GET /files/stat?path=", "POST /files/mkdir?path=", "POST /files/move?to=/x&path=", "POST /files/move?path=/tmp&to="} {
			w.refused(400, route+url.QueryEscape(path), "", word)
		}
	}
	box.Sh("mkfifo /tmp/fifo; ln -s /dev/zero /tmp/zero")
	for route, word := range map[string]string{
		"GET /files": "absolute", "GET /files?path=/": "below", "DELETE /files?path=/&recursive=true": "below",
		"GET /files?path=/tmp": "directory", "POST /files?path=/tmp": "directory", "GET /files/list?path=/etc/passwd": "not a directory",
		"GET /files?path=/tmp/fifo": "special", "POST /files?path=/tmp/fifo": "special", "GET /files/list?path=/tmp/fifo": "not a directory",
		"POST /files?path=/tmp/fifo&format=tar": "not a directory", "GET /files?path=/tmp/zero": "special",
		"POST /files?path=/etc/passwd/x": "not a directory", "POST /files?path=/tmp/" + strings.Repeat("n", 256): "too long",
		"POST /files?path=/tmp/x&mode=999": "octal", "GET /files?path=/tmp&format=rar": "format", "DELETE /files?path=/x&recursive=yes": "recursive",
		"GET /files/stat?path=/tmp/100%": "URL-encoded", "POST /files/mkdir?path=/tmp/a;b": "URL-encoded",
	} {
		w.refused(400, route, "", word)
	}
	for _, route := range []string{"GET /files", "DELETE /files", "GET /files/list", "GET /files/stat"} {
		w.refused(404, route+"?path=/missing", "", "/missing")
	}
	w.refused(404, "POST /files/move?path=/missing&to=/x", "", "/missing")
}

func filesDirectories(t *testing.T, s *testserver.Server, box *testserver.Box) {
	ctx := t.Context()
	for range 2 {
		testserver.Must(t, box.Mkdir(ctx, "/tree/c/empty"))
	}
	body, _ := wireKey(t, s).want(200, "GET /sandboxes/"+box.ID+"/files?path=/tree/c/empty", "")
	wantSame(t, "an empty listing", body, `{"entries":[]}`+"\n")
	box.Sh("cd /tree; printf 12 >b; printf 1 >.a")
	for page, want := range map[client.Page]string{{}: ".a b c/ 3", {Limit: 1, Offset: 1}: "b 3", {Offset: 9}: "3"} {
		entries, total, err := box.ListDir(ctx, "/tree", page)
		testserver.Must(t, err)
		got := ""
		for _, entry := range entries {
			got += entry.Name + map[bool]string{true: "/ ", false: " "}[entry.IsDir]
		}
		wantSame(t, "the listing", fmt.Sprint(got, total), want)
	}
	testserver.Refused(t, box.Move(ctx, "/tree/.a", "/tree/b", false), "conflict", "overwrite")
	testserver.Must(t, box.Move(ctx, "/tree/.a", "/tree/b", true))
	testserver.Refused(t, box.Move(ctx, "/tree", "/tree/new/inside", false), "bad_request", "itself")
	testserver.Must(t, box.Move(ctx, "/tree/c", "/tree/d/e", false))
	box.Expect("cd /tree; cat b; find . | sort", "1.\n./b\n./d\n./d/e\n./d/e/empty")
	testserver.Must(t, box.Move(ctx, "/etc/skel", "/tree/skel", false)) // From the template's read-only layer.
	box.Expect("test ! -e /etc/skel && ls /tree/skel/.profile", "/tree/skel/.profile")
	testserver.Refused(t, box.Remove(ctx, "/tree", false), "conflict", "recursively")
	testserver.Must(t, box.Remove(ctx, "/tree/d/e/empty", false))
	testserver.Must(t, box.Remove(ctx, "/tree", true))
	box.Sh("test ! -e /tree")
}

func filesArchives(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	ctx := t.Context()
	box.Sh(`mkdir -p /pack/src/empty && cd /pack/src && seq 400000 >big && echo hi >é && chmod 700 é empty &&
		ln -s /etc/passwd link && mkfifo fifo && touch -d @1700000000.9 big empty`)
	fetch := func(d *client.Download, err error) []byte {
		testserver.Must(t, err)
		defer d.Close()
		data, err := io.ReadAll(d)
		testserver.Must(t, err)
		return data
	}
	wantSame(t, "a file asked for as a zip", string(fetch(box.OpenZip(ctx, "/pack/src/é"))), "hi\n")
	data := fetch(box.OpenZip(ctx, "/pack/src/"))
	zipped, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
	testserver.Must(t, err)
	names := ""
	for _, file := range zipped.File {
		names += file.Name + " "
	}
	wantSame(t, "the zip's entries", names, "src/ src/big src/empty/ src/é ")
	big, err := fs.ReadFile(zipped, "src/big")
	testserver.Must(t, err)
	wantSame(t, "the zipped file", string(big), countTo(400000))

	data = fetch(box.OpenTar(ctx, "/pack/src"))
	_, err = box.WriteTar(ctx, "/pack/copy", bytes.NewReader(data))
	testserver.Must(t, err)
	const describe = "; stat -c '%N %a %F' link; stat -c '%n %a %Y' big empty é; cksum big"
	box.Expect("cd /pack/copy; test ! -e fifo || exit"+describe, box.Sh("cd /pack/src"+describe))

	_, err = box.WriteTar(ctx, "/pack/cut", bytes.NewReader(data[:2<<20]))
	testserver.Refused(t, err, "bad_request", "big")
	box.Expect("ls -A /pack/cut", "")
	var escape bytes.Buffer
	testserver.Must(t, tar.NewWriter(&escape).WriteHeader(&tar.Header{Name: "../outside"}))
	_, err = box.WriteTar(ctx, "/pack/cut", &escape)
	testserver.Refused(t, err, "bad_request", "outside the target")
}
