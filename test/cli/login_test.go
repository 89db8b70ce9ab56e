package cli

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/torpor-sandbox/torpor/internal/hostinfo"
	"github.com/torpor-sandbox/torpor/internal/netns"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

const (
	serverAddress = "198.51.100.1"
	publicName    = "torpor.test"
	publicURL     = "https://" + publicName
)

// laptop returns a network namespace whose only neighbour is the tests' own.
func laptop(t *testing.T) *netns.NS {
	ns, err := netns.New()
	testserver.Must(t, err)
	t.Cleanup(func() { _ = ns.Close() })
	file, err := os.Open(ns.Path())
	testserver.Must(t, err)
	defer file.Close()
	raise := func(name, address string) error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		addr, _ := netlink.ParseAddr(address)
		return errors.Join(netlink.AddrAdd(link, addr), netlink.LinkSetUp(link))
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = "office", "laptop", netlink.NsFd(file.Fd())
	testserver.Must(t, errors.Join(netlink.LinkAdd(veth), raise("office", serverAddress+"/24"),
		ns.Do(func() error { return errors.Join(raise("lo", "127.0.0.1/8"), raise("laptop", "198.51.100.2/24")) })))
	return ns
}

// TestLogin runs the client where it can see one port of the server, and none of its files.
func TestLogin(t *testing.T) {
	testserver.Require(t)
	testserver.RequirePrograms(t, "ssh", "scp", "rsync", "curl", "nsenter", "unshare")
	dir := t.TempDir()
	cert := testserver.NewCertificate(t, dir, publicName, "*."+publicName)
	ns := laptop(t)
	server := testserver.New(t, testserver.Options{Args: []string{"--domain", publicName, "--tls-cert", cert.CertFile, "--tls-key", cert.KeyFile}})
	u := user{T: t, server: server, dir: dir, env: []string{"XDG_CONFIG_HOME=" + dir}}
	box := u.webApp()
	u.local("echo " + serverAddress + " " + publicName + " 3000-" + box.ID + "." + publicName + " >hosts")
	remote := func(line string) []string {
		return []string{"nsenter", "--net=" + ns.Path(), "unshare", "--mount", "sh", "-ec",
			"mount --bind hosts /etc/hosts; mount -t tmpfs none " + hostinfo.RunDir + "; mount -t tmpfs none " + server.Data +
				"; PATH=" + filepath.Dir(testserver.Binary()) + ":$PATH; unset HTTPS_PROXY https_proxy; KEY=" + server.Key + "; " + line}
	}
	sh := func(line string) *job { return u.start(u.program(remote(line)...)) }
	ok := func(line string) string {
		t.Helper()
		return strings.TrimSpace(sh(line).exits(0))
	}
	saved := filepath.Join(dir, "torpor", "logins.json")

	sh("torpor ls").exits(1, "torpor login URL")
	sh("echo $KEY | torpor login "+publicURL).exits(1, "not trusted", "--ca FILE")
	sh("echo $KEY | torpor login --ca hosts "+publicURL).exits(1, "no certificate")
	sh("echo wrong | torpor login --ca cert.pem "+publicURL).exits(1, "refuses that key")
	sh("torpor login --ca cert.pem "+publicURL).exits(1, "that is no key")
	sh("torpor login https://me:secret@"+publicName).exits(1, "no user name")
	if _, err := os.Stat(saved); err == nil {
		t.Fatal("a login that failed was saved")
	}
	ok(`sed 's/^/  /; s/$/\r/' cert.pem key.pem >pasted.pem; printf '\357\273\277%s \r\n' $KEY | torpor login --ca pasted.pem TORPOR.test:443/`)
	u.equal(u.local("stat -c %a "+saved+"; grep -c PRIVATE "+saved+" || true"), "600\n0")

	u.equal(ok(`torpor create other >/dev/null
		torpor run echo ran
		echo piped | torpor exec other cat
		torpor logs -f other $(torpor exec other -d -- echo logged)
		torpor cp hosts other:; torpor cp other:hosts - | cmp - hosts
		torpor snapshot other --name before >/dev/null
		torpor exec other 'rm hosts'; torpor rollback other before >/dev/null
		torpor exec $(torpor fork other --name copy) ls
		torpor rm other copy >/dev/null
		torpor ssh dev echo by ssh
		torpor ssh-config >config
		scp -F config hosts dev.torpor:one; rsync -e 'ssh -F config' dev.torpor:one back; cmp back hosts`),
		"ran\npiped\nlogged\nhosts\nby ssh")
	forward := sh("exec torpor forward dev 3001")
	forward.await("-> 3001")
	u.has(ok("curl -sS http://127.0.0.1:3001/forwarded"), "/forwarded")
	testserver.Must(t, forward.cmd.Process.Signal(syscall.SIGTERM))
	forward.exits(-int(syscall.SIGTERM))
	u.has(ok("curl -sS --cacert cert.pem $(torpor preview dev 3000)"), `"x-forwarded-proto": "https"`)

	// A second login, typed at the prompt, does not lose the first.
	term := u.onTerminal("login", server.URL)
	term.await("API key for")
	term.press(server.Key + "\r")
	term.endsRestored(0)
	u.equal(strings.Contains(term.stdout.String(), server.Key), false)
	sh("torpor ls").exits(1, "no server answers at "+server.URL, "torpor logout")
	u.equal(ok("torpor ls -q --url "+publicURL), box.ID)
	u.equal(ok("torpor login "+publicName+" </dev/null; torpor ls -q"), box.ID)

	u.local("sed -i s/" + server.Key + "/stale/ " + saved)
	sh("torpor ls").exits(1, "refuses the saved key", "torpor login "+publicURL)
	u.equal(u.ok("ls", "-q", "--data", server.Data), box.ID)
	ok("torpor logout")
	sh("torpor ls").exits(1, "no server is running")
	sh("torpor logout").exits(1, "no such login", server.URL)
	u.local("echo { >" + saved)
	sh("torpor ls").exits(1, saved, "remove it")
}
