package image

import (
	"context"
	_ "embed" // for the script
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"

	"github.com/torpor-sandbox/torpor/internal/image/aptsource"
)

// keyring verifies every mirror, so one that is not Debian's fails the build.
const keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"

//go:embed bootstrap.sh
var bootstrapScript string

// hostMirror returns the mirror to bootstrap from, or why this host cannot.
func hostMirror() (aptsource.Mirror, error) {
	m, overridden, err := mirrorOverride()
	if !overridden {
		m, err = aptsource.Find("/")
	}
	if errors.Is(err, aptsource.ErrNoMirror) {
		return m, fmt.Errorf("%w (%s names one)", err, envMirror)
	} else if err != nil {
		return m, err
	}
	if _, err := exec.LookPath("mmdebstrap"); err != nil {
		return m, errors.New("mmdebstrap is not installed")
	}
	if _, err := os.Stat(keyring); err != nil {
		return m, errors.New("debian-archive-keyring is not installed")
	}
	return m, nil
}

func mirrorOverride() (m aptsource.Mirror, set bool, err error) {
	value := setting(envMirror)
	if value == "" {
		return m, false, nil
	}
	if m, err = aptsource.ParseMirror(value); err != nil {
		err = fmt.Errorf("%s: %w", envMirror, err)
	}
	return m, true, err
}

// bootstrap builds the base system with mmdebstrap, in the directory work.
func bootstrap(ctx context.Context, m aptsource.Mirror, work string, dst *os.File, p *progress) error {
	dump, err := exec.CommandContext(ctx, "apt-config", "dump").Output()
	if err != nil {
		return fmt.Errorf("read the host's settings with apt-config: %w", err)
	}
	files := bootstrapFiles(m, string(dump))
	if err := os.Mkdir(work, 0o700); err != nil {
		return err
	}
	defer os.RemoveAll(work)
	// For apt's download user. The parent keeps everyone else out.
	if err := os.Chmod(work, 0o755); err != nil {
		return err
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(work, name), []byte(content), 0o600); err != nil {
			return err
		}
	}
	return runIsolated(ctx, p, func(r io.Reader) error {
		return convert(p.counted(r), dst, baseFixtures)
	}, bootstrapScript, work, suite, strings.Join(packages, ","))
}

var (
	// Only what it takes to reach the mirror: the host's hooks and pins would
	// break the build or change its result.
	transportOption = regexp.MustCompile(`(?im)^Acquire::(https?::|ForceIPv[46] |Retries ).*";$`)
	// A host turns these off for a mirror that is a frozen copy, which a
	// guest could not use otherwise either.
	freshnessOption = regexp.MustCompile(`(?im)^Acquire::Check-(Date|Valid-Until) .*";$`)
)

// bootstrapFiles returns the inputs of bootstrap.sh, by name, given the output
// of apt-config dump. Only those named guest.* end up in the image.
func bootstrapFiles(m aptsource.Mirror, aptConfig string) map[string]string {
	options := func(re *regexp.Regexp) string {
		return strings.Join(append(re.FindAllString(aptConfig, -1), ""), "\n")
	}
	files := map[string]string{
		"setup.sh":  script(nil),
		"host.list": m.OneLine(suite, keyring),
		"host.conf": `Acquire::Retries "3";
Dir::Etc::netrc "/etc/apt/auth.conf";
Dir::Etc::netrcparts "/etc/apt/auth.conf.d";
` + options(transportOption) + options(freshnessOption),
	}
	if m.Public() {
		files["guest.sources"] = m.Deb822(suite, keyring)
		files["guest.conf"] = options(freshnessOption)
	}
	return files
}

// runIsolated runs a shell script in new mount and PID namespaces and gives its
// output to consume. The kernel takes down all of its processes and mounts when
// it ends, when ctx does, or when this process dies.
func runIsolated(ctx context.Context, log io.Writer, consume func(io.Reader) error, script string, args ...string) error {
	// The parent-death signal follows the thread that started the child.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	cmd := exec.CommandContext(ctx, "/bin/sh", append([]string{"-c", script, "bootstrap"}, args...)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   syscall.CLONE_NEWPID,
		Unshareflags: syscall.CLONE_NEWNS, // unlike Cloneflags, also stops mount propagation
		Pdeathsig:    syscall.SIGKILL,
		Setsid:       true,
	}
	// Package scripts inherit this, so it leaves out the server's secrets.
	cmd.Env = []string{"LC_ALL=C.UTF-8", "PATH=" + os.Getenv("PATH") + ":/usr/sbin:/usr/bin:/sbin:/bin"}
	for _, name := range []string{"http_proxy", "https_proxy", "no_proxy"} {
		for _, spelling := range []string{strings.ToUpper(name), name} { // the last wins
			if value := os.Getenv(spelling); value != "" {
				cmd.Env = append(cmd.Env, name+"="+value)
			}
		}
	}
	cmd.Stderr = log
	out, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); errors.Is(err, syscall.EPERM) {
		return fmt.Errorf("make namespaces, which needs root: %w", err)
	} else if err != nil {
		return err
	}
	consumeErr := consume(out)
	if consumeErr != nil {
		cancel()
	}
	// A script that failed by itself is the cause of whatever consume saw.
	if err := cmd.Wait(); consumeErr == nil || cmd.ProcessState.ExitCode() > 0 {
		return err
	}
	return consumeErr
}
