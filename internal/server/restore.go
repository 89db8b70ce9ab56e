package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/torpor-sandbox/torpor/internal/backup"
	"github.com/torpor-sandbox/torpor/internal/control"
	"github.com/torpor-sandbox/torpor/internal/db"
	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/local"
	"github.com/torpor-sandbox/torpor/internal/node"
	"github.com/torpor-sandbox/torpor/internal/store"
)

// A restore first writes restoringFile, and ends by renaming it restoredFile,
// which the first server removes.
const (
	restoringFile = "restoring"
	restoredFile  = "restored"
)

// RestoreConfig is what the operator chooses for a restore.
type RestoreConfig struct {
	// From is the backup's location, and KeyFile holds its key.
	From, KeyFile string
	// Generation is 0 for the latest.
	Generation int
	// Data and Store are as in Config. Both must be empty.
	Data, Store string
	SkipDamaged bool
	Progress    func(string)
}

func exists(dir, name string) bool {
	_, err := os.Lstat(filepath.Join(dir, name))
	return !errors.Is(err, fs.ErrNotExist)
}

func refuseHalfRestored(dir string) error {
	if exists(dir, restoringFile) {
		return fmt.Errorf("a restore into %s did not finish; run torpor restore again, or remove the directory", dir)
	}
	return nil
}

// restartTimersOnce restarts the timers at the first start after a restore.
func restartTimersOnce(ctx context.Context, dir string, database *db.DB) error {
	if !exists(dir, restoredFile) {
		return nil
	}
	if err := control.RestartTimers(ctx, database); err != nil {
		return err
	}
	return errors.Join(os.Remove(filepath.Join(dir, restoredFile)), durable.Sync(dir))
}

// Restore makes an installation of a backup. It has a new store key, so that it
// can harm neither the store nor the backups of an original that lives on.
func Restore(ctx context.Context, cfg RestoreConfig) (*backup.Result, error) {
	dir, err := filepath.Abs(cfg.Data)
	if err != nil {
		return nil, err
	}
	if os.Geteuid() != 0 {
		return nil, errors.New("torpor restore needs root; run it with sudo")
	}
	where, err := placeAt(dir, cfg.Store)
	if err != nil {
		return nil, err
	}
	key, err := store.LoadKey(cfg.KeyFile)
	if err != nil {
		return nil, err
	}
	src, err := store.Open(cfg.From, key)
	if err != nil {
		return nil, err
	}
	if err := requireEmpty(dir); err != nil {
		return nil, err
	}
	// A second try clears the directory, which must not take these with it.
	for _, needed := range []string{cfg.From, cfg.KeyFile} {
		if path, isDir, _ := store.Resolve(needed); isDir && within(path, dir) {
			return nil, fmt.Errorf("%s is inside the data directory; move it out first", needed)
		}
	}
	generation, err := backup.Find(ctx, src, cfg.Generation)
	if err != nil {
		return nil, err
	}
	unlock, err := lockData(dir)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if err := requireEmpty(dir); err != nil {
		return nil, err
	}
	restore := backup.Restore{From: src, Generation: generation, Dir: dir, SkipDamaged: cfg.SkipDamaged, Progress: cfg.Progress}
	var result *backup.Result
	if restore.Node, err = beginRestore(ctx, dir, where, key); err == nil {
		result, err = restore.Run(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("%w\nThe restore did not finish, and no server will start on %s until one does", err, dir)
	}
	giveToSudoer(filepath.Join(dir, local.KeyFile))
	return result, durable.Rename(filepath.Join(dir, restoringFile), filepath.Join(dir, restoredFile))
}

// requireEmpty also accepts what an unfinished restore left.
func requireEmpty(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) || err == nil && exists(dir, restoringFile) && exists(dir, markerFile) {
		return nil
	}
	for _, entry := range entries {
		if name := entry.Name(); name != markerFile && name != "lost+found" {
			return fmt.Errorf("%s is not empty: it has %q. A restore replaces nothing; give --data a new or empty directory", dir, name)
		}
	}
	return err
}

// beginRestore marks the directory, clears what an earlier try left there and
// in the store, and returns its node.
func beginRestore(ctx context.Context, dir string, where place, backupKey store.Key) (*node.Node, error) {
	if err := errors.Join(os.WriteFile(filepath.Join(dir, restoringFile), nil, 0o600), durable.Sync(dir)); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		switch entry.Name() {
		case markerFile, restoringFile, "lost+found":
		case storeKeyFile: // An earlier try may have marked the store with it.
		default:
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	if err != nil {
		return nil, err
	}
	s, _, err := openStore(dir, where, true)
	if err != nil {
		return nil, err
	}
	if s.HasKey(backupKey) {
		return nil, fmt.Errorf("%s is the backup's key, and a restored server needs its own; remove that file", KeyPath(dir))
	}
	if err := s.Check(ctx); errors.Is(err, store.ErrWrongKey) {
		return nil, fmt.Errorf("%s is the store of another key, and a restored server gets a new key; give --store an empty location", where.in(dir))
	} else if err != nil {
		return nil, err
	}
	left, err := s.List(ctx, "")
	for _, name := range left {
		err = errors.Join(err, s.Delete(ctx, name))
	}
	if err != nil {
		return nil, err
	}
	n, err := node.AtRest(dir, s)
	if err != nil {
		return nil, err
	}
	return n, errors.Join(n.MakeDirs(), durable.WriteJSON(filepath.Join(dir, placeFile), where))
}
