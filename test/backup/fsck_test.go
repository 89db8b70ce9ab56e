package backup

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/disk"
	"github.com/torpor-sandbox/torpor/internal/node"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestFsckNamesEachKindOfDamage(t *testing.T) {
	s := testserver.New(t, testserver.Options{})
	h, ctx, storeDir := hostOf(t, s), t.Context(), filepath.Join(s.Data, "store")
	in := func(box *testserver.Box, file string) string { return filepath.Join(s.Data, "sandboxes", box.ID, file) }
	boxes := map[string]*testserver.Box{}
	for _, name := range []string{"memory", "record", "filesystem", "absent"} {
		boxes[name] = asleep(t, s, name, api.SleepDisk)
	}
	for _, name := range []string{"sunk-memory", "sunk-disk", "sunk-absent"} {
		boxes[name] = asleep(t, s, name, api.SleepStore)
	}

	// The copy of a mounted disk has orphan inodes, or a journal to replay, as after a power cut.
	busy := counting(t, s, api.CreateRequest{Name: "busy"})
	busy.Sh(`cp -r /etc /root; sh -c 'exec 3</root/etc/passwd; rm /root/etc/passwd; touch /root/ready; sleep 9999' >/dev/null 2>&1 &
		until test -e /root/ready; do sleep 0.01; done`)
	snap, err := busy.Snapshot(ctx, api.SnapshotRequest{Name: "snap"})
	must(t, err)
	busy.Sh("cp -r /usr/share/doc /root; rm -r /root/etc")
	must(t, busy.Pause(ctx))
	_, err = busy.Snapshot(ctx, api.SnapshotRequest{Name: "of-frozen"})
	must(t, err)
	busy.Sh("true")

	s.Kill()
	h.run(1, argv("fsck"), "still run", "start the server")
	s.Start()
	if r := h.fsck(0); r.Sandboxes != 8 || r.Snapshots != 2 || r.Images != 1 || r.Builds != 1 || r.Chunks == 0 || len(r.NotChecked) != 2 {
		t.Fatalf("a sound server gave %+v", r)
	}
	s.Stop()

	memoryChunk := chunkOf(t, storeDir, keyOf(s.Data), boxes["sunk-memory"].ID, memoryFile)
	diskChunk := chunkOf(t, storeDir, keyOf(s.Data), boxes["sunk-disk"].ID, diskFile)
	flip(t, filepath.Join(storeDir, memoryChunk), 20)
	must(t, os.Remove(filepath.Join(storeDir, diskChunk)))
	must(t, os.Remove(filepath.Join(storeDir, "bundles", "sandboxes~"+boxes["sunk-absent"].ID)))
	flip(t, in(boxes["memory"], memoryFile), 100)
	flip(t, in(boxes["record"], "sandbox.json"), 0)
	must(t, exec.Command(disk.Tool("debugfs"), "-w", "-R", "clri /upper/root", in(boxes["filesystem"], diskFile)).Run())
	must(t, os.RemoveAll(in(boxes["absent"], "")))
	flip(t, filepath.Join(s.Data, "snapshots", snap.ID, diskFile), 1<<30)
	must(t, os.Mkdir(filepath.Join(s.Data, "sandboxes", "stray"), 0o700))
	must(t, os.WriteFile(filepath.Join(s.Data, "images", "abc.ext4"), []byte("not that"), 0o600))
	must(t, os.Mkdir(filepath.Join(s.Data, "builds", "abc"), 0o700))
	of := func(name, file string, cost node.Cost) finding { return finding{boxes[name].ID, name, file, cost} }
	expectProblems(t, h.fsck(1).Problems,
		of("memory", memoryFile, node.CostMemory), of("record", "sandbox.json", node.CostFiles),
		of("filesystem", diskFile, node.CostFiles), of("absent", diskFile, node.CostFiles),
		of("sunk-memory", memoryFile, node.CostMemory), of("sunk-disk", diskFile, node.CostFiles),
		of("sunk-absent", boxes["sunk-absent"].ID, node.CostFiles), finding{snap.ID, "snap", diskFile, node.CostFiles},
		finding{"stray", "", "stray", node.CostNothing}, finding{"", "", "abc.ext4", node.CostFiles}, finding{"", "", "builds/abc", node.CostMemory})

	// The image is the cache's own file, so it is unlinked and never altered.
	must(t, os.RemoveAll(filepath.Join(s.Data, "images")))
	must(t, os.Rename(storeDir, storeDir+".away"))
	h.run(1, argv("fsck"), `("busy")`+"\n  images/", "it is missing", "an outage")

	database := filepath.Join(s.Data, "torpor.db")
	info, err := os.Stat(database)
	must(t, err)
	flip(t, database, info.Size()-4096)
	expectProblems(t, h.fsck(1).Problems, finding{"", "", "torpor.db", node.CostFiles})
}
