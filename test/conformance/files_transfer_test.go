package conformance

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// sendWhole posts size bytes and only then reads the status, as Python's clients do.
func sendWhole(t *testing.T, s *testserver.Server, box *testserver.Box, path string, size int64) int {
	t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(s.URL, "http://"))
	testserver.Must(t, err)
	defer conn.Close()
	fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: x\r\n%s: %s\r\nContent-Length: %d\r\n\r\n", path, api.HeaderAccessToken, box.Created.AccessToken, size)
	if _, err = io.Copy(conn, seededBytes(size)); err != nil {
		t.Fatalf("sending to %s: %v", path, err)
	}
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	testserver.Must(t, err)
	defer resp.Body.Close()
	return resp.StatusCode
}

// midway is an empty reader that acts when it is reached.
type midway func() error

func (m midway) Read([]byte) (int, error) { return 0, cmp.Or(m(), io.EOF) }

func checksum(t *testing.T, r io.Reader) uint32 {
	t.Helper()
	sum := crc32.NewIEEE()
	_, err := io.Copy(sum, r)
	testserver.Must(t, err)
	return sum.Sum32()
}

func filesAbandoned(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	box.Sh("mkdir /keep && echo old >/keep/file")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	for _, end := range []io.Reader{iotest.ErrReader(errors.New("the source broke")), midway(func() error { cancel(); return ctx.Err() })} {
		var during string
		look := midway(func() error {
			result, err := box.Exec(ctx, api.ExecRequest{Command: "until ls -A /keep | grep -q upload; do sleep .05; done; cat /keep/file", TimeoutS: 60})
			during = result.Stdout
			return err
		})
		if _, err := box.WriteFile(ctx, "/keep/file", io.MultiReader(seededBytes(3<<20), look, end), 0); err == nil {
			t.Fatal("an upload that did not end succeeded")
		}
		wantSame(t, "the file during an upload", during, "old\n")
		awaitSh(t, box, `test "$(ls -A /keep)" = file`)
		box.Expect("cat /keep/file", "old")
	}
}

func filesFullDisk(t *testing.T, s *testserver.Server, _ *testserver.Box) {
	box := s.Create(t, api.CreateRequest{DiskMiB: new(1024)})
	box.Sh(`mkdir /keep && echo old >/keep/file && fallocate -l $(($(df -B1 --output=avail / | tail -1) - 8388608)) /filler`)
	wantSame(t, "the status for a client that is still sending", sendWhole(t, s, box, "/files?path=/keep/file", 128<<20), 507)
	wantSame(t, "the status of a bad path", sendWhole(t, s, box, "/files?path=relative", 32<<20), 400)
	wantSame(t, "the status of input for no process", sendWhole(t, s, box, "/processes/missing/stdin", 32<<20), 404)
	_, err := box.WriteFile(t.Context(), "/keep/file", seededBytes(1<<40), 0)
	testserver.Refused(t, err, "sandbox_storage_full", "disk_mib")
	box.Expect("ls -A /keep; cat /keep/file", "file\nold")
	testserver.Must(t, box.Remove(t.Context(), "/filler", false))
	wantSame(t, "the status once there is room", sendWhole(t, s, box, "/files?path=/keep/file", 32<<20), 200)
	testserver.Must(t, box.Delete(t.Context()))
}

func filesInterrupted(t *testing.T, _ *testserver.Server, box *testserver.Box) {
	const part = 12 << 20
	interrupt := func(r io.Reader) io.Reader {
		snapshot := func() error {
			_, err := box.Snapshot(t.Context(), api.SnapshotRequest{})
			return err
		}
		return io.MultiReader(io.LimitReader(r, part), midway(snapshot),
			io.LimitReader(r, part), midway(func() error { return box.Sleep(t.Context(), api.SleepDisk) }), r)
	}
	_, err := box.WriteFile(t.Context(), "/tmp/interrupted", interrupt(seededBytes(4*part)), 0)
	testserver.Must(t, err)
	file, err := box.Open(t.Context(), "/tmp/interrupted")
	testserver.Must(t, err)
	defer file.Close()
	wantSame(t, "the checksum", checksum(t, interrupt(file)), checksum(t, seededBytes(4*part)))

	// A download that cannot be finished must not look whole.
	file, err = box.Open(t.Context(), "/tmp/interrupted")
	testserver.Must(t, err)
	defer file.Close()
	box.Sh(": >/tmp/interrupted")
	if n, err := io.Copy(io.Discard, file); err == nil && n != 4*part {
		t.Errorf("a download ended cleanly after %d bytes", n)
	}
}

// TestFilesLarge moves TORPOR_TEST_FILE_MIB, by default 256, each way.
func TestFilesLarge(t *testing.T) {
	mib, err := strconv.ParseInt(cmp.Or(os.Getenv("TORPOR_TEST_FILE_MIB"), "256"), 10, 32)
	testserver.Must(t, err)
	eachEngine(t, testserver.Options{}, func(t *testing.T, s *testserver.Server) {
		box := s.Create(t, api.CreateRequest{MemoryMiB: new(256), DiskMiB: new(int(mib) + 1024)})
		// The most KiB that each has had in memory when sampled.
		var server, agent int
		resident := func(status []byte) (kib int) {
			_, rest, _ := bytes.Cut(status, []byte("VmRSS:"))
			_, _ = fmt.Sscan(string(rest), &kib)
			return kib
		}
		sample := midway(func() error {
			status, hostErr := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.PID()))
			result, err := box.Exec(t.Context(), api.ExecRequest{Command: "cat /proc/1/status"})
			server, agent = max(server, resident(status)), max(agent, resident([]byte(result.Stdout)))
			return errors.Join(hostErr, err)
		})
		sampled := func(r io.Reader) io.Reader {
			var parts []io.Reader
			for range 8 {
				parts = append(parts, io.LimitReader(r, mib<<20/8), sample)
			}
			return io.MultiReader(append(parts, r)...)
		}
		testserver.Must(t, sample())
		serverBefore, agentBefore := server, agent

		written, err := box.WriteFile(t.Context(), "/tmp/large", sampled(seededBytes(mib<<20)), 0)
		testserver.Must(t, err)
		file, err := box.Open(t.Context(), "/tmp/large")
		testserver.Must(t, err)
		defer file.Close()
		wantSame(t, "the sizes", [2]int64{written.Size, file.Size}, [2]int64{mib << 20, mib << 20})
		wantSame(t, "the checksum", checksum(t, sampled(file)), checksum(t, seededBytes(mib<<20)))
		t.Logf("resident KiB: server %d to %d, agent %d to %d", serverBefore, server, agentBefore, agent)
		if min(serverBefore, agentBefore) == 0 || max(server-serverBefore, agent-agentBefore) > 64<<10 {
			t.Error("memory grew with the file, or was not measured")
		}
	})
}
