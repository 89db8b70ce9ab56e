package backup

import (
	"bytes"
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/server"
	"github.com/torpor-sandbox/torpor/internal/store/backend"
	"github.com/torpor-sandbox/torpor/internal/store/s3test"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestStoreInBucket(t *testing.T) {
	testserver.Require(t)
	ctx, bucket := t.Context(), s3test.Start(t)
	bucket.Setenv(t)
	location := bucket.URL("live")
	s := testserver.New(t, testserver.Options{Args: argv("--store", location, "--sink-after=1s", "--frozen=0")})
	h := hostOf(t, s)
	objects, err := backend.Open(location, "torpor-store")
	must(t, err)

	sound, damaged := counting(t, s, api.CreateRequest{Name: "sound"}), counting(t, s, api.CreateRequest{Name: "damaged"})
	// Random bytes would come through compression alone as they are.
	sound.Sh("head -c 300000 /dev/urandom | tee /root/secret >/dev/shm/secret")
	secret := []byte(sound.Sh("od -An -v -j 150000 -N 16 -tx1 /root/secret | tr -d ' '"))
	snap, err := sound.Snapshot(ctx, api.SnapshotRequest{})
	must(t, err)
	must(t, sound.Pause(ctx))
	must(t, damaged.Pause(ctx))
	testserver.Eventually(t, "all has sunk", func() bool {
		latest, err := s.Client.GetSnapshot(ctx, snap.ID)
		return err == nil && latest.Sleep == api.SleepStore && sound.State().Sleep == api.SleepStore && damaged.State().Sleep == api.SleepStore
	})
	if disks, _ := filepath.Glob(filepath.Join(s.Data, "s*", "*", diskFile)); len(disks) > 0 {
		t.Fatalf("still on the host: %v", disks)
	}
	raw, err := hex.DecodeString(string(secret))
	must(t, err)
	for _, dir := range []string{"bundles", "chunks"} {
		entries, err := objects.List(ctx, dir)
		if err != nil || len(entries) == 0 {
			t.Fatalf("the bucket has no %s: %v", dir, err)
		}
		for _, entry := range entries {
			data, err := objects.Get(ctx, entry.Key, entry.Size)
			if must(t, err); bytes.Contains(data, raw) || bytes.Contains(data, []byte(diskFile)) {
				t.Fatalf("%s holds plain text", entry.Key)
			}
		}
	}

	t.Log("an outage, with a restart that is not told where the store is")
	s.Stop()
	bucket.Down()
	s.Args = nil
	s.Start()
	expectResumed(t, s, asleep(t, s, "unsunk", api.SleepDisk), "memory")
	_, err = sound.Resume(ctx)
	if refusal, ok := errors.AsType[*client.Error](err); !ok || refusal.Status != 503 || sound.State().Status != api.StatusPaused {
		t.Fatalf("a resume in an outage gave %v and left %+v", err, sound.State())
	}
	if r := h.fsck(1); r.Outage == "" || len(r.Problems) > 0 {
		t.Fatalf("an outage is reported as %+v", r)
	}
	bucket.Recover()
	expectResumed(t, s, sound, "memory")
	sound.Sh("cmp /root/secret /dev/shm/secret")

	h.run(0, argv("gc"))
	must(t, objects.Put(ctx, backend.Object{Key: chunkOf(t, location, keyOf(s.Data), damaged.ID, memoryFile), Data: []byte("rot")}))
	expectResumed(t, s, damaged, "disk")

	must(t, sound.Sleep(ctx, api.SleepStore))
	for _, box := range []*testserver.Box{sound, damaged} {
		must(t, box.Delete(ctx))
	}
	must(t, s.Client.DeleteSnapshot(ctx, snap.ID))
	testserver.Eventually(t, "the store is empty", func() bool {
		var collected server.Collected
		h.json(0, &collected, "gc")
		return collected.Held == 0
	})
}

func TestStoreLocationChanges(t *testing.T) {
	root := t.TempDir()
	first, moved, partial := filepath.Join(root, "first"), filepath.Join(root, "moved"), filepath.Join(root, "partial")
	s := testserver.New(t, testserver.Options{Args: argv("--store", first)})
	h := hostOf(t, s)
	box := asleep(t, s, "sunk", api.SleepStore)
	s.Stop()

	serve := func(location string) []string { return argv("serve", "--listen", "127.0.0.1:0", "--store", location) }
	h.run(1, serve(moved), "no store at this location", first, "copy all of it")
	must(t, os.CopyFS(partial, os.DirFS(first)))
	must(t, os.RemoveAll(filepath.Join(partial, "bundles")))
	h.run(1, serve(partial), "lacks sandboxes/"+box.ID)
	must(t, os.Rename(keyOf(s.Data), filepath.Join(root, "key")))
	h.run(1, serve(first), "store.key is missing")
	must(t, os.Rename(filepath.Join(root, "key"), keyOf(s.Data)))

	t.Log("a location that does not answer is taken on trust, and checked once it does")
	must(t, os.WriteFile(moved, nil, 0o600))
	s.Args = argv("--store", moved)
	s.Start()
	must(t, os.Remove(moved))
	_, err := box.Resume(t.Context())
	testserver.Refused(t, err, "unavailable")
	s.Stop()
	h.run(1, serve(moved), first)

	must(t, os.Rename(first, moved))
	s.Start()
	s.Stop()
	s.Args = nil
	s.Start()
	expectResumed(t, s, box, "memory")
}
