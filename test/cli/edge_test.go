package cli

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestEdgeCommands(t *testing.T) {
	service := testserver.NewService(t)
	server := testserver.New(t, service.Reachable(testserver.Options{}))
	t.Run("secret", func(t *testing.T) { testSecret(newUser(t, server), service) })
	t.Run("network", func(t *testing.T) { testNetwork(newUser(t, server), service) })
	t.Run("preview", func(t *testing.T) { testPreviewCommands(newUser(t, server)) })
}

// squeezed makes each run of spaces in a table one.
func squeezed(table string) string { return strings.Join(strings.Fields(table), " ") }

func testSecret(u user, service *testserver.Service) {
	u.feed("piped\n", "secret", "create", "KEY", "--host", testserver.ServiceHost).exits(0)
	box := u.server.Box(u, decode[api.Sandbox](u, u.ok("create", "holder", "--secret", "KEY", "--json")))
	service.Expect(box, "$KEY", "piped")

	for want, content := range map[string]string{"utf8": "\ufeff utf8 \r\n\r\n", "u16": "\xff\xfeu\x001\x006\x00\r\x00\n\x00"} {
		testserver.Must(u, os.WriteFile(filepath.Join(u.dir, "value"), []byte(content), 0o600))
		u.ok("secret", "rotate", "KEY", "--from-file", "value")
		service.Expect(box, "$KEY", want)
	}
	u.local(`printf 'A=1\r\nexport KEY="dotenv"\r\n' >.env`)
	u.ok("secret", "rotate", "KEY", "--env-file", ".env")
	service.Expect(box, "$KEY", "dotenv")
	u.with(append(u.env, "MINE=variable")...).ok("secret", "rotate", "KEY", "--from-env", "MINE")
	service.Expect(box, "$KEY", "variable")

	typeValue := func(keys string) *terminal {
		t := u.onTerminal("secret", "rotate", "KEY")
		t.await("Value of KEY")
		testserver.Eventually(u, "echo is off", func() bool {
			state, err := unix.IoctlGetTermios(int(t.slave.Fd()), unix.TCGETS)
			return err == nil && state.Lflag&unix.ECHO == 0
		})
		t.press(keys)
		return t
	}
	typed := typeValue("hunter2\r")
	typed.await("Rotated")
	typed.endsRestored(0)
	u.equal(strings.Contains(typed.stdout.String(), "hunter2"), false)
	typeValue("half\x03").endsRestored(-int(syscall.SIGINT))

	for word, args := range map[string][]string{
		"cannot be an argument": {"create", "openai", "hunter2"},
		"give NAME alone":       {"rotate", "KEY=hunter2"},
		"without a \"$\"":       {"rotate", "KEY", "--from-env", "hunter2"},
		"no value":              {"rotate", "KEY", "--env-file", ".env", "--from-env", "hunter2"},
		"value is empty":        {"rotate", "KEY"},
		"--host":                {"create", "unheard-of"},
		"not both":              {"create", "x", "--provider", "openai", "--host", "example.com"},
		"not a value":           {"attach", "holder", "OTHER=hunter2"},
	} {
		j := u.try(append([]string{"secret"}, args...)...)
		j.exits(1, word)
		u.equal(strings.Contains(j.stderr.String(), "hunter2"), false)
	}
	u.feed("two\nlines", "secret", "rotate", "KEY").exits(1, "line break")
	u.feed("\xff", "secret", "rotate", "KEY").exits(1, "UTF-8")
	service.Expect(box, "$KEY", "hunter2")

	for kind, args := range map[string][]string{
		"bearer": {"openai"}, "per_host": {"p", "--auth-json", `{"per_host":[{"hosts":["example.com"],"type":"basic"}]}`},
		"api-key": {"k", "--header", "X-Key"}, "basic": {"b", "--username", "me"}, "custom": {"c", "--template", "X-A: a={{ value }}"},
	} {
		if len(args) > 1 {
			args = append(args, "--host", "example.com,*.example.com")
		}
		u.equal(decode[api.Secret](u, u.feed("v", append([]string{"secret", "create", "--json"}, args...)...).exits(0)).AuthType, kind)
	}
	u.has(squeezed(u.ok("secret", "ls")), "openai openai bearer", "never api.openai.com")
	u.has(squeezed(u.ok("secret", "providers")), "anthropic x-api-key sk-ant-api03-... api.anthropic.com")
	u.has(u.ok("run", "--secret", "OPENAI_API_KEY=openai", "printenv OPENAI_API_KEY"), "sk-proj-")
	u.ok("secret", "attach", "holder", "A=openai", "B=k")
	u.has(u.ok("secret", "inspect", "openai"), box.ID, `"env_key": "A"`)
	u.try("secret", "detach", "holder", "NONE", "B").exits(1, "NONE")
	u.equal(len(decode[[]api.Sandbox](u, u.ok("fork", "holder", "--secret", "KEY=", "--json"))[0].Secrets), 1)

	u.has(squeezed(u.ok("secret", "audit", "KEY")), "holder 200 - GET "+testserver.ServiceHost+"/")
	audit := decode[[]api.AuditEvent](u, u.ok("secret", "audit", "KEY", "-n", "2", "--json"))
	u.equal(len(audit) == 2 && audit[0].ID < audit[1].ID, true)
	u.try("secret", "rm", "missing", "KEY", "KEY").exits(1, "missing")
	u.ok("secret", "rm", "-f", "KEY", "b", "c", "k", "p")
	u.equal(u.ok("secret", "ls", "-q"), "openai")
}

func testNetwork(u user, service *testserver.Service) {
	const host = testserver.ServiceHost
	rules := func(want string, args ...string) {
		u.Helper()
		u.equal(squeezed(u.ok(append([]string{"network"}, args...)...)), strings.TrimSpace("KIND RULE "+want))
	}
	u.try("create", "--allow-out", "").exits(1, "allow_out")
	u.try("create", "--no-network", "--allow-out", host).exits(1, "alone")
	u.try("create", "--http-rule", host).exits(1, "allow or deny")
	u.ok("create", "ruled", "--allow-out", host+",Example.org", "--http-rule", "allow get "+host)
	u.try("network", "set", "ruled").exits(1, "no rule")
	u.try("network", "remove", "ruled", "--deny-out", "192.0.2.1").exits(1, "no such rule")
	rules("allow-out "+host+" http-rule allow GET "+host, "remove", "ruled", "--allow-out", "EXAMPLE.org.")
	rules("allow-out "+host+" http-rule deny "+host+"/denied/** http-rule allow GET "+host, "add", "ruled", "--allow-out", host, "--http-rule", "deny "+host+"/denied/**")

	follower := u.try("network", "log", "ruled", "-f", "--verdict", "blocked")
	follower.await("TIME")
	u.ok("exec", "ruled", "curl -s "+service.URL+"/denied/first")
	follower.await("GET /denied/first")
	u.ok("exec", "ruled", "curl -s -X PUT "+service.URL+"/second")
	follower.await("PUT /second")
	testserver.Must(u, follower.cmd.Process.Signal(syscall.SIGTERM))
	u.equal(strings.Count(follower.exits(-int(syscall.SIGTERM)), "\n"), 3)
	u.equal(decode[[]api.NetworkEvent](u, u.ok("network", "log", "ruled", "--verdict", "blocked", "-n", "1", "--json"))[0].Path, "/second")
	u.has(u.ok("network", "log", "ruled", "--since", "1h"), "/first", "/second", "received")
	u.equal(u.ok("network", "log", "ruled", "--since", "2999-01-01T00:00:00Z", "--json"), "[]")

	rules("", "rules", u.ok("fork", "ruled", "--open-network"))
	u.ok("pause", "ruled")
	rules("deny-out 0.0.0.0/0 deny-out ::/0 http-rule deny "+host+"/denied/** http-rule deny "+host, "remove", "ruled", "--allow-out", host, "--http-rule", "allow GET "+host)
	rules("deny-out 0.0.0.0/0 deny-out ::/0", "set", "ruled", "--no-network")
	u.equal(u.inspect("ruled").Status, api.StatusPaused)
}

func testPreviewCommands(u user) {
	id := u.ok("create", "site", "--preview-access", "private")
	u.has(u.ok("preview", "site", "3000"), "http://3000-"+id+".localhost:", "/?superserve_preview_token=")
	u.ok("update", "site", "--preview-access", "public")
	public := u.ok("preview", "publish", "site", "8080")
	u.has(squeezed(u.ok("preview", "ls", "site")), "3000 private", "8080 public "+public)
	u.try("preview", "token", "site", "8080").exits(0, "is public")
	u.try("preview", "site", "9000", "--expires", "1h").exits(1, "--private")
	u.try("preview", "site", "http").exits(1, "number")
	u.try("preview", "site", "80").exits(1, "1024")
	u.equal(decode[api.PreviewToken](u, u.ok("preview", "token", "site", "3000", "--json")).ExpiresAt.IsZero(), false)
	rotated := decode[api.PreviewToken](u, u.ok("preview", "rotate", "site", "3000", "--expires", "off", "--json"))
	u.equal(rotated.TokenVersion == 2 && rotated.ExpiresAt.IsZero(), true)
	u.ok("preview", "rm", "site", "3000")
	u.equal(len(decode[[]api.PreviewPort](u, u.ok("preview", "ls", "site", "--json"))), 1)
}
