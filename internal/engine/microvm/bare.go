package microvm

import (
	"errors"
	"os/exec"
	"syscall"
)

// Bare returns a monitor for a benchmark's baseline, and for nothing else. It
// calls ready once the machine's files are in place, and then starts Firecracker
// with no jailer.
func Bare(monitor Monitor, ready func()) Monitor { return bare{monitor, ready} }

type bare struct {
	Monitor
	ready func()
}

func (b bare) spawn(m *machine, j *jail) error {
	if b.name() != FirecrackerName {
		b.ready()
		return b.Monitor.spawn(m, j)
	}
	// A checkpoint names its drives by their paths in the jail.
	if err := errors.Join(j.device("/dev/kvm", m.User), j.device("/dev/net/tun", m.User), j.device("/dev/urandom", m.User)); err != nil {
		return err
	}
	cmd := &exec.Cmd{Path: inBuild + "/" + FirecrackerName, Args: []string{FirecrackerName, "--api-sock", inSocket, "--level", "Error"}}
	cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: j.root, Credential: &syscall.Credential{Uid: uint32(m.User), Gid: uint32(m.User)}}
	b.ready()
	return m.exec(cmd)
}
