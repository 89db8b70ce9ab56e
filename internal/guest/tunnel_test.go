package guest

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

// stutterer sends some requests twice, as the host does when a reply is cut.
type stutterer struct {
	*agentrpc.Client
	random *rand.Rand
}

func (s stutterer) Send(ctx context.Context, req *agentrpc.Request) (*agentrpc.Response, error) {
	for s.random.IntN(2) == 0 {
		_, _ = s.Client.Send(ctx, req)
	}
	return s.Client.Send(ctx, req)
}

func TestTunnelRepeatsNothing(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.Copy(conn, conn)
			_ = conn.Close()
		}
	}()
	a, server := &agent{holds: map[string]hold{}}, agentrpc.NewServer()
	a.tunnelRoutes(server)
	defer a.release("hold")
	host := agentrpc.NewClient(func(context.Context) (net.Conn, error) {
		near, far := net.Pipe()
		go server.ServeConn(far)
		return near, nil
	})
	defer host.Close()
	writer, reader := stutterer{host, rand.New(rand.NewPCG(1, 1))}, stutterer{host, rand.New(rand.NewPCG(2, 2))}

	if _, err := agentrpc.Dial.Call(t.Context(), host, agentrpc.DialArgs{Hold: "hold", Port: agentrpc.Port}); fault.CodeOf(err) != fault.BadRequest {
		t.Fatalf("dialling the agent's port: %v", err)
	}
	for range 2 {
		if _, err := agentrpc.Dial.Call(t.Context(), host, agentrpc.DialArgs{Hold: "hold", Port: listener.Addr().(*net.TCPAddr).Port}); err != nil {
			t.Fatal(err)
		}
	}
	data := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	var writing sync.WaitGroup
	defer writing.Wait()
	writing.Go(func() {
		out := agentrpc.NewTunnel(t.Context(), "hold", writer, writer)
		defer out.CloseWrite() //nolint:errcheck // The reader would notice.
		for rest := data; len(rest) > 0; {
			n, err := out.Write(rest[:min(len(rest), writer.random.IntN(1<<writer.random.IntN(23)))])
			if rest = rest[n:]; err != nil {
				t.Error(err)
				return
			}
		}
	})
	if echoed, err := io.ReadAll(agentrpc.NewTunnel(t.Context(), "hold", reader, reader)); err != nil || !bytes.Equal(echoed, data) {
		t.Errorf("%d of %d bytes came back, %v", len(echoed), len(data), err)
	}
}
