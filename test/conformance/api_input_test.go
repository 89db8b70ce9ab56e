package conformance

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestInputWaitsThroughAPing(t *testing.T) {
	if os.Getenv("TORPOR_TEST_LONG") == "" {
		t.Skip("it waits 45 seconds for the server's ping; set TORPOR_TEST_LONG=1")
	}
	eachEngine(t, testserver.Options{}, func(t *testing.T, s *testserver.Server) {
		stream, err := s.Create(t, api.CreateRequest{}).Spawn(t.Context(), api.ExecRequest{Command: "sleep 45; sha256sum"})
		testserver.Must(t, err)
		input := make([]byte, 60<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(input)
		go func() {
			_, _ = stream.Write(input)
			_ = stream.CloseStdin()
		}()
		var out bytes.Buffer
		_, err = stream.Wait(t.Context(), &out, nil)
		testserver.Must(t, err)
		wantSame(t, "the hash of what arrived", out.String(), fmt.Sprintf("%x  -\n", sha256.Sum256(input)))
	})
}
