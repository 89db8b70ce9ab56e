package disk

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"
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

// prepare readies a locked image for mounting.
func prepare(image *os.File) error {
	sb, err := readSuperblock(image)
	if err != nil {
		return err
	}
	if sb.hasErrors() {
		// Exit codes below 4 mean that all was mended.
		out, err := exec.Command(Tool("e2fsck"), "-p", image.Name()).CombinedOutput()
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() >= 4 {
			return fmt.Errorf("disk %s is damaged: %s", image.Name(), bytes.TrimSpace(out))
		}
	}
	// With real blocks under the journal, a full host fails a guest's write
	// with ENOSPC instead of making its whole file system read-only.
	offset, length := sb.journal()
	if err := unix.Fallocate(int(image.Fd()), unix.FALLOC_FL_KEEP_SIZE, offset, length); errors.Is(err, unix.ENOSPC) {
		return fmt.Errorf("reserving the journal of %s: %w", image.Name(), err)
	}
	return nil
}
