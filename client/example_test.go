package client_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

// This runs a script, pauses its sandbox halfway, and lets it finish.
func Example() {
	must := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	ctx := context.Background()
	c, err := client.FromEnv()
	must(err)
	created, err := c.Create(ctx, api.CreateRequest{Name: "example"})
	must(err)
	sandbox := c.Sandbox(created.ID)
	defer func() { must(sandbox.Delete(ctx)) }()

	_, err = sandbox.WriteFile(ctx, "/home/user/times.py", strings.NewReader("print(6 * int(input()))"), 0)
	must(err)
	stream, err := sandbox.Spawn(ctx, api.ExecRequest{Command: "python3 times.py"})
	must(err)
	must(sandbox.Pause(ctx))

	_, err = fmt.Fprintln(stream, 7) // Input wakes the sandbox.
	must(err)
	exit, err := stream.Wait(ctx, os.Stdout, os.Stderr)
	must(err)
	fmt.Println("exit code", exit.Code)
}
