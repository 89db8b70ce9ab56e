package release

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/durable"
)

// The names that Firecracker's release tooling gives.
const (
	suffix       = "-" + Pinned + "-x86_64"
	archiveName  = "firecracker" + suffix + ".tgz"
	checksumName = archiveName + ".sha256.txt"
	archiveDir   = "release" + suffix + "/"
)

// members maps what is kept of the archive to its installed name.
var members = map[string]string{
	archiveDir + "firecracker" + suffix: "firecracker",
	archiveDir + "jailer" + suffix:      "jailer",
	archiveDir + "LICENSE":              "LICENSE",
	archiveDir + "NOTICE":               "NOTICE",
	archiveDir + "THIRD-PARTY":          "THIRD-PARTY",
}

const (
	maxMemberBytes   = 128 << 20
	maxUnpackedBytes = 1 << 30
)

// Installer installs the pinned release.
type Installer struct {
	CacheDir string
	// Mirror is the URL under which the release's files are, in a directory
	// named for the version. Official is one.
	Mirror string
	// Progress gets lines for a person to read.
	Progress io.Writer
}

// Installed describes the installed copy.
type Installed struct {
	Version     string `json:"version"`
	Firecracker string `json:"firecracker"`
	Jailer      string `json:"jailer"`
	// Downloaded is false if the copy was there already.
	Downloaded bool `json:"downloaded"`
}

// Install makes the installed copy the pinned release, all or nothing. It runs
// nothing that it downloaded before the archive has matched its checksum.
func (in Installer) Install(ctx context.Context) (Installed, error) {
	from, err := parseMirror(in.Mirror)
	if err != nil {
		return Installed{}, err
	}
	dir, err := filepath.Abs(Dir(in.CacheDir))
	if err != nil {
		return Installed{}, err
	}
	lock, err := takeLock(dir + ".lock")
	if errors.Is(err, fs.ErrPermission) {
		return Installed{}, fmt.Errorf("%w; run this with sudo", err)
	} else if err != nil {
		return Installed{}, err
	}
	defer lock.Close()

	// What a killed install left is removed by the next.
	work := dir + ".new"
	if err := os.RemoveAll(work); err != nil {
		return Installed{}, err
	}
	result := Installed{Version: Pinned}
	result.Firecracker, result.Jailer = pairIn(dir)
	if version, err := checkPair(pairIn(dir)); err == nil && version == Pinned {
		return result, nil
	}

	if err := os.Mkdir(work, 0o755); err != nil {
		return Installed{}, err
	}
	defer os.RemoveAll(work)
	if err := in.stage(ctx, from, work); err != nil {
		return Installed{}, err
	}
	result.Downloaded = true
	return result, replace(dir, work)
}

func takeLock(path string) (*os.File, error) {
	if err := durable.MkdirAll(filepath.Dir(path)); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = fmt.Errorf("another install into %s is under way; wait for it to end", filepath.Dir(path))
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// stage fills the directory work with a verified copy.
func (in Installer) stage(ctx context.Context, from mirror, work string) error {
	archive, err := os.CreateTemp(work, durable.TempPrefix)
	if err != nil {
		return err
	}
	defer archive.Close()
	if err := os.Remove(archive.Name()); err != nil {
		return err
	}
	if err := from.download(ctx, archive, in.Progress); err != nil {
		return err
	}
	if err := unpack(io.NewSectionReader(archive, 0, maxArchiveBytes), work); err != nil {
		return fmt.Errorf("unpack %s: %w", archiveName, err)
	}
	version, err := checkPair(pairIn(work))
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("it lacks firecracker%s or jailer%s", suffix, suffix)
	} else if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; choose a --cache on a file system that is not mounted noexec", err)
	} else if err == nil && version != Pinned {
		err = fmt.Errorf("it holds %s", version)
	}
	if err != nil {
		return fmt.Errorf("%s is not the official release: %w; try another --mirror", archiveName, err)
	}
	return nil
}

// unpack writes the members into dir. No name from the archive reaches the file system.
func unpack(archive io.Reader, dir string) error {
	plain, err := gzip.NewReader(archive)
	if err != nil {
		return err
	}
	limited := &io.LimitedReader{R: plain, N: maxUnpackedBytes}
	entries := tar.NewReader(limited)
	for {
		h, err := entries.Next()
		switch {
		case limited.N == 0:
			return fmt.Errorf("it unpacks to more than %d MiB", maxUnpackedBytes>>20)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		name, wanted := members[path.Clean(h.Name)]
		if !wanted || h.Typeflag != tar.TypeReg {
			continue
		}
		if h.Size > maxMemberBytes {
			return fmt.Errorf("its %s is larger than %d MiB", name, maxMemberBytes>>20)
		}
		mode := fs.FileMode(0o644)
		if name == "firecracker" || name == "jailer" {
			mode = 0o755
		}
		if err := durable.WriteFrom(filepath.Join(dir, name), entries, mode); err != nil {
			return err
		}
	}
}

// replace puts work in the place of dir, and any old dir in the place of work.
func replace(dir, work string) error {
	if _, err := os.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
		return durable.Rename(work, dir)
	}
	if err := unix.Renameat2(unix.AT_FDCWD, work, unix.AT_FDCWD, dir, unix.RENAME_EXCHANGE); err != nil {
		return fmt.Errorf("replace %s: %w; remove it and try again", dir, err)
	}
	return durable.Sync(filepath.Dir(dir))
}
