// Package sparse reads, copies and measures files that are mostly holes.
package sparse

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/durable"
)

// stride is how much Copy moves before it starts writing that part back.
const stride = 8 << 20

// Extent is a range of a file that is not a hole. It may still hold zeros.
type Extent struct{ Offset, Length int64 }

// Extents yields the data ranges of f in order. It moves f's offset. A file
// system that does not track holes reports one range.
func Extents(f *os.File) iter.Seq2[Extent, error] {
	return func(yield func(Extent, error) bool) {
		for end := int64(0); ; {
			start, err := f.Seek(end, unix.SEEK_DATA)
			if err == nil {
				end, err = f.Seek(start, unix.SEEK_HOLE)
			}
			if errors.Is(err, unix.ENXIO) {
				return
			}
			if err != nil {
				yield(Extent{}, err)
				return
			}
			if end > start && !yield(Extent{start, end - start}, nil) {
				return
			}
		}
	}
}

// Reflink replaces the content of dst with that of src by sharing its blocks.
// The error matches errors.ErrUnsupported if the file system cannot, or the
// two files are on different ones; dst is then empty.
func Reflink(dst, src *os.File) error {
	if _, err := empty(dst, src); err != nil {
		return err
	}
	for {
		if err := unix.IoctlFileClone(int(dst.Fd()), int(src.Fd())); !errors.Is(err, unix.EINTR) {
			return reflinkError(dst, err)
		}
	}
}

func reflinkError(dst *os.File, err error) error {
	if err == nil {
		return nil
	}
	if refused(err) {
		err = fmt.Errorf("%w: %w", errors.ErrUnsupported, err)
	}
	return &fs.PathError{Op: "reflink", Path: dst.Name(), Err: err}
}

// refused reports whether the kernel declined a shortcut, as opposed to
// failing at it.
func refused(err error) bool {
	return errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EXDEV) ||
		errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOTTY)
}

// empty drops the content of dst, unless it is src, and returns the size of src.
func empty(dst, src *os.File) (int64, error) {
	s, err := src.Stat()
	if err != nil {
		return 0, err
	}
	d, err := dst.Stat()
	if err != nil {
		return 0, err
	}
	if os.SameFile(s, d) {
		return 0, fmt.Errorf("copy %s: %s is the same file", src.Name(), dst.Name())
	}
	if d.Size() > 0 {
		err = dst.Truncate(0)
	}
	return s.Size(), err
}

// Copy replaces the content of dst with that of src, keeping its holes. It
// starts writeback as it goes, so that a later sync is short, but does not sync.
func Copy(dst, src *os.File) error { return CopyExcept(dst, src, Extent{}) }

// CopyExcept is Copy, but leaves a hole in place of skip.
func CopyExcept(dst, src *os.File, skip Extent) error {
	size, err := empty(dst, src)
	if err != nil {
		return err
	}
	if err := dst.Truncate(size); err != nil {
		return err
	}
	c := copier{dst: dst, src: src}
	var flushed, dirty int64
	for e, err := range Extents(src) {
		if err != nil {
			return err
		}
		for at, end := e.Offset, e.Offset+e.Length; at < end; {
			stop := end
			if at < skip.Offset {
				stop = min(end, skip.Offset)
			} else if at < skip.Offset+skip.Length {
				at = skip.Offset + skip.Length
				continue
			}
			n, err := c.copy(at, min(stop-at, stride))
			if err != nil {
				return fmt.Errorf("copy %s to %s: %w", src.Name(), dst.Name(), err)
			}
			at += n
			if dirty += n; dirty >= stride {
				startWriteback(dst, flushed, at-flushed)
				flushed, dirty = at, 0
			}
		}
	}
	startWriteback(dst, flushed, 0)
	return nil
}

// startWriteback is only a hint: the caller's sync reports any failure. A zero
// length means to the end of the file.
func startWriteback(f *os.File, offset, length int64) {
	_ = unix.SyncFileRange(int(f.Fd()), offset, length, unix.SYNC_FILE_RANGE_WRITE)
}

type copier struct {
	dst, src *os.File
	buf      []byte // nil while the kernel does the copying
}

// copy moves between 1 and n bytes at the same offset in both files.
func (c *copier) copy(at, n int64) (int64, error) {
	for c.buf == nil {
		in, out := at, at
		done, err := unix.CopyFileRange(int(c.src.Fd()), &in, int(c.dst.Fd()), &out, int(n), 0)
		switch {
		case errors.Is(err, unix.EINTR):
		case err == nil && done > 0:
			return int64(done), nil
		case err == nil || refused(err) || errors.Is(err, unix.EPERM): // EPERM is a seccomp filter's answer
			c.buf = make([]byte, 1<<20)
		default:
			return 0, err
		}
	}
	buf := c.buf[:min(n, int64(len(c.buf)))]
	if _, err := c.src.ReadAt(buf, at); errors.Is(err, io.EOF) {
		return 0, io.ErrUnexpectedEOF
	} else if err != nil {
		return 0, err
	}
	done, err := c.dst.WriteAt(buf, at)
	return int64(done), err
}

// Clone is Reflink where the file system allows, and Copy elsewhere.
func Clone(dst, src *os.File) error {
	if err := Reflink(dst, src); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return Copy(dst, src)
}

// CanReflink reports whether files in dir can share blocks, by trying it.
func CanReflink(dir string) bool {
	var files [2]*os.File
	for i := range files {
		f, err := os.CreateTemp(dir, durable.TempPrefix)
		if err != nil {
			return false
		}
		defer f.Close()
		_ = os.Remove(f.Name())
		files[i] = f
	}
	_, err := files[0].Write(make([]byte, 4096))
	return err == nil && Reflink(files[1], files[0]) == nil
}

// Allocated returns the bytes on disk of a file or a directory tree. It counts
// a file with several hard links once, and blocks shared by reflink for each
// file. It follows no symbolic link, stays on one file system, and passes over
// files that vanish meanwhile.
func Allocated(path string) (int64, error) {
	var total int64
	var device uint64
	linked := map[uint64]bool{}
	err := filepath.WalkDir(path, func(name string, d fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil {
			info, err = d.Info()
		}
		if errors.Is(err, fs.ErrNotExist) && name != path {
			return nil
		} else if err != nil {
			return err
		}
		st := info.Sys().(*syscall.Stat_t)
		if name == path {
			device = st.Dev
		}
		if d.IsDir() && st.Dev != device {
			return fs.SkipDir
		}
		if !d.IsDir() && st.Nlink > 1 {
			if linked[st.Ino] {
				return nil
			}
			linked[st.Ino] = true
		}
		total += st.Blocks * 512
		return nil
	})
	return total, err
}
