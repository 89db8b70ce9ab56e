// Package sshd is an SSH server for one client of one sandbox. It runs beside
// the client, as its ProxyCommand, and turns what is asked of it into calls of
// the API. So a sandbox needs no sshd, and a server no second port.
package sshd

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/duplex"
)

// User is the account that commands run as.
const User = "root"

// serverVersion starts as OpenSSH's does, since its client tells only such a
// server that its output has been closed, as by "ssh host yes | head".
const serverVersion = "SSH-2.0-OpenSSH_compatible Torpor"

// Serve speaks SSH on stream until the client leaves or ctx ends, and then hangs
// up the commands that still run. It asks for no proof of who the client is, so
// stream must be private. warn takes the failures that SSH has no words for.
func Serve(ctx context.Context, stream io.ReadWriter, sandbox *client.Sandbox, warn func(error)) error {
	config, err := serverConfig(warn)
	if err != nil {
		return err
	}
	ours := asConn(stream)
	defer ours.Close()
	defer context.AfterFunc(ctx, func() { _ = ours.Close() })()
	_, channels, requests, err := ssh.NewServerConn(ours, config)
	if _, refused := errors.AsType[*ssh.ServerAuthError](err); refused || errors.Is(err, io.EOF) || ctx.Err() != nil {
		return nil // The client says why.
	} else if err != nil {
		return fmt.Errorf("standard input is not an SSH client's: %w", err)
	}
	go refuseRequests(requests, warn)

	var sessions sync.WaitGroup
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for asked := range channels {
		switch asked.ChannelType() {
		case "session":
			sessions.Go(func() { serveSession(ctx, asked, sandbox) })
		case "direct-tcpip":
			go forward(ctx, asked, sandbox, warn)
		default:
			_ = asked.Reject(ssh.UnknownChannelType, "a sandbox has only sessions and TCP ports")
		}
	}
	// A session may be waiting for a server that has gone.
	patience, done := context.WithTimeout(context.Background(), 3*signalLimit)
	go func() {
		sessions.Wait()
		done()
	}()
	<-patience.Done()
	return nil
}

func serverConfig(warn func(error)) (*ssh.ServerConfig, error) {
	config := &ssh.ServerConfig{
		ServerVersion: serverVersion, NoClientAuth: true,
		NoClientAuthCallback: func(c ssh.ConnMetadata) (*ssh.Permissions, error) {
			if c.User() == User {
				return nil, nil
			}
			err := fmt.Errorf("a sandbox is entered as %s, not as %.64q; write %[1]s@ before the host, and change accounts there with su", User, c.User())
			warn(err)
			return nil, err
		},
	}
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	signer, err := ssh.NewSignerFromKey(key)
	if err == nil {
		config.AddHostKey(signer)
	}
	return config, err
}

// conn can be closed under a read, which standard input cannot.
type conn struct {
	*io.PipeReader
	io.Writer
}

func asConn(stream io.ReadWriter) net.Conn {
	r, w := io.Pipe()
	go func() {
		_, err := io.Copy(w, stream)
		w.CloseWithError(err)
	}()
	return conn{r, stream}
}

func (conn) LocalAddr() net.Addr              { return &net.UnixAddr{} }
func (conn) RemoteAddr() net.Addr             { return &net.UnixAddr{} }
func (conn) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (conn) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (conn) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }

func refuseRequests(requests <-chan *ssh.Request, warn func(error)) {
	for req := range requests {
		if req.Type == "tcpip-forward" {
			warn(errors.New("ssh -R is not supported: a sandbox reaches other machines only as its network rules allow"))
		}
		_ = req.Reply(false, nil)
	}
}

// forward serves ssh -L, -D and -W.
func forward(ctx context.Context, asked ssh.NewChannel, sandbox *client.Sandbox, warn func(error)) {
	var to struct {
		Host     string
		Port     uint32
		From     string
		FromPort uint32
	}
	var tunnel *client.Tunnel
	err := ssh.Unmarshal(asked.ExtraData(), &to)
	if ip, _ := netip.ParseAddr(to.Host); err == nil && !ip.IsLoopback() && !ip.IsUnspecified() && !strings.EqualFold(to.Host, "localhost") {
		err = fmt.Errorf("only the sandbox's localhost can be forwarded to, not %.255q", to.Host)
	}
	if err == nil {
		tunnel, err = sandbox.Dial(ctx, int(to.Port))
	}
	if err != nil {
		if ctx.Err() == nil {
			warn(err)
		}
		_ = asked.Reject(ssh.ConnectionFailed, err.Error())
		return
	}
	defer tunnel.Close()
	channel, requests, err := asked.Accept()
	if err != nil {
		return
	}
	defer channel.Close()
	// A closed channel reads like a half-closed one, but its requests end.
	closed := make(chan struct{})
	go func() {
		ssh.DiscardRequests(requests)
		close(closed)
	}()
	_ = duplex.Join(forwarded{channel, closed, tunnel}, tunnel)
}

// forwarded is a channel that closes its tunnel once it is closed and read to the end.
type forwarded struct {
	ssh.Channel
	closed <-chan struct{}
	tunnel io.Closer
}

func (f forwarded) Read(p []byte) (int, error) {
	n, err := f.Channel.Read(p)
	if err != nil {
		go func() {
			<-f.closed
			_ = f.tunnel.Close()
		}()
	}
	return n, err
}
