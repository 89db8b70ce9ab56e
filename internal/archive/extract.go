package archive

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// TempPrefix starts the name of a file that is not yet whole.
const TempPrefix = ".torpor-upload-"

// MaxEntries bounds one archive.
const MaxEntries = 1_000_000

// ExtractTar unpacks into dir, which must exist. The archive is not trusted:
// no entry or link reaches outside dir, and owners, set-id bits and special
// files are dropped. Each file is replaced whole or not at all.
func ExtractTar(r io.Reader, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	var dirs []directory
	tr := tar.NewReader(r)
	for count := 0; ; count++ {
		header, err := tr.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return fmt.Errorf("reading the tar archive: %w", err)
		}
		if count == MaxEntries {
			return fmt.Errorf("the archive has more than %d entries; split it", MaxEntries)
		}
		name := filepath.Clean(filepath.FromSlash(header.Name))
		if name == "." {
			continue
		}
		if !filepath.IsLocal(name) {
			return fmt.Errorf("the archive's entry %q lies outside the target directory", header.Name)
		}
		if header.Typeflag == tar.TypeDir {
			dirs = append(dirs, directory{name, header.FileInfo().Mode().Perm(), header.ModTime})
			err = root.MkdirAll(name, 0o755)
		} else {
			err = extractFile(root, name, header, tr)
		}
		if err != nil {
			return fmt.Errorf("unpacking %s: %w", name, err)
		}
	}
	// A directory's own mode and time come last: its contents would be barred
	// by the one and would change the other.
	for _, d := range slices.Backward(dirs) {
		if err := errors.Join(root.Chtimes(d.name, d.modified, d.modified), root.Chmod(d.name, d.mode)); err != nil {
			return err
		}
	}
	return nil
}

type directory struct {
	name     string
	mode     fs.FileMode
	modified time.Time
}

func extractFile(root *os.Root, name string, header *tar.Header, content io.Reader) (err error) {
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	temp := filepath.Join(filepath.Dir(name), fmt.Sprint(TempPrefix, rand.Uint64()))
	switch header.Typeflag {
	case tar.TypeSymlink:
		err = root.Symlink(header.Linkname, temp)
	case tar.TypeLink:
		err = root.Link(filepath.FromSlash(header.Linkname), temp)
		// Renaming onto another link to the same file leaves both names.
		defer root.Remove(temp) //nolint:errcheck // Usually gone.
	case tar.TypeReg, tar.TypeGNUSparse:
		err = writeFile(root, temp, header, content)
	default:
		return nil
	}
	if err == nil {
		err = root.Rename(temp, name)
	}
	if err != nil {
		_ = root.Remove(temp)
	}
	return err
}

func writeFile(root *os.Root, name string, header *tar.Header, content io.Reader) error {
	f, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	if err := errors.Join(err, f.Chmod(header.FileInfo().Mode().Perm()), f.Close()); err != nil {
		return err
	}
	return root.Chtimes(name, header.ModTime, header.ModTime)
}
