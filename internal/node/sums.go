package node

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/torpor-sandbox/torpor/internal/sparse"
)

// maxSums bounds what sums remembers. Forgetting costs only a read.
const maxSums = 8192

// sums remembers the checksums of mapped memory files, which many checkpoints may
// share and none changes. The zero value is ready.
type sums struct {
	mu    sync.Mutex
	known map[fileStamp]string
}

type fileStamp struct {
	inode          uint64
	size, modified int64
}

func stampOf(path string) (fileStamp, error) {
	info, err := os.Stat(path)
	if err != nil {
		return fileStamp{}, err
	}
	return fileStamp{info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano()}, nil
}

func (s *sums) remember(stamp fileStamp, sum string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.known == nil || len(s.known) >= maxSums {
		s.known = map[fileStamp]string{}
	}
	s.known[stamp] = sum
}

// of describes a mapped file, which it reads unless it has before.
func (s *sums) of(path string) (memoryPart, error) {
	stamp, err := stampOf(path)
	if err != nil {
		return memoryPart{}, err
	}
	s.mu.Lock()
	sum := s.known[stamp]
	s.mu.Unlock()
	if sum == "" {
		if sum, err = diskSum(path); err != nil {
			return memoryPart{}, err
		}
		s.remember(stamp, sum)
	}
	return memoryPart{Name: filepath.Base(path), Size: stamp.size, Sum: sum, Modified: stamp.modified}, nil
}

// check returns want if the file at path is sound. So that a restore need not read
// all memory, a mapped file passes unread while it has the time that it was sealed with.
func (s *sums) check(path string, want memoryPart, everyByte bool) (got memoryPart, err error) {
	if want.Sum == "" {
		return checksum(path)
	}
	stamp, err := stampOf(path)
	switch {
	case err != nil, stamp.size != want.Size:
	case everyByte:
		got = memoryPart{Name: want.Name, Size: stamp.size}
		got.Sum, err = diskSum(path)
	case stamp.modified == want.Modified:
		s.remember(stamp, want.Sum)
		return want, nil
	default:
		got, err = s.of(path)
	}
	got.Modified = want.Modified
	return got, err
}

// diskSum is the CRC-32C of the offsets and contents of an image's blocks that
// are not all zero, so it does not depend on which zeros are holes.
func diskSum(path string) (string, error) {
	const block = 4096
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	buffer := checksumBuffer.Get().(*[256 << 10]byte)
	defer checksumBuffer.Put(buffer)
	var zero [block]byte
	var sum uint32
	var offset [8]byte
	for extent, err := range sparse.Extents(f) {
		if err != nil {
			return "", err
		}
		end := (extent.Offset + extent.Length + block - 1) &^ (block - 1)
		for at := extent.Offset &^ (block - 1); at < end; {
			data := buffer[:min(end-at, int64(len(buffer)))]
			if _, err := f.ReadAt(data, at); err != nil {
				return "", err
			}
			for ; len(data) > 0; data, at = data[block:], at+block {
				if !bytes.Equal(data[:block], zero[:]) {
					binary.BigEndian.PutUint64(offset[:], uint64(at))
					sum = crc32.Update(crc32.Update(sum, castagnoli, offset[:]), castagnoli, data[:block])
				}
			}
		}
	}
	info, err := f.Stat()
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("crc32c:%d:%08x", info.Size(), sum), nil
}
