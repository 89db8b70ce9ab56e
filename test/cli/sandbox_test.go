package cli

import (
	"fmt"
	"strings"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func testUsage(u user) {
	u.has(u.ok("--help"), "Sandboxes:\n  run ", "On the server's host:\n  serve ")
	u.has(u.ok("exec", "dev", "--help"), "Examples:")
	u.has(u.ok("completion", "bash"), "__start_torpor")
	for line, want := range map[string]string{
		"creat --name x": "did you mean create?", "stop dev": "did you mean pause?", "help creat": "did you mean create?",
		"completion bsh": "bash", "snapshot renam a b": "did you mean rename?", "snapshot lst": "torpor snapshot ls",
		"rollback dev": "SNAPSHOT is missing", "ps": "torpor ls", "ls dev": `unexpected argument "dev"`, "ls --nope": "torpor ls --help",
		"rm": "say what to delete", "rm --metadata=": "KEY=VALUE", "rm dev --metadata a=b": "either", "rm --metadata a=1 --metadata a=2": "another value",
		"create --timeout soon": "such as 10m", "create a --name b": "once", "create --from-snapshot=": "empty", "update dev": "nothing to change",
		"pause dev --sleep deep": "memory, disk or store", "cp a b": "SANDBOX:PATH",
	} {
		u.equal(u.try(strings.Fields(line)...).exits(1, want), "")
	}
	for line, want := range map[string]string{"run": "COMMAND is missing", "exec": "SANDBOX is missing", "exec dev --nope ls": "--nope", "exec dev ls": `no sandbox "dev"`} {
		u.equal(u.try(strings.Fields(line)...).exits(125, want), "")
	}
	u.equal(u.ok("ls", "--json"), "[]")
}

func testSettings(u user) {
	u.local(`printf '\357\273\277export A="one\r\ntwo" \r\nB=file\r\n' >.env; printf 'A=1\nB="hunter2' >bad.env`)
	j := u.try("create", "--env-file", "bad.env")
	j.exits(1, "bad.env: line 2")
	u.equal(strings.Contains(j.stderr.String(), "hunter2"), false)

	u.env = append(u.env, "C=passed")
	id := u.ok("create", "--env-file", ".env", "-e", "B=flag,x", "-e", "C", "--metadata", "a=1", "--metadata", "note=\x1b[2J\nx",
		"--vcpu", "2", "--memory-mib", "512", "--disk-mib", "2048", "--timeout", "1h", "--idle-timeout-seconds", "900", "--auto-delete", "7d")
	s := u.inspect(id)
	u.equal(fmt.Sprint(s.VCPUCount, s.MemoryMiB, s.DiskMiB, *s.TimeoutSeconds, *s.IdleTimeoutSeconds, *s.AutoDeleteSeconds), "2 512 2048 3600 900 604800")
	u.equal(u.ok("exec", s.Name, `echo "$A|$B|$C"`), "one\ntwo|flag,x|passed")
	u.has(u.ok("ls"), id[:8], s.Name, `a=1,note=\x1b[2J\nx`)

	s = decode[api.Sandbox](u, u.ok("update", id, "--json", "--name", "Éva's box", "--timeout", "off", "--metadata", "b=2", "--remove-metadata", "note"))
	u.equal(fmt.Sprintln(s.Name, s.TimeoutSeconds, *s.IdleTimeoutSeconds, s.Metadata), "Éva's box <nil> 900 map[a:1 b:2]\n")
	u.equal(u.ok("ls", "-q", "--metadata", "a=1", "--metadata", "b=2"), id)
	u.equal(u.ok("ls", "-q", "--metadata", "a=1", "--metadata", "b=3"), "")
	u.ok("update", "Éva's box", "--remove-metadata", "a", "--remove-metadata", "b")
	u.equal(len(u.inspect(id).Metadata), 0)
}

func testNames(u user) {
	first, other := u.ok("create", "twin"), u.ok("create", "--name", "other", "--metadata", "task=1")
	second := strings.TrimSpace(u.try("create", "twin").exits(0, "2 sandboxes are now named"))
	u.equal(u.inspect(first[:8]).ID, first)
	u.try("pause", "twin").exits(1, "ambiguous", first, second)
	u.try("pause", other[:3]).exits(1, "no sandbox")
	u.try("pause", "").exits(1, "empty")
	u.equal(u.ok("ls", "-q", "--status", "paused"), "")

	// A name that would mean two, or that a shell would expand, is completed by its id.
	u.ok("update", second, "--name", "$(id)")
	u.has(u.try("__complete", "exec", "").exits(0), "other\tactive", second+"\t$(id)")
	u.has(u.try("__complete", "cp", "oth").exits(0), "other:\t")
	u.ok("update", second, "--name", "twin")
	u.has(u.try("__complete", "rm", "").exits(0), first+"\ttwin")

	u.equal(u.ok("rm", "--json", "--metadata", "task="), "[]")
	u.try("rm", "missing", first, "twin", "other").exits(1, `no sandbox "missing"`, "ambiguous")
	u.equal(u.ok("ls", "-q"), second)
	u.ok("rm", "-f", "missing")
}

func testPause(u user) {
	box := u.server.Create(u, api.CreateRequest{Name: "dev"})
	box.StartCounter()
	u.ok("pause", "dev")
	u.ok("pause", "dev")
	u.equal(decode[[]api.Sandbox](u, u.ok("pause", "--json", "--sleep", "store", "dev"))[0].Sleep, api.SleepStore)
	u.has(u.ok("ls"), "paused (store)")
	u.try("__complete", "logs", "dev", "").exits(0)
	u.equal(u.inspect("dev").Status, api.StatusPaused)
	u.ok("resume", "dev")
	u.equal(u.ok("exec", "dev", testserver.CountCommand), "1")
}

func testBranching(u user) {
	box := u.server.Create(u, api.CreateRequest{Name: "dev"})
	box.StartCounter()
	count := func(ref string) string { return u.ok("exec", ref, testserver.CountCommand) }
	u.equal(count("dev"), "1")
	snapshot := u.ok("snapshot", "dev", "--name", "draft")
	u.ok("snapshot", "rename", "draft", "ready")
	files := decode[api.Snapshot](u, u.ok("snapshot", "create", "dev", "--kind", "fs", "--json"))
	u.equal(files.Kind, api.SnapshotKindFiles)
	u.equal(decode[api.Snapshot](u, u.ok("inspect", "ready")).ID, snapshot)
	u.has(u.try("__complete", "rollback", "dev", "").exits(0), "ready\t", files.ID)

	u.equal(count("dev"), "2")
	forks := strings.Fields(u.ok("fork", "dev", "-n", "2", "--metadata", "try=1", "-e", "WHO=fork"))
	u.equal(count(forks[0])+count(forks[1])+u.ok("exec", forks[1], "echo $WHO"), "33fork")
	u.ok("rollback", "dev", "ready")
	u.equal(count("dev"), "2")
	u.ok("create", "child", "--from-snapshot", snapshot[:8])
	u.equal(count("child"), "2")
	u.has(u.ok("tree", "child"), "\ndev ", "\n├─ ready ", "\n│  └─ child ", "\n└─ dev-")
	u.equal(len(decode[[]api.LineageEntry](u, u.ok("tree", "dev", "--json"))), 6)

	u.equal(len(decode[[]api.Sandbox](u, u.ok("rm", "--metadata", "try=1", "--json"))), 2)
	u.ok("rm", "dev")
	u.has(u.ok("snapshot", "ls", "dev"), "ready", "dev (deleted)")
	u.try("snapshot", "rm", "missing", "ready", files.ID).exits(1, `no snapshot "missing"`)
	u.equal(u.ok("snapshot", "ls", "-q"), "")
	u.equal(count("child"), "3")
}
