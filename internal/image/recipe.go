package image

import (
	"archive/tar"
	"crypto/sha256"
	_ "embed" // for the scripts
	"fmt"
	"os"
	"runtime"
	"strings"
)

const (
	// suite is pinned by name so that a Debian release cannot change what a
	// version of Torpor builds.
	suite        = "trixie"
	defaultImage = "debian:" + suite + "-slim"

	envMirror = "TORPOR_DEBIAN_MIRROR"
	envImage  = "TORPOR_BASE_IMAGE"

	// recipeVersion rises when the image changes in a way that recipeKey
	// cannot see, such as a fix to FromTar.
	recipeVersion = 1
)

var packages = []string{
	"bash", "ca-certificates", "curl", "findutils", "git", "gzip", "less", "netbase",
	"nodejs", "npm", "openssh-client", "procps", "python-is-python3", "python3",
	"python3-pip", "python3-venv", "rsync", "sudo", "tar", "unzip", "xz-utils",
}

//go:embed setup.sh
var setupScript string

// baseFixtures are the paths that show where the image was built, and that a
// script cannot clear from inside because they may be mounts or in use.
var baseFixtures = []fixture{
	{path: ".torpor", kind: tar.TypeDir, mode: 0o755},
	{path: "dev", kind: tar.TypeDir, mode: 0o755},
	{path: "proc", kind: tar.TypeDir, mode: 0o555},
	{path: "sys", kind: tar.TypeDir, mode: 0o555},
	{path: "tmp", kind: tar.TypeDir, mode: 0o1777},
	{path: "run", kind: tar.TypeDir, mode: 0o755},
	{path: "run/lock", kind: tar.TypeDir, mode: 0o1777},
	{path: "etc/hostname", kind: tar.TypeReg, mode: 0o644, content: "sandbox\n"},
	{path: "etc/hosts", kind: tar.TypeReg, mode: 0o644, content: "127.0.0.1\tlocalhost sandbox\n::1\tlocalhost ip6-localhost ip6-loopback\n"},
	{path: "etc/resolv.conf", kind: tar.TypeReg, mode: 0o644},
}

// script returns the setup script, which first installs the given packages.
func script(install []string) string {
	return fmt.Sprintf("install='%s'\n%s", strings.Join(install, " "), setupScript)
}

// recipeKey names what is being built. The overrides count, so that setting
// one takes effect. The host's own mirror does not: all serve the same Debian.
func recipeKey() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %s %s %q %v %q %q",
		recipeVersion, runtime.GOARCH, suite, script(packages), baseFixtures, setting(envMirror), setting(envImage)))
	return fmt.Sprintf("%x", sum[:8])
}

func setting(name string) string { return strings.TrimSpace(os.Getenv(name)) }
