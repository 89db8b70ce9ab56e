package cli

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"syscall"

	"github.com/torpor-sandbox/torpor/internal/testserver"
)

const listing = "find . -printf '%p %y %m %l\\n' | LC_ALL=C sort"

func testCopy(u user) {
	u.ok("create", "dev")
	inside := func(line string) string { return u.ok("exec", "dev", line) }
	u.local(`mkdir -p src/empty 'src/a b'; echo one >'src/a b/f'; echo two >src/run; chmod 751 src/run; ln -s 'a b/f' src/link; ln -s /nowhere src/dangling; chmod 750 src`)
	want := u.local("cd src; " + listing)

	u.ok("cp", "src", "dev:")
	u.equal(inside("cd /home/user/src; "+listing), want)
	u.ok("cp", "dev:src", "back")
	u.equal(u.local("cd back; "+listing), want)
	u.ok("cp", "dev:src", "back")
	u.equal(u.local("cd back/src; "+listing), want)
	inside("mkdir -m 750 real; ln -s real linked")
	u.ok("cp", "src/.", "dev:linked")
	u.equal(inside("cd real; "+listing), want)
	u.ok("cp", "dev:src", "dev:/tmp/again")
	u.equal(inside("cd /tmp/again; "+listing), want)

	u.ok("cp", "src/run", "src/link", "dev:new/")
	u.equal(inside("stat -c %a new/run; cat new/link"), "751\none")
	u.ok("cp", "dev:~/new/run", ".")
	u.equal(u.local("stat -c %a run; cat run"), "751\ntwo")
	u.try("cp", "run", "run", "dev:new/run").exits(1, "must be a directory")
	u.try("cp", "dev:src", "run").exits(1, "not a directory")

	u.feed("\x00\xffraw", "cp", "-", "dev:raw").exits(0)
	u.equal(u.ok("cp", "dev:raw", "-"), "\x00\xffraw")
	u.feed(u.try("cp", "dev:src", "-").exits(0), "cp", "-", "dev:untarred/").exits(0)
	u.equal(inside("cat untarred/link"), "one")
	u.feed("text", "cp", "-", "dev:/tmp").exits(1, "name the file")

	// A link that a sandbox planted in an earlier copy is replaced, not written through.
	u.local("echo mine >mine; mkdir out; ln -s ../mine out/run; ln -s .. out/new; mkfifo pipe")
	u.ok("cp", "dev:new/run", "out")
	u.try("cp", "dev:new", "out").exits(1, "not a directory")
	u.equal(u.local("cat mine out/run"), "mine\ntwo")
	j := u.try("cp", "dev:new/run", "pipe")
	u.equal(u.local("cat pipe; test -p pipe"), "two")
	j.exits(0)
}

// halfway returns a user whose downloads stop after 64 KiB, with what then returns.
func (u user) halfway(then func(*http.Request)) user {
	target, _ := url.Parse(u.server.URL)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.FlushInterval, proxy.ErrorLog = -1, log.New(u.Output(), "", 0)
	proxy.ModifyResponse = func(resp *http.Response) error {
		if resp.Request.URL.Path == "/files" {
			resp.Body = struct {
				io.Reader
				io.Closer
			}{io.MultiReader(io.LimitReader(resp.Body, 64<<10), cut(func() { then(resp.Request) })), resp.Body}
		}
		return nil
	}
	server := httptest.NewServer(proxy)
	u.Cleanup(server.Close)
	return u.with("TORPOR_URL="+server.URL, "TORPOR_API_KEY="+u.server.Key)
}

type cut func()

func (c cut) Read([]byte) (int, error) {
	c()
	return 0, io.ErrUnexpectedEOF
}

func testCopyFailure(u user) {
	u.ok("create", "dev")
	u.ok("exec", "dev", "mkdir dir; head -c 1M /dev/zero >dir/file")
	u.local("echo old >file; mkdir dir; echo old >dir/file")
	untouched := func() {
		u.equal(u.local("find . -type f | sort; ls -A; cat file dir/file"), "./dir/file\n./file\ndir\nfile\nold\nold")
	}

	u.try("cp", "dev:missing", "file").exits(1, "/home/user/missing")
	broken := u.halfway(func(*http.Request) {})
	for _, args := range [][2]string{{"dev:dir/file", "file"}, {"dev:dir", "."}, {"dev:dir", "new"}} {
		broken.try("cp", args[0], args[1]).exits(1, "unexpected EOF")
		untouched()
	}
	j := u.halfway(func(r *http.Request) { <-r.Context().Done() }).try("cp", "dev:dir/file", "file")
	testserver.Eventually(u, "the download is under way", func() bool { return u.local("find . -name '.tmp-*'") != "" })
	j.signal(syscall.SIGINT)
	j.exits(-2)
	untouched()
}

func testCopyMemory(u user) {
	u.ok("create", "dev")
	u.local("mkdir big; truncate -s 160M big/file")
	for _, args := range [][]string{{"cp", "big", "dev:"}, {"cp", "dev:big/file", "back"}} {
		// The limit on its memory is less than the file.
		cmd := u.command(args...)
		cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", `ulimit -d 131072; exec "$@"`, "sh"}, cmd.Args...)
		u.start(cmd).exits(0)
	}
	u.local("cmp big/file back")
}
