package disk

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/sparse"
)

// superblock is ext4's, at byte 1024 of an image.
type superblock [1024]byte

func readSuperblock(image *os.File) (*superblock, error) {
	var sb superblock
	if _, err := image.ReadAt(sb[:], 1024); err != nil || binary.LittleEndian.Uint16(sb[0x38:]) != unix.EXT4_SUPER_MAGIC {
		return nil, fmt.Errorf("disk %s is damaged: it has no ext4 superblock", image.Name())
	}
	return &sb, nil
}

func (sb *superblock) hasErrors() bool {
	return binary.LittleEndian.Uint16(sb[0x3a:])&2 != 0
}

// journal returns the journal's place, from the superblock's copy of its extent
// tree. The pinned format gives it one extent.
func (sb *superblock) journal() (offset, length int64) {
	const firstExtent = 0x10c + 12
	extent := sb[firstExtent:]
	start := int64(binary.LittleEndian.Uint16(extent[6:]))<<32 | int64(binary.LittleEndian.Uint32(extent[8:]))
	return start * blockSize, int64(binary.LittleEndian.Uint16(extent[4:])) * blockSize
}

// spareJournal returns the part of an image that holds nothing: all of the
// journal but its first block, once that has been played out by an unmount or
// HoldWrites. For any other file it is empty.
func spareJournal(image *os.File) sparse.Extent {
	const needsRecovery = 4
	sb, err := readSuperblock(image)
	if err != nil || sb.hasErrors() || binary.LittleEndian.Uint32(sb[0x60:])&needsRecovery != 0 {
		return sparse.Extent{}
	}
	offset, length := sb.journal()
	// Only the journal itself can vouch for the superblock's word.
	var header [32]byte
	if _, err := image.ReadAt(header[:], offset); err != nil || binary.BigEndian.Uint32(header[:]) != 0xc03b3998 ||
		int64(binary.BigEndian.Uint32(header[16:]))*blockSize != length || binary.BigEndian.Uint32(header[28:]) != 0 {
		return sparse.Extent{}
	}
	return sparse.Extent{Offset: offset + blockSize, Length: length - blockSize}
}

// Clone makes dst a copy of the disk src, which must stand still. It does not sync.
func Clone(dst, src *os.File) error {
	if err := sparse.Reflink(dst, src); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return sparse.CopyExcept(dst, src, spareJournal(src))
}

// Rest waits until nothing has the disk at path mounted, and then gives the host
// back the space of its journal.
func Rest(path string) error {
	image, err := lock(path)
	if err != nil {
		return err
	}
	if spare := spareJournal(image); spare.Length > 0 && image.Sync() == nil {
		_ = unix.Fallocate(int(image.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, spare.Offset, spare.Length)
	}
	return image.Close()
}

// Prepare readies the disk at path for a guest that mounts it itself.
func Prepare(path string) error {
	image, err := lock(path)
	if err != nil {
		return err
	}
	return errors.Join(prepare(image), image.Close())
}

// prepare readies a locked image for mounting.
func prepare(image *os.File) error {
	sb, err := readSuperblock(image)
	if err != nil {
		return err
	}
	if sb.hasErrors() {
		// Exit codes below 4 mean that all was mended.
		out, err := Fsck(context.Background(), image.Name(), "-p")
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() >= 4 {
			return fmt.Errorf("disk %s is damaged: %s", image.Name(), bytes.TrimSpace(out))
		}
	}
	return reserveJournal(image, sb)
}

// Reserve is Prepare for a disk that must stay as its checkpoint knows it.
func Reserve(path string) error {
	image, err := lock(path)
	if err != nil {
		return err
	}
	defer image.Close()
	sb, err := readSuperblock(image)
	if err != nil {
		return err
	}
	return reserveJournal(image, sb)
}

// reserveJournal puts real blocks under the journal. Then a full host fails a
// guest's write with ENOSPC instead of making its whole file system read-only.
func reserveJournal(image *os.File, sb *superblock) error {
	offset, length := sb.journal()
	if size, err := image.Seek(0, io.SeekEnd); err != nil || offset < 0 || offset > size-length {
		return err // A guest's kernel may have written anything there.
	}
	if err := unix.Fallocate(int(image.Fd()), unix.FALLOC_FL_KEEP_SIZE, offset, length); errors.Is(err, unix.ENOSPC) {
		return fmt.Errorf("reserving the journal of %s: %w", image.Name(), err)
	}
	return nil
}
