package guest

import (
	"bytes"
	"crypto/sha256"
	"io"
	"os"
	"path"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

// mounts hold no files of the sandbox's.
var mounts = []string{"/proc", "/sys", "/dev", "/.torpor"}

func torporsOwn(file string) bool {
	return slices.Contains(mounts, file) || file == "/etc/hostname" || file == hostRoots
}

// maxShared is far above any real hosts file or bundle of roots.
const maxShared = 16 << 20

// usersPart returns a file that Torpor adds to, without the additions. For any
// other file ok is false.
func usersPart(file string) (content []byte, ok bool) {
	if file != "/etc/hosts" && file != systemRoots {
		return nil, false
	}
	whole, ok := readSmall(file)
	if file == systemRoots {
		added, _ := readSmall(hostRoots)
		for _, root := range bytes.SplitAfter(added, []byte("-----END CERTIFICATE-----\n")) {
			whole = bytes.Replace(whole, root, nil, 1)
		}
		return whole, ok
	}
	for line := range bytes.Lines(whole) {
		if !bytes.HasPrefix(line, []byte("127.0.1.1\tsb-")) {
			content = append(content, line...)
		}
	}
	return content, ok
}

func readSmall(file string) ([]byte, bool) {
	if info, err := os.Lstat(file); err != nil || !info.Mode().IsRegular() || info.Size() > maxShared {
		return nil, false
	}
	content, err := os.ReadFile(file)
	return content, err == nil
}

// A scanner remembers the names of the directory that it is paging through.
type scanner struct {
	mu    sync.Mutex
	dir   string
	names []string
}

func (s *scanner) scan(args agentrpc.ScanArgs) (result agentrpc.ScanResult, err error) {
	dir := string(args.Dir)
	defer func() { err = fileError("list", dir, err) }()
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return result, err
	}
	defer f.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(args.After) == 0 || s.dir != dir {
		s.dir = ""
		if s.names, err = f.Readdirnames(0); err != nil {
			return result, err
		}
		s.dir = dir
		slices.Sort(s.names)
	}
	first, found := slices.BinarySearch(s.names, string(args.After))
	if found {
		first++
	}
	for _, name := range s.names[first:] {
		if result.More = len(result.Entries) == agentrpc.MaxScan; result.More {
			break
		}
		if file := path.Join(dir, name); !torporsOwn(file) {
			entry, err := entryAt(int(f.Fd()), name, file)
			if err != nil {
				return result, err
			}
			result.Entries = append(result.Entries, entry)
		}
	}
	return result, nil
}

func entryAt(dir int, name, file string) (agentrpc.Entry, error) {
	var st unix.Stat_t
	if err := unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return agentrpc.Entry{}, err
	}
	entry := agentrpc.Entry{
		Name: []byte(name), Mode: st.Mode, UID: st.Uid, GID: st.Gid,
		Modified: [2]int64{st.Mtim.Sec, st.Mtim.Nsec}, Changed: [2]int64{st.Ctim.Sec, st.Ctim.Nsec},
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		if entry.Size = st.Size; st.Nlink > 1 {
			entry.Inode = st.Ino
		}
		if content, ok := usersPart(file); ok {
			entry.Size, entry.Inode = int64(len(content)), 0
		}
	case unix.S_IFLNK:
		var target [unix.PathMax]byte
		n, err := unix.Readlinkat(dir, name, target[:])
		if err != nil {
			return entry, err
		}
		entry.Target = bytes.Clone(target[:n])
	}
	return entry, nil
}

func copyPiece(w io.Writer, piece agentrpc.Piece, buffer []byte) error {
	file := string(piece.Path)
	var source io.ReaderAt
	if content, ok := usersPart(file); ok {
		source = bytes.NewReader(content)
	} else {
		f, err := os.OpenFile(file, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
		if err != nil {
			return fileError("read", file, err)
		}
		defer f.Close()
		source = f
	}
	n, err := io.CopyBuffer(w, io.NewSectionReader(source, piece.Offset, piece.Len), buffer)
	if err == nil && n != piece.Len {
		err = io.ErrUnexpectedEOF
	}
	return fileError("read", file, err)
}

var copyBuffers = sync.Pool{New: func() any { return new([256 << 10]byte) }}

func sumPieces(pieces agentrpc.Pieces, _ []byte) (_ agentrpc.None, sums []byte, _ error) {
	buffer := copyBuffers.Get().(*[256 << 10]byte)
	defer copyBuffers.Put(buffer)
	for _, piece := range pieces {
		sum := sha256.New()
		if err := copyPiece(sum, piece, buffer[:]); err != nil {
			return agentrpc.None{}, nil, err
		}
		sums = sum.Sum(sums)
	}
	return agentrpc.None{}, sums, nil
}

func readPieces(pieces agentrpc.Pieces, _ []byte) (agentrpc.None, []byte, error) {
	var total int64
	for _, piece := range pieces {
		if total += piece.Len; piece.Len < 0 || total < 0 || total > agentrpc.MaxData {
			return agentrpc.None{}, nil, fault.New(fault.TooLarge, "one read takes at most %d bytes", agentrpc.MaxData)
		}
	}
	data := bytes.NewBuffer(make([]byte, 0, total+bytes.MinRead))
	for _, piece := range pieces {
		if err := copyPiece(data, piece, nil); err != nil {
			return agentrpc.None{}, nil, err
		}
	}
	return agentrpc.None{}, data.Bytes(), nil
}
