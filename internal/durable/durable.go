// Package durable changes files so that the change, once reported, survives a
// power cut, and a change that fails leaves what was there before.
package durable

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/torpor-sandbox/torpor/internal/failpoint"
)

// TempPrefix starts the name of a file that is still being written. Such a
// file is garbage once its writer has died.
const TempPrefix = ".tmp-"

// Sync flushes the file or directory at path.
func Sync(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(SyncFile(f), f.Close())
}

// SyncFile flushes f.
func SyncFile(f *os.File) error {
	if err := failpoint.Hit("sync"); err != nil {
		return &fs.PathError{Op: "sync", Path: f.Name(), Err: err}
	}
	return f.Sync()
}

// Rename moves a synced file or directory and flushes the directories involved.
func Rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	if dir := filepath.Dir(from); dir != filepath.Dir(to) {
		if err := Sync(dir); err != nil {
			return err
		}
	}
	return Sync(filepath.Dir(to))
}

// MkdirAll makes a private directory and its missing parents.
func MkdirAll(path string) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	parent := filepath.Dir(path)
	if err := MkdirAll(parent); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return Sync(parent)
}

// Write replaces path with what fill writes, all or nothing.
func Write(path string, mode fs.FileMode, fill func(*os.File) error) (err error) {
	f, err := os.CreateTemp(filepath.Dir(path), TempPrefix)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			_ = f.Close()
			_ = os.Remove(f.Name())
		}
	}()
	if err := failpoint.Hit("write"); err != nil {
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	if err := fill(f); err != nil {
		return err
	}
	if err := errors.Join(f.Chmod(mode), SyncFile(f)); err != nil {
		return err
	}
	if err := f.Close(); err != nil {
		return err
	}
	return Rename(f.Name(), path)
}

// WriteFile replaces path with data, all or nothing.
func WriteFile(path string, data []byte, mode fs.FileMode) error {
	return Write(path, mode, func(f *os.File) error {
		_, err := f.Write(data)
		return err
	})
}

// WriteFrom replaces path with the content of r, all or nothing.
func WriteFrom(path string, r io.Reader, mode fs.FileMode) error {
	return Write(path, mode, func(f *os.File) error {
		_, err := io.Copy(f, r)
		return err
	})
}

// WriteJSON replaces path with v in JSON, readable by the owner alone.
func WriteJSON(path string, v any) error {
	data, err := json.MarshalIndent(v, "", "  ")
	if err != nil {
		return err
	}
	return WriteFile(path, append(data, '\n'), 0o600)
}

// SwapJSON is WriteJSON with no sync, for what must outlive a process but not the host.
func SwapJSON(path string, v any) error {
	data, err := json.Marshal(v)
	if err == nil {
		err = os.WriteFile(path+".new", data, 0o600)
	}
	if err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// ReadJSON reads what WriteJSON or SwapJSON wrote.
func ReadJSON(path string, v any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, v); err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}
