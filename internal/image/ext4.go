package image

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
)

// writeExt4 converts an archive that a filter has made safe.
func writeExt4(r io.Reader, dst *os.File) error {
	if err := dst.Truncate(0); err != nil {
		return err
	}
	if _, err := dst.Seek(0, io.SeekStart); err != nil {
		return err
	}
	if err := tar2ext4.ConvertTarToExt4(r, dst, tar2ext4.MaximumDiskSize(maxOverall)); err != nil {
		return err
	}
	return padInodeBitmaps(dst)
}

// padInodeBitmaps sets the bits past the last inode of each block group.
// tar2ext4 leaves them clear, which e2fsck counts as damage.
func padInodeBitmaps(f *os.File) error {
	// The layout that tar2ext4 always writes: descriptors start in block 1.
	const blockSize, descriptorSize, inodeBitmapField = 4096, 32, 4

	super, err := tar2ext4.ReadExt4SuperBlockReadSeeker(io.NewSectionReader(f, 0, blockSize))
	if err != nil {
		return err
	}
	used := int64(super.InodesPerGroup / 8)
	padding := bytes.Repeat([]byte{0xff}, int(blockSize-used))
	for group := range int64(super.InodesCount / super.InodesPerGroup) {
		var field [4]byte
		if _, err := f.ReadAt(field[:], blockSize+group*descriptorSize+inodeBitmapField); err != nil {
			return err
		}
		bitmap := int64(binary.LittleEndian.Uint32(field[:])) * blockSize
		if _, err := f.WriteAt(padding, bitmap+used); err != nil {
			return err
		}
	}
	return nil
}
