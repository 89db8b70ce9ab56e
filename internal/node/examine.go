package node

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/torpor-sandbox/torpor/internal/disk"
)

// Cost is what damage takes from its owner.
type Cost string

// The costs, lightest first.
const (
	CostNothing Cost = "nothing"
	// CostMemory means that the sandbox boots from its disk, without its processes.
	CostMemory Cost = "memory"
	CostFiles  Cost = "files"
)

// Damage is one thing wrong with stored data.
type Damage struct {
	// File is a path in the data directory.
	File   string `json:"file"`
	Detail string `json:"detail"`
	Cost   Cost   `json:"cost"`
	Cure   string `json:"cure"`
	// Useless is set if nothing of the item is worth keeping.
	Useless bool `json:"-"`
}

func (it Item) damage(file string, cost Cost, detail string) Damage {
	d := Damage{File: strings.TrimSuffix(it.name()+"/"+file, "/"), Detail: detail, Cost: cost}
	switch {
	case it.Snapshot && cost == CostMemory:
		d.Cure = "none is needed for its files, from which sandboxes will boot; for its processes, restore a backup"
	case it.Snapshot:
		d.Cure = "restore a backup, or delete the snapshot"
	case cost == CostMemory:
		d.Cure = "resume it, and it boots from its files; for its processes, restore a backup"
	default:
		d.Cure = "restore a backup, or delete the sandbox"
	}
	return d
}

// StoreDamage describes what a damaged object does to a file of an item's
// bundle, or to all of it if file is empty.
func StoreDamage(it Item, file, object string, err error) Damage {
	cost := CostMemory
	if file == "" || file == diskFile {
		cost = CostFiles
	}
	return it.damage(file, cost, fmt.Sprintf("object %s is damaged: %v", object, err))
}

// HasMemory reports whether the view has a checkpoint, sound or not.
func (v *View) HasMemory() bool { return v.dir.has(memoryFile) }

// Check reads the view's files, but not the chunks of a sunk item, nor its image
// and build. An error means that it could not finish, and comes with what it had found.
func (v *View) Check(ctx context.Context, shape Shape, wantMemory bool) (found []Damage, err error) {
	note := func(file string, cost Cost, detail string) *Damage {
		found = append(found, v.item.damage(file, cost, detail))
		return &found[len(found)-1]
	}
	if v.pinErr != nil {
		note("", CostFiles, "it is sunk, but "+v.pinErr.Error()).Useless = true
		return found, nil //nolint:nilerr // That error is the finding.
	}
	if !v.Sunk && !v.dir.has(diskFile) {
		note(diskFile, CostFiles, "it is missing").Useless = true
		return found, nil
	}
	r, err := v.dir.record()
	if err != nil || r.Shape != shape {
		text, _ := json.Marshal(record{Format: format, Shape: shape, DiskSum: r.DiskSum})
		note(recordFile, CostFiles, "it is missing or damaged, or disagrees with the database").Cure = "write this into it, and nothing is lost: " + string(text)
	}
	switch {
	case v.unsaved != nil:
		note(memoryFile, CostMemory, "its memory could not be saved: "+v.unsaved.Error()).Cure = "see to that cause, and try again"
	case !v.HasMemory() && wantMemory:
		note(memoryFile, CostMemory, "it is missing")
	case v.HasMemory() && v.Sunk:
		if _, ok := v.Build(); !ok {
			note(memoryFile, CostNothing, "it is damaged, so the engine build that it needs is unknown").Cure = "use it once, which fetches the store's copy"
		}
	case v.HasMemory():
		if file, reason, err := v.checkMemory(); err != nil {
			return found, err
		} else if reason != "" {
			note(file, CostMemory, reason)
		}
	}
	if v.Sunk || v.Mounted {
		return found, nil
	}
	if r.DiskSum != "" {
		if sum, err := diskSum(v.dir.path(diskFile)); err != nil || sum != r.DiskSum {
			note(diskFile, CostFiles, "it does not match its checksum").Useless = true
			return found, nil //nolint:nilerr // A disk that cannot be read is damaged.
		}
	}
	complaint, err := v.checkFileSystem(ctx)
	if complaint != "" {
		d := note(diskFile, CostFiles, "its file system is damaged: "+complaint)
		if !v.item.Snapshot {
			d.Cure = "restore a backup; or stop the server, remove " + memoryFile + " beside it, and run e2fsck -fy on it, which may lose some files"
		}
	}
	return found, err
}

// checkMemory returns the damaged file of the checkpoint and what is wrong, if anything is.
func (v *View) checkMemory() (file, reason string, err error) {
	// The build is checked once for all items, not here.
	build, _ := v.Build()
	m, err := v.node.checkMemory(v.dir, true, func(hash string) bool { return hash == build.Hash })
	why, damaged := errors.AsType[errNoMemory](err)
	if !damaged {
		return "", "", err
	}
	for _, part := range m.Files {
		if strings.Contains(why.reason, " "+part.Name+" ") {
			return part.Name, why.reason, nil
		}
	}
	return memoryFile, why.reason, nil
}

// checkFileSystem returns e2fsck's complaint about the disk, if it has one.
func (v *View) checkFileSystem(ctx context.Context) (string, error) {
	path := v.dir.path(diskFile)
	if wasMounted(path) {
		// Until its journal is replayed and its deleted but open files are freed,
		// a sound disk looks damaged. Doing that changes it, so it is done to a copy.
		release, err := v.node.admitFiles(v.node.cloneCost(v.dir))
		if err != nil {
			return "", err
		}
		defer release()
		work, err := v.node.newWork()
		if err != nil {
			return "", err
		}
		defer work.remove()
		if err := v.dir.cloneFile(diskFile, work); err != nil {
			return "", err
		}
		path = work.path(diskFile)
		if complaint, err := e2fsck(ctx, path, "-p", "-E", "journal_only"); complaint != "" || err != nil {
			return complaint, err
		}
	}
	return e2fsck(ctx, path, "-fn")
}

// wasMounted reports whether an ext4 image has a journal to replay or orphan inodes.
func wasMounted(path string) bool {
	const incompatible, needsRecovery, lastOrphan = 0x60, 0x4, 0xe8
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	var superblock [1024]byte
	_, _ = f.ReadAt(superblock[:], 1024)
	return superblock[incompatible]&needsRecovery != 0 || binary.LittleEndian.Uint32(superblock[lastOrphan:]) != 0
}

func e2fsck(ctx context.Context, path string, args ...string) (complaint string, err error) {
	out, err := disk.Fsck(ctx, path, args...)
	exit, ok := errors.AsType[*exec.ExitError](err)
	switch {
	case err == nil:
		return "", nil
	case !ok || exit.ExitCode() < 0 || exit.ExitCode() >= 16 || bytes.Contains(out, []byte("No space left")):
		return "", fmt.Errorf("running e2fsck: %w", err)
	case exit.ExitCode() < 4:
		return "", nil
	}
	for line := range strings.Lines(string(out)) {
		if line = strings.TrimSpace(line); line != "" && !strings.HasPrefix(line, "e2fsck 1.") && !strings.HasPrefix(line, "Pass ") {
			// The line may quote a name that a guest chose.
			return fmt.Sprintf("%.200q", line), nil
		}
	}
	return exit.Error(), nil
}
