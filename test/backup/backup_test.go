package backup

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/backup"
	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/image"
	"github.com/torpor-sandbox/torpor/internal/local"
	"github.com/torpor-sandbox/torpor/internal/node"
	"github.com/torpor-sandbox/torpor/internal/store/s3test"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// otherRelease returns the flags for a base image and an engine build that no other server has.
func otherRelease(t *testing.T) []string {
	cache, build := t.TempDir(), t.TempDir()
	must(t, os.CopyFS(build, os.DirFS(filepath.Join(testserver.Root(), "internal/payload/files/build"))))
	must(t, os.WriteFile(filepath.Join(build, "guest", "release notes"), []byte("older"), 0o644))
	base, err := image.Base{CacheDir: local.DefaultCache, Progress: io.Discard}.Ensure(t.Context())
	must(t, err)
	from, err := os.Open(base.Path)
	must(t, err)
	defer from.Close()
	to, err := os.Create(filepath.Join(cache, "image"))
	must(t, err)
	defer to.Close()
	sum := sha256.New()
	size, err := io.Copy(io.MultiWriter(to, sum), io.MultiReader(from, bytes.NewReader(make([]byte, 4096))))
	must(t, err)
	stem, digest := filepath.Join(cache, strings.TrimSuffix(filepath.Base(base.Path), "-"+base.Digest+".ext4")), fmt.Sprintf("%x", sum.Sum(nil))
	must(t, os.Rename(to.Name(), stem+"-"+digest+".ext4"))
	must(t, durable.WriteJSON(stem+".json", map[string]any{"digest": digest, "size": size}))
	return []string{"--cache", cache, "--engine-build", build}
}

// churn creates, pauses, sinks, rolls back and deletes sandboxes and snapshots
// until stop.
func churn(t *testing.T, s *testserver.Server) (stop func()) {
	ctx, done := context.Background(), make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			select {
			case <-done:
				return
			default:
			}
			created, err := s.Client.Create(ctx, api.CreateRequest{Name: "churn"})
			box := s.Client.Sandbox(created.ID)
			var snap api.Snapshot
			for _, step := range []func() error{
				func() (err error) { snap, err = box.Snapshot(ctx, api.SnapshotRequest{}); return },
				func() error { return box.Sleep(ctx, api.SleepDisk) },
				func() (err error) { _, err = box.Exec(ctx, api.ExecRequest{Command: "cp -r /etc /root"}); return },
				func() error { return box.Sleep(ctx, api.SleepStore) },
				func() (err error) { _, err = box.Rollback(ctx, snap.ID); return },
				func() error { return box.Pause(ctx) },
				func() error { return box.Delete(ctx) },
				func() error { return s.Client.DeleteSnapshot(ctx, snap.ID) },
			} {
				if err == nil {
					err = step()
				}
			}
			if err != nil {
				t.Errorf("work beside the command failed: %v", err)
				return
			}
		}
	})
	stop = sync.OnceFunc(func() { close(done); wg.Wait() })
	t.Cleanup(stop)
	return stop
}

func TestBackupToBucketUnderWorkAndRestoreElsewhere(t *testing.T) {
	testserver.Require(t)
	ctx, bucket, service := t.Context(), s3test.Start(t), testserver.NewService(t)
	s := testserver.New(t, service.Reachable(testserver.Options{Args: otherRelease(t)}))
	// Only the command has the bucket's credentials.
	h, dest := host{t, s.Data, bucket.Env()}, bucket.URL("backup")

	running := counting(t, s, api.CreateRequest{Name: "running", TimeoutSeconds: new(3600), Metadata: map[string]string{"team": "a"}})
	running.Sh(`sh -c 'exec 3>/root/gone; rm /root/gone; echo open >&3; sleep 9999' >/dev/null 2>&1 &`)
	checkEdge := useEdge(t, s, service, running)
	snap, err := running.Snapshot(ctx, api.SnapshotRequest{Name: "kept"})
	must(t, err)
	paused := counting(t, s, api.CreateRequest{Name: "paused", AutoDeleteSeconds: new(3600)})
	must(t, paused.Sleep(ctx, api.SleepDisk))
	sunk := asleep(t, s, "sunk", api.SleepStore)

	stop := churn(t, s)
	h.run(0, argv("backup", dest), "Generation 1", keyOf(s.Data), "torpor restore 's3://")
	var second backup.Result
	h.json(0, &second, "backup", dest, "--keep", "1")
	if !slices.Equal(second.Kept, []int{2}) || second.Added > 20<<20 {
		t.Fatalf("the second backup is not the only one, or not incremental: %+v", second)
	}
	if r := h.fsck(0); !strings.Contains(fmt.Sprint(r.NotChecked), running.ID) {
		t.Errorf("fsck does not say that it passed over a running disk: %v", r.NotChecked)
	}
	h.run(0, argv("gc"), "Freed")
	stop()
	running.Expect(testserver.CountCommand, "2")
	if paused.State().Sleep != api.SleepDisk || sunk.State().Sleep != api.SleepStore {
		t.Fatal("the backup woke a sandbox")
	}
	bucket.Down()
	h.run(1, argv("backup", dest), "no generation was added", "unavailable")
	if r := h.fsck(1, "--backup", dest); r.Outage == "" || len(r.Problems) > 0 {
		t.Fatalf("an outage is reported as %+v", r)
	}
	bucket.Recover()

	key, err := os.ReadFile(keyOf(s.Data))
	must(t, err)
	keyFile := filepath.Join(t.TempDir(), "copy.key")
	must(t, os.WriteFile(keyFile, key, 0o600))
	s.Stop()
	must(t, os.RemoveAll(s.Data))

	h.data = filepath.Join(t.TempDir(), "new")
	h.run(1, argv("restore", dest, "--key", keyFile, "--generation", "1"), "no generation 1", "[2]")
	h.run(1, argv("restore", dest, "--key", keyFile, "--store", dest), "empty location")
	h.run(0, argv("restore", dest, "--key", keyFile, "--store", bucket.URL("new")), "NEW store key", keyOf(h.data))
	if now, _ := os.ReadFile(keyOf(h.data)); len(now) == 0 || bytes.Equal(now, key) {
		t.Fatal("the restored server has no key of its own")
	}
	if r := h.fsck(0); r.Sandboxes != second.Sandboxes || r.Snapshots != second.Snapshots {
		t.Fatalf("restored %+v of %+v", r, second)
	}

	restored := testserver.New(t, service.Reachable(testserver.Options{Data: h.data, Failpoints: true, Env: append(bucket.Env(), "TORPOR_CLOCK_AHEAD=1000h")}))
	checkEdge(restored)
	state := restored.Box(t, running.Created).State()
	if restored.Key != s.Key || state.AccessToken != running.Created.AccessToken || state.Status != api.StatusActive {
		t.Fatalf("the keys changed, or the running sandbox is %+v", state)
	}
	if _, total, err := restored.Client.List(ctx, client.ListOptions{Metadata: map[string]string{"team": "a"}}); err != nil || total != 1 {
		t.Fatalf("a search by metadata finds %d: %v", total, err)
	}
	if at := restored.Box(t, paused.Created).State().AutoDeleteAt; at.IsZero() || restored.Box(t, sunk.Created).State().Sleep != api.SleepStore {
		t.Fatal("a timer is off, or what was sunk is not")
	}
	for _, box := range []*testserver.Box{running, paused, sunk} {
		expectResumed(t, restored, box, "memory")
	}
	restored.Create(t, api.CreateRequest{FromSnapshot: snap.ID}).Expect(testserver.CountCommand, "2")
	caught, _, err := restored.Client.List(ctx, client.ListOptions{Name: "churn"})
	must(t, err)
	for _, created := range caught {
		if state, err := restored.Client.Sandbox(created.ID).Resume(ctx); err != nil || state.LastResume != "memory" {
			t.Fatalf("a sandbox that was caught at work resumes as %+v: %v", state, err)
		}
	}
	h.run(1, argv("backup", dest), "another server's key")
	h.run(1, argv("backup", strings.Replace(bucket.URL("new"), "new?", "new/?", 1)), "own store")
}

// gate stops a failpoints build at a step.
type gate struct {
	env string

	mu      sync.Mutex
	label   string
	reached chan net.Conn
}

func newGate(t *testing.T) *gate {
	dir, err := os.MkdirTemp("", "gate")
	must(t, err)
	listener, err := net.Listen("unix", filepath.Join(dir, "socket"))
	must(t, err)
	t.Cleanup(func() { _, _ = listener.Close(), os.RemoveAll(dir) })
	g := &gate{env: "TORPOR_FAILPOINTS=" + listener.Addr().String(), reached: make(chan net.Conn, 1)}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			line, _ := bufio.NewReader(conn).ReadString('\n')
			g.mu.Lock()
			if line != "step:"+g.label+"\n" {
				_ = conn.Close()
			} else {
				g.label = ""
				g.reached <- conn
			}
			g.mu.Unlock()
		}
	}()
	return g
}

// stop starts cmd, and returns once it reaches the step.
func (g *gate) stop(t *testing.T, cmd *exec.Cmd, label string) (release func(), exited <-chan error) {
	t.Helper()
	g.mu.Lock()
	g.label = label
	g.mu.Unlock()
	var out bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &out
	must(t, cmd.Start())
	done := make(chan error, 1)
	go func() { done <- cmd.Wait() }()
	select {
	case conn := <-g.reached:
		t.Cleanup(func() { _ = conn.Close() })
		return func() { _ = conn.Close() }, done
	case err := <-done:
		t.Fatalf("%v ended before %s: %v\n%s", cmd.Args, label, err, &out)
		return nil, nil
	}
}

func TestBackupAndRestoreThroughDamageAndInterruption(t *testing.T) {
	testserver.Require(t)
	ctx, g := t.Context(), newGate(t)
	s := testserver.New(t, testserver.Options{Failpoints: true})
	h, dest := hostOf(t, s), filepath.Join(t.TempDir(), "backup")
	woken, forgetful := asleep(t, s, "woken", api.SleepDisk), asleep(t, s, "forgetful", api.SleepDisk)
	ruined, sunk := asleep(t, s, "ruined", api.SleepDisk), asleep(t, s, "sunk", api.SleepStore)

	link := filepath.Join(t.TempDir(), "link")
	must(t, os.Symlink(filepath.Join(s.Data, "images"), link))
	h.run(1, argv("backup", filepath.Join(link, "a", "b")), "inside the data directory")
	h.run(1, argv("backup", filepath.Join(s.Data, "store")), "own store")
	h.run(1, argv("backup", dest, "--keep", "0"), "at least 1")
	if info, err := os.Stat(filepath.Join(s.RunDir(), "admin")); err != nil || info.Mode().Perm() != 0o700 {
		t.Fatalf("the operator's socket is not root's alone: %v, %v", info, err)
	}
	s.Stop()
	h.run(0, argv("backup", dest), "4 sandboxes")
	if left := s.Leftovers(); len(left) > 0 {
		t.Fatalf("a backup without a server left %v", left)
	}

	t.Log("a server killed just before the end of a backup adds no generation")
	s.Env = []string{g.env}
	s.Start()
	release, exited := g.stop(t, h.command("backup", dest, "--keep", "1"), "backup-commit")
	h.run(1, argv("backup", dest), "another backup is running")
	s.Kill()
	if release(); <-exited == nil {
		t.Fatal("the interrupted backup succeeded")
	}
	s.Start()

	t.Log("a sandbox that wakes while it is read is read again, and work that moves is followed")
	release, exited = g.stop(t, h.command("backup", dest), "backup-item")
	woken.Sh("echo later >/root/later")
	moved, err := woken.Snapshot(ctx, api.SnapshotRequest{Name: "moved"})
	must(t, err)
	release()
	must(t, <-exited)

	t.Log("damage on the host is named, and spoils nothing else")
	flip(t, filepath.Join(s.Data, "sandboxes", forgetful.ID, memoryFile), 100)
	must(t, os.Remove(filepath.Join(s.Data, "sandboxes", ruined.ID, diskFile)))
	var result backup.Result
	h.json(1, &result, "backup", dest, "--keep", "1")
	damaged := []finding{{forgetful.ID, "forgetful", memoryFile, node.CostMemory}, {ruined.ID, "ruined", diskFile, node.CostFiles}}
	expectProblems(t, result.Problems, damaged...)
	if !slices.Equal(result.Kept, []int{1, 3, 4}) || result.Sandboxes != 3 || result.Snapshots != 1 {
		t.Fatalf("the damaged run gave %+v", result)
	}

	t.Log("damage in the backup is named, and costs memory alone if it can")
	flip(t, filepath.Join(dest, chunkOf(t, dest, keyOf(s.Data), "/sandboxes/"+sunk.ID, memoryFile)), 20)
	flip(t, filepath.Join(dest, "bundles", "items~3~sandboxes~"+ruined.ID), 20)
	lostMemory, lostFiles := finding{sunk.ID, "sunk", memoryFile, node.CostMemory}, finding{ruined.ID, "ruined", ruined.ID, node.CostFiles}
	expectProblems(t, h.fsck(1, "--backup", dest).Problems, lostMemory, lostMemory, lostMemory, lostFiles)

	restore := argv("restore", dest, "--key", keyOf(s.Data), "--generation", "3", "--store", t.TempDir())
	host{t: t, data: filepath.Dir(link)}.run(1, restore, "is not empty")
	h.data = filepath.Join(t.TempDir(), "new")
	h.run(1, restore, "ruined", "--skip-damaged")
	h.run(1, argv("serve", "--listen", "127.0.0.1:0"), "did not finish")
	h.json(1, &result, append(restore, "--skip-damaged")...)
	expectProblems(t, result.Problems, lostMemory, lostFiles)
	restored := testserver.New(t, testserver.Options{Data: h.data})
	expectResumed(t, restored, woken, "memory")
	restored.Box(t, woken.Created).Expect("cat /root/later", "later")
	restored.Create(t, api.CreateRequest{FromSnapshot: moved.ID}).Expect("cat /root/later", "later")
	expectResumed(t, restored, forgetful, "memory")
	expectResumed(t, restored, sunk, "disk")
	_, err = restored.Client.Sandbox(ruined.ID).Get(ctx)
	testserver.Refused(t, err, "not_found")
}
