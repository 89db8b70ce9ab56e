package gvisor

import (
	"fmt"
	"path/filepath"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/torpor-sandbox/torpor/internal/engine"
	"github.com/torpor-sandbox/torpor/internal/gateway"
)

// containerID is the same for every guest, each of which has its own state
// directory. So a fork needs no renaming, and no id is a prefix of another.
const containerID = "guest"

// agentDir is where a guest sees its build's "guest" directory.
const agentDir = "/.torpor"

// config is how a guest was started. A restore reuses it, since gVisor refuses
// one that differs and an older build may not know today's flags.
type config struct {
	Flags []string   `json:"flags"`
	Spec  specs.Spec `json:"spec"`
}

// capabilities are root's inside the guest. They give no power over the host.
var capabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_DAC_READ_SEARCH", "CAP_FOWNER", "CAP_FSETID",
	"CAP_IPC_LOCK", "CAP_IPC_OWNER", "CAP_KILL", "CAP_MKNOD", "CAP_NET_ADMIN", "CAP_NET_BIND_SERVICE",
	"CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_ADMIN", "CAP_SYS_CHROOT", "CAP_SYS_NICE",
	"CAP_SYS_PTRACE", "CAP_SYS_RESOURCE",
}

func newConfig(spec engine.Spec) config {
	return config{
		Flags: []string{
			"--platform=systrap",
			"--overlay2=none",  // The host's overlay keeps files out of checkpoints.
			"--ignore-cgroups", // runsc is started inside ours.
			"--in-sandbox-cgroup=v2",
			"--signal-unkillable-policy=linux",
			"--allow-suid",
			"--allow-live-tcp-migration=false",
			"--host-settings=ignore",
		},
		Spec: specs.Spec{
			Version:  "1.1.0",
			Hostname: "sandbox",
			Root:     &specs.Root{},
			Process: &specs.Process{
				Args: []string{agentDir + "/agent", gateway.GatewayAddr.String()},
				Env:  []string{"HOME=/", "GOMAXPROCS=1"},
				Cwd:  "/",
				Capabilities: &specs.LinuxCapabilities{
					Bounding: capabilities, Effective: capabilities, Permitted: capabilities,
				},
			},
			Mounts: []specs.Mount{
				{Destination: agentDir, Type: "bind", Options: []string{"ro", "rbind"}},
				{Destination: "/sys/fs/cgroup", Type: "cgroup", Source: "cgroup"},
				// No process can be killed to free this memory, so it is bounded.
				{Destination: "/dev/shm", Type: "tmpfs", Source: "shm", Options: []string{"mode=1777", fmt.Sprintf("size=%dm", spec.MemoryMiB/2)}},
				// gVisor puts an empty /tmp in memory unless the spec has a mount
				// there, and it skips a mount whose type it does not know.
				{Destination: "/tmp", Type: "rootfs", Source: "none"},
			},
			Linux: &specs.Linux{},
		},
	}
}

// place fills in what differs from one run to the next.
func (c *config) place(spec engine.Spec, root string) {
	c.Spec.Root.Path = root
	c.Spec.Linux.Namespaces = []specs.LinuxNamespace{
		{Type: specs.PIDNamespace}, {Type: specs.MountNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace},
		{Type: specs.NetworkNamespace, Path: spec.Netns},
	}
	for i, m := range c.Spec.Mounts {
		if m.Destination == agentDir {
			c.Spec.Mounts[i].Source = filepath.Join(spec.Build, "guest")
		}
	}
}
