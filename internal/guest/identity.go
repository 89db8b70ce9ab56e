package guest

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
)

const (
	systemRoots = "/etc/ssl/certs/ca-certificates.crt"
	// hostRoots holds the gateway's root, and those that the host trusts and the
	// image did not. It lies where update-ca-certificates will find it again.
	hostRoots = "/usr/local/share/ca-certificates/torpor-host.crt"
)

// setup readies a fresh boot. Files are written on a best effort: a sandbox
// whose disk is full must still start, so that its user can make room.
func (a *agent) setup(args agentrpc.SetupArgs, roots []byte) (agentrpc.HelloResult, []byte, error) {
	if err := a.processes.limit(args.MaxTasks); err != nil {
		return hello, nil, err
	}
	writeConfig("/etc/resolv.conf", []byte("nameserver "+a.gateway.String()+"\n"))
	a.processes.setDefaults(trust(roots))
	return hello, nil, nil
}

// trust adds the host's roots to the guest's, and returns the variables for
// the programs that would not look there.
func trust(roots []byte) map[string]string {
	system, _ := os.ReadFile(systemRoots)
	if missing := missingRoots(system, roots); len(missing) > 0 {
		before, _ := os.ReadFile(hostRoots)
		writeConfig(hostRoots, append(before, missingRoots(before, missing)...))
		if len(system) > 0 && !bytes.HasSuffix(system, []byte("\n")) {
			system = append(system, '\n')
		}
		writeConfig(systemRoots, append(system, missing...))
	}
	env := map[string]string{"SSL_CERT_FILE": systemRoots, "REQUESTS_CA_BUNDLE": systemRoots}
	if extra, err := os.ReadFile(hostRoots); err == nil {
		env["NODE_EXTRA_CA_CERTS"] = hostRoots
		trustInBrowser(extra)
	}
	return env
}

// missingRoots returns the certificates of wanted that have lacks. It compares
// their text, which spares the agent a certificate parser.
func missingRoots(have, wanted []byte) []byte {
	const begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
	known := map[string]bool{}
	var missing []byte
	for i, bundle := range [][]byte{have, wanted} {
		for piece := range bytes.SplitSeq(bundle, []byte(begin)) {
			body, _, ok := bytes.Cut(piece, []byte(end))
			if !ok || known[string(body)] {
				continue
			}
			known[string(body)] = true
			if i == 1 {
				missing = append(append(append(missing, begin...), body...), end+"\n"...)
			}
		}
	}
	return missing
}

func claim(args agentrpc.ClaimArgs) (agentrpc.None, error) {
	if err := unix.Sethostname([]byte(args.Hostname)); err != nil {
		return agentrpc.None{}, err
	}
	writeConfig("/etc/hostname", []byte(args.Hostname+"\n"))
	hosts, _ := os.ReadFile("/etc/hosts")
	writeConfig("/etc/hosts", []byte(withHostname(string(hosts), args.Hostname)))
	return agentrpc.None{}, nil
}

// withHostname makes the name resolve, as sudo expects, and keeps the lines
// that the user added.
func withHostname(hosts, name string) string {
	const own = "127.0.1.1\t"
	var out strings.Builder
	if !strings.Contains(hosts, "localhost") {
		out.WriteString("127.0.0.1\tlocalhost\n::1\tlocalhost\n")
	}
	for line := range strings.Lines(hosts) {
		if !strings.HasPrefix(line, own) {
			out.WriteString(strings.TrimSuffix(line, "\n") + "\n")
		}
	}
	return out.String() + own + name + "\n"
}

// writeConfig replaces a file unless it is already right, and leaves the old
// one if it cannot.
func writeConfig(path string, content []byte) {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return
	}
	temp := path + ".torpor-new"
	_ = os.MkdirAll(filepath.Dir(path), 0o755)
	if os.WriteFile(temp, content, 0o644) != nil || os.Rename(temp, path) != nil {
		_ = os.Remove(temp)
	}
}
