package cli

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/duplex"
)

// A forwarding is a local address and the sandbox's port that it stands for.
type forwarding struct {
	Address string `json:"address"`
	Port    int    `json:"port"`
}

// agentPort is the one port of a sandbox that cannot be reached.
const agentPort = 49983

// parseForwarding reads [[ADDRESS:]LOCAL:]PORT.
func parseForwarding(text string) (forwarding, error) {
	from, to := text, text
	if i := strings.LastIndex(text, ":"); i >= 0 {
		from, to = text[:i], text[i+1:]
	}
	if !strings.Contains(from, ":") {
		from = "127.0.0.1:" + from
	}
	host, local, err := net.SplitHostPort(from)
	_, localErr := strconv.ParseUint(local, 10, 16)
	port, portErr := strconv.ParseUint(to, 10, 16)
	switch {
	case errors.Join(err, localErr, portErr) != nil || host == "" || port == 0:
		return forwarding{}, fmt.Errorf("%.100q is not a port from 1 to 65535; write 5432, LOCAL:5432 or ADDRESS:LOCAL:5432", text)
	case port == agentPort:
		return forwarding{}, fmt.Errorf("port %d belongs to the sandbox's agent; choose another", agentPort)
	}
	return forwarding{Address: from, Port: int(port)}, nil
}

func forwardCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "forward SANDBOX [[ADDRESS:]LOCAL:]PORT...",
		Short: "Reach a sandbox's TCP ports from this machine",
		Long: "Reach TCP ports on a sandbox's localhost from this machine, until Ctrl-C.\n\n" +
			"It listens on 127.0.0.1 unless given an ADDRESS, and on a free port if LOCAL is 0.\nEach connection wakes the sandbox.",
		Example: "  torpor forward dev 5432\n  torpor forward dev 8080:80 0:6379",
		Args:    takes("SANDBOX", "PORT..."), ValidArgsFunction: completeArgs(sandboxChoices),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			forwardings := make([]forwarding, len(args)-1)
			for i, text := range args[1:] {
				if forwardings[i], err = parseForwarding(text); err != nil {
					return err
				}
			}
			c, found, err := connectTo(cmd, args[0])
			if err != nil {
				return err
			}
			sandbox := c.Sandbox(found.ID)
			ctx, end := context.WithCancelCause(cmd.Context())
			defer end(nil)
			for i, f := range forwardings {
				listener, err := net.Listen("tcp", f.Address)
				if err != nil {
					return fmt.Errorf("%w\nChoose another local port, or 0 for a free one: torpor forward %s 0:%d", err, shortID(sandbox.ID), f.Port)
				}
				defer listener.Close()
				forwardings[i].Address = listener.Addr().String()
				go acceptAll(listener.(*net.TCPListener), func(conn *net.TCPConn) {
					err := carry(ctx, conn, sandbox, f.Port)
					if code := client.Code(err); code == "not_found" || code == "unauthorized" {
						end(err)
					} else if err != nil {
						warn(cmd, "port %d: %v", f.Port, err)
					}
				})
			}
			err = Print(cmd, forwardings, func() {
				for _, f := range forwardings {
					fmt.Fprintf(cmd.OutOrStdout(), "%s -> %d\n", f.Address, f.Port)
				}
			})
			if err != nil {
				return err
			}
			<-ctx.Done()
			return context.Cause(ctx)
		},
	}
}

func acceptAll(listener *net.TCPListener, serve func(*net.TCPConn)) {
	for {
		switch conn, err := listener.AcceptTCP(); {
		case err == nil:
			go serve(conn)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(100 * time.Millisecond) // Out of descriptors, until a connection ends.
		}
	}
}

// carry resets conn at a failure, so that a cut stream does not pass for a whole one.
func carry(ctx context.Context, conn *net.TCPConn, sandbox *client.Sandbox, port int) error {
	defer conn.Close()
	tunnel, err := sandbox.Dial(ctx, port)
	if err == nil {
		err = duplex.Join(conn, tunnel)
	}
	if err != nil {
		_ = conn.SetLinger(0)
	}
	return err
}
