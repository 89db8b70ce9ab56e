package cli

import (
	"io"
	"net"
	"strings"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// webApp creates the sandbox "dev", with testserver's servers in it.
func (u user) webApp() *testserver.Box {
	box := u.server.Create(u, api.CreateRequest{Name: "dev"})
	box.StartWebApp()
	return box
}

// echo sends text to an echo server, ends its writing, and returns all that comes back.
func echo(address, text string) (string, error) {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	go func() {
		_, _ = io.WriteString(conn, text)
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	said, err := io.ReadAll(conn)
	return string(said), err
}

func testForward(u user) {
	box := u.webApp()
	u.try("forward", "dev").exits(1, "PORT is missing")
	u.try("forward", "dev", "http").exits(1, "not a port")
	u.try("forward", "dev", "8000:49983").exits(1, "agent")
	u.try("forward", "dev", strings.TrimPrefix(u.server.URL, "http://")+":4000").exits(1, "address already in use", "0:4000")

	u.ok("pause", "dev")
	j := u.try("forward", "dev", "4000", "0:3999")
	j.await("-> 3999\n")
	words := strings.Fields(j.stdout.String())
	u.equal(words[0], "127.0.0.1:4000")
	u.equal(box.State().Status, api.StatusPaused)
	text := strings.Repeat("\x00\xff some bytes ", 200_000)
	said, err := echo(words[0], text)
	testserver.Must(u, err)
	u.equal(said == text+"bye", true)

	// Neither failure passes for a clean end, and neither ends the command.
	for address, text := range map[string]string{words[0]: "reset", words[3]: ""} {
		if said, err := echo(address, text); err == nil {
			u.Fatalf("%s ended cleanly with %q", address, said)
		}
	}
	u.ok("rm", "dev")
	_, _ = echo(words[0], "")
	j.exits(1, "broke off", "nothing listens on port 3999", "no sandbox has the id")
}
