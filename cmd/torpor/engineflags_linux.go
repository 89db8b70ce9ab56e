package main

import (
	"github.com/spf13/pflag"

	"github.com/torpor-sandbox/torpor/internal/server"
)

func engineFlags(flags *pflag.FlagSet, cfg *server.EngineConfig) {
	flags.StringVar(&cfg.Name, "engine", "auto", "engine of new sandboxes: auto or gvisor")
	flags.StringVar(&cfg.Build, "engine-build", "", "`directory` to use in place of the built-in gVisor and agent")
}
