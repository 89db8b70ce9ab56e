package main

import (
	"time"

	"github.com/spf13/pflag"

	"github.com/torpor-sandbox/torpor/internal/server"
)

// defaultProbeLimit is several times what a boot takes on KVM that is worth using.
const defaultProbeLimit = 6 * time.Second

func engineFlags(flags *pflag.FlagSet, cfg *server.EngineConfig) {
	flags.StringVar(&cfg.Name, "engine", "auto", "engine of new sandboxes: auto, firecracker, gvisor or qemu")
	flags.StringVar(&cfg.Kernel, "kernel", "", "ELF `file` of the kernel that microVMs boot (default: Debian's cloud kernel)")
	flags.StringVar(&cfg.KernelModules, "kernel-modules", "", "`directory` of that kernel's modules, such as /lib/modules/VERSION")
	flags.DurationVar(&cfg.ProbeLimit, "probe-limit", defaultProbeLimit, "how long a trial guest may take to boot before /dev/kvm counts as unusable")
	flags.StringVar(&cfg.Build, "engine-build", "", "`directory` to use in place of the built-in gVisor and agent")
}
