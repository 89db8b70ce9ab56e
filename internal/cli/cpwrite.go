package cli

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"time"

	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/archive"
	"github.com/torpor-sandbox/torpor/internal/durable"
)

// uploadDir unpacks a tar into dir. If dir is new it gets mode, unless that is zero.
func uploadDir(ctx context.Context, sandbox *client.Sandbox, dir string, r io.Reader, mode fs.FileMode) error {
	if _, err := sandbox.Stat(ctx, dir); client.Code(err) == "not_found" && mode != 0 && path.Dir(dir) != "/" {
		// A tar of the directory alone is the API's way to make one with a mode.
		var empty bytes.Buffer
		w := tar.NewWriter(&empty)
		header := &tar.Header{Typeflag: tar.TypeDir, Name: path.Base(dir) + "/", Mode: int64(mode), ModTime: time.Now()}
		if err := errors.Join(w.WriteHeader(header), w.Close()); err != nil {
			return err
		}
		if _, err := sandbox.WriteTar(ctx, path.Dir(dir), &empty); err != nil {
			return err
		}
	}
	_, err := sandbox.WriteTar(ctx, dir, r)
	return err
}

// saveLocally writes a download. It follows a symbolic link only at a path that
// the user wrote out: any other may have come from a sandbox, in an earlier copy.
func saveLocally(to string, r io.Reader, content *client.Download, follow bool) error {
	stat := os.Lstat
	if follow {
		stat = os.Stat
	}
	old, err := stat(to)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if old == nil {
		parent := filepath.Dir(filepath.Clean(to))
		if _, err := os.Stat(parent); err != nil {
			return fmt.Errorf("there is no directory %s; make it first", parent)
		}
	}
	switch {
	case old == nil && content.Archive:
		return saveNewDir(to, r, content.Mode)
	case old != nil && old.IsDir() && content.Archive:
		return archive.ExtractTar(r, to)
	case old != nil && old.IsDir():
		return fmt.Errorf("%s is a directory, and a file cannot replace it", to)
	case content.Archive:
		return fmt.Errorf("%s is not a directory, and a directory cannot replace it", to)
	case old != nil && follow && !old.Mode().IsRegular():
		// Such as /dev/null, which must not be replaced.
		f, err := os.OpenFile(to, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		_, err = io.Copy(f, r)
		return errors.Join(err, f.Close())
	case old != nil && follow:
		if to, err = filepath.EvalSymlinks(to); err != nil {
			return err
		}
	}
	return durable.WriteFrom(to, r, content.Mode)
}

// saveNewDir leaves nothing if it fails.
func saveNewDir(dir string, r io.Reader, mode fs.FileMode) error {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	if err := archive.ExtractTar(r, dir); err != nil {
		return errors.Join(err, os.RemoveAll(dir))
	}
	return os.Chmod(dir, mode)
}
