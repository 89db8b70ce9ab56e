// Package archive packs a directory into a stream and unpacks one, the same
// way in a guest and on a client.
package archive

import (
	"archive/tar"
	"archive/zip"
	"compress/flate"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"time"
)

// walk visits dir and all below it, parents first, by slash-separated relative
// name. It follows dir if that is a link, and no other. Files that vanish
// meanwhile are left out.
func walk(dir string, visit func(name, path string, info fs.FileInfo) error) error {
	root := dir + string(filepath.Separator)
	return filepath.WalkDir(root, func(file string, entry fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil {
			info, err = entry.Info()
		}
		if err == nil {
			name, _ := filepath.Rel(root, file)
			err = visit(filepath.ToSlash(name), file, info)
		}
		if errors.Is(err, fs.ErrNotExist) && file != root {
			return nil
		}
		return err
	})
}

// WriteTar packs the contents of dir, with modes, times and symbolic links.
// Sockets, FIFOs and devices are left out.
func WriteTar(w io.Writer, dir string) error {
	tw := tar.NewWriter(w)
	err := walk(dir, func(name, file string, info fs.FileInfo) (err error) {
		// The tar package would round the time, perhaps into the future.
		header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime().Truncate(time.Second)}
		switch {
		case name == ".":
			return nil
		case info.IsDir():
			header.Typeflag, header.Name = tar.TypeDir, name+"/"
		case info.Mode()&fs.ModeSymlink != 0:
			header.Typeflag = tar.TypeSymlink
			if header.Linkname, err = os.Readlink(file); err != nil {
				return err
			}
		case info.Mode().IsRegular():
			header.Typeflag, header.Size = tar.TypeReg, info.Size()
			return copyFile(file, info, func() (io.Writer, error) { return tw, tw.WriteHeader(header) })
		default:
			return nil
		}
		return tw.WriteHeader(header)
	})
	if err != nil {
		return err
	}
	return tw.Close()
}

// WriteZip packs dir under its own base name. Symbolic links and special files
// are left out.
func WriteZip(w io.Writer, dir string) error {
	zw := zip.NewWriter(w)
	// One quick compressor serves every entry: a new one costs a megabyte.
	deflater, err := flate.NewWriter(nil, flate.BestSpeed)
	if err != nil {
		return err
	}
	zw.RegisterCompressor(zip.Deflate, func(w io.Writer) (io.WriteCloser, error) {
		deflater.Reset(w)
		return deflater, nil
	})
	err = walk(dir, func(name, file string, info fs.FileInfo) error {
		header := &zip.FileHeader{Name: path.Join(filepath.Base(dir), name), Modified: info.ModTime()}
		header.SetMode(info.Mode())
		switch {
		case info.IsDir():
			header.Name += "/"
			_, err := zw.CreateHeader(header)
			return err
		case info.Mode().IsRegular():
			header.Method = zip.Deflate
			return copyFile(file, info, func() (io.Writer, error) { return zw.CreateHeader(header) })
		}
		return nil
	})
	if err != nil {
		return err
	}
	return zw.Close()
}

// copyFile opens the file before it begins the entry, so that one that has
// vanished leaves no half entry.
func copyFile(file string, info fs.FileInfo, begin func() (io.Writer, error)) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	w, err := begin()
	if err != nil {
		return err
	}
	if _, err = io.CopyN(w, f, info.Size()); errors.Is(err, io.EOF) {
		return fmt.Errorf("%s shrank while it was being read", file)
	}
	return err
}
