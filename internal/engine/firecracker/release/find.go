// Package release finds Firecracker and its jailer on a host, and installs the
// official release of them.
package release

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Pinned is the release that Install gets.
const Pinned = "v1.16.1"

// oldest is the first release that Torpor works with.
const oldest = "v1.16.1"

// InstallCommand is the cure for a Firecracker that is missing or unfit.
const InstallCommand = "sudo torpor engine install firecracker"

// ErrNotInstalled says that there is no Firecracker at all, as opposed to an unfit one.
var ErrNotInstalled = errors.New("firecracker is not installed")

// Dir returns the directory of the installed copy.
func Dir(cacheDir string) string { return filepath.Join(cacheDir, "firecracker") }

// Find returns the absolute paths of a firecracker and jailer that Torpor can
// use: those on PATH, or failing that the installed copy. Its errors name the cure.
func Find(cacheDir string) (firecracker, jailer string, err error) {
	var problems []string
	if firecracker, err = exec.LookPath("firecracker"); err == nil {
		if jailer, err = exec.LookPath("jailer"); err != nil {
			err = fmt.Errorf("%s is on PATH, but its jailer is not", firecracker)
		} else if _, err = checkPair(firecracker, jailer); err == nil {
			return firecracker, jailer, nil
		}
		problems = append(problems, err.Error())
	}

	dir, err := filepath.Abs(Dir(cacheDir))
	if err != nil {
		return "", "", err
	}
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		firecracker, jailer = pairIn(dir)
		if _, err = checkPair(firecracker, jailer); err == nil {
			return firecracker, jailer, nil
		} else if errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0 {
			return "", "", fmt.Errorf("look for firecracker: %w; run this with sudo", err)
		}
		problems = append(problems, err.Error())
	}
	if len(problems) == 0 {
		return "", "", fmt.Errorf("%w; run: %s", ErrNotInstalled, InstallCommand)
	}
	return "", "", fmt.Errorf("%s; run: %s", strings.Join(problems, ", and "), InstallCommand)
}

func pairIn(dir string) (firecracker, jailer string) {
	return filepath.Join(dir, "firecracker"), filepath.Join(dir, "jailer")
}

// checkPair returns the version of a pair that is fit for use.
func checkPair(firecracker, jailer string) (string, error) {
	version, err := check(firecracker, "Firecracker")
	if err != nil {
		return "", err
	}
	other, err := check(jailer, "Jailer")
	if err != nil {
		return "", err
	}
	if other != version {
		return "", fmt.Errorf("%s is %s but %s is %s, and they must be of one release", firecracker, version, jailer, other)
	}
	return version, nil
}

func check(path, name string) (string, error) {
	if err := checkStatic(path); err != nil {
		return "", err
	}
	version, err := versionOf(path, name)
	if err == nil && before(version, oldest) {
		err = fmt.Errorf("%s is %s, and Torpor needs %s or later", path, version, oldest)
	}
	return version, err
}

func checkStatic(path string) error {
	f, err := elf.Open(path)
	if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
		return err
	} else if err != nil {
		return fmt.Errorf("%s is not a Linux executable", path)
	}
	defer f.Close()
	if slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return fmt.Errorf("%s is dynamically linked, and only a static build can run in the jail", path)
	}
	return nil
}

// Version asks the firecracker at path for its version, such as "v1.16.1".
func Version(firecracker string) (string, error) { return versionOf(firecracker, "Firecracker") }

var versionLine = regexp.MustCompile(`(?m)^(\w+) (v\d{1,6}\.\d{1,6}\.\d{1,6}(?:-[\w.-]{1,64})?)$`)

func versionOf(path, name string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, path, "--version")
	cmd.WaitDelay = time.Second
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("run %s --version: %w", path, err)
	}
	m := versionLine.FindStringSubmatch(string(out))
	if m == nil || m[1] != name {
		return "", fmt.Errorf("%s is not %s: to --version it says %.60q", path, name, out)
	}
	return m[2], nil
}

// before reports whether version a is older than b. A version with a suffix,
// like v1.17.0-dev, comes before the one without.
func before(a, b string) bool {
	parts := func(version string) (numbers []int) {
		release, _, early := strings.Cut(strings.TrimPrefix(version, "v"), "-")
		for field := range strings.SplitSeq(release, ".") {
			n, _ := strconv.Atoi(field)
			numbers = append(numbers, n)
		}
		if early {
			return numbers
		}
		return append(numbers, 0)
	}
	return slices.Compare(parts(a), parts(b)) < 0
}
