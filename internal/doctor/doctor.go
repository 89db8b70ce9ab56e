// Package doctor tells what a host lacks for running sandboxes, and how to mend it.
package doctor

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/cgroup"
	"github.com/torpor-sandbox/torpor/internal/disk"
	"github.com/torpor-sandbox/torpor/internal/gateway"
	"github.com/torpor-sandbox/torpor/internal/hostinfo"
	"github.com/torpor-sandbox/torpor/internal/image"
	"github.com/torpor-sandbox/torpor/internal/payload"
	"github.com/torpor-sandbox/torpor/internal/sparse"
)

// Level is how much a finding matters.
type Level string

// The levels.
const (
	OK Level = "ok"
	// Note does not keep sandboxes from running.
	Note    Level = "note"
	Missing Level = "missing"
)

// Finding is the result of one check.
type Finding struct {
	Check  string `json:"check"`
	Level  Level  `json:"level"`
	Detail string `json:"detail"`
	Cure   string `json:"cure,omitempty"`
}

func required(check, detail string, err error, cure string) Finding {
	if err != nil {
		return Finding{check, Missing, err.Error(), cure}
	}
	return fine(check, detail)
}

func fine(check, detail string) Finding { return Finding{Check: check, Level: OK, Detail: detail} }

// Blocker returns what keeps a server from starting on this host, if anything does.
func Blocker() error {
	var problems []error
	for _, f := range essentials() {
		if f.Level == Missing {
			problems = append(problems, fmt.Errorf("%s: %s; %s", f.Check, f.Detail, f.Cure))
		}
	}
	return errors.Join(problems...)
}

// Examine checks the host, the file system that data is or would be on, and the
// engines on PATH or in the directory cache.
func Examine(data, cache string) []Finding {
	for _, err := os.Stat(data); err != nil && data != filepath.Dir(data); _, err = os.Stat(data) {
		data = filepath.Dir(data)
	}
	_, err := payload.FS()
	findings := append(essentials(), required("engine", "gVisor is built in", err, "run: make build"))
	method, err := image.Method()
	findings = append(findings, required("base template", method, err, "correct or unset that variable"), memory(), space(data))
	if os.Geteuid() == 0 {
		findings = append(findings, reflinks(data))
	}
	return append(findings, microVMs(data, cache)...)
}

func essentials() []Finding {
	version, cgroupErr := cgroup.Version()
	_, mkfsErr := exec.LookPath(disk.Tool("mke2fs"))
	_, loopErr := os.Stat("/dev/loop-control")
	findings := []Finding{
		kernel(),
		required("cgroups", fmt.Sprint("version ", version), cgroupErr, "sandboxes need the memory, cpu and pids controllers"),
		required("e2fsprogs", "installed", mkfsErr, "install the e2fsprogs package"),
		required("loop devices", "available", loopErr, "run: modprobe loop"),
	}
	if os.Geteuid() != 0 {
		return append(findings, required("root", "", errors.New("sandboxes need root, as do the remaining checks"), "run this with sudo"))
	}
	return append(findings,
		required("root", "running as root", disk.Isolated(func() error { return nil }), "in a container, run it privileged"),
		fileSystem("ext4"), fileSystem("overlay"), network())
}

func kernel() Finding {
	var name unix.Utsname
	_ = unix.Uname(&name)
	release := unix.ByteSliceToString(name.Release[:])
	var major, minor int
	var err error
	if _, _ = fmt.Sscanf(release, "%d.%d", &major, &minor); major < 5 || (major == 5 && minor < 13) || runtime.GOARCH != "amd64" {
		err = fmt.Errorf("this is Linux %s on %s", release, runtime.GOARCH)
	}
	return required("kernel", "Linux "+release, err, "use Linux 5.13 or later on x86-64")
}

func fileSystem(name string) Finding {
	// Asking for one loads its module.
	fd, err := unix.Fsopen(name, unix.FSOPEN_CLOEXEC)
	if err == nil {
		_ = unix.Close(fd)
	}
	return required(name, "available", err, "run: modprobe "+name)
}

func network() Finding {
	link, err := gateway.New(gateway.Config{}).NewLink()
	if err == nil {
		err = link.Close()
	}
	return required("network", "namespaces, veth and tproxy work", err, "run: modprobe -a veth nf_tables nft_tproxy")
}

func memory() Finding {
	m := hostinfo.ReadMemory()
	f := Finding{Check: "memory", Level: OK, Detail: fmt.Sprintf("%d MiB available of %d", m.Available>>20, m.Total>>20)}
	if m.Total < 2<<30 {
		f.Level, f.Cure = Note, "a sandbox may use 1024 MiB by default; create them with a smaller --memory-mib, or add memory"
	}
	return f
}

func space(dir string) Finding {
	free := hostinfo.ReadSpace(dir).Free
	f := Finding{Check: "disk", Level: OK, Detail: fmt.Sprintf("%d MiB free under %s", free>>20, dir)}
	if free < 8<<30 {
		f.Level, f.Cure = Note, "the template and the free-space floor take up to 3 GiB; free some, or choose another disk with --data"
	}
	return f
}

func reflinks(dir string) Finding {
	if sparse.CanReflink(dir) {
		return Finding{Check: "reflinks", Level: OK, Detail: "forks and snapshots share their source's blocks"}
	}
	return Finding{"reflinks", Note, strings.Join([]string{
		"this file system has none, so each fork and snapshot copies the bytes in use on the sandbox's disk,",
		"and the source's writes wait for the first copy",
	}, " "), "with --data on XFS or Btrfs they take the same time at any size, and no space until they differ"}
}
