package microvm

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// The flags of an entry in /proc/PID/pagemap.
const (
	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageOfFile  = 1 << 61
)

// copyOwnPages writes to path those pages of a stopped process's private mapping
// that are its own and no longer its file's, and returns which they are.
func copyOwnPages(ctx context.Context, pid int, address, size int64, path string) (_ pageSet, err error) {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	dst, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, dst.Close()) }()
	pages, buffer, entries := newPageSet(size), make([]byte, window), make([]byte, window/pageSize*8)
	err = dst.Truncate(size)
	for base := int64(0); base < size && err == nil; base += window {
		if _, err := pagemap.ReadAt(entries, (address+base)/pageSize*8); err != nil {
			return nil, fmt.Errorf("finding the guest's pages: %w", err)
		}
		for i := range int64(window / pageSize) {
			if entry := binary.NativeEndian.Uint64(entries[8*i:]); entry&(pagePresent|pageSwapped) != 0 && entry&pageOfFile == 0 {
				pages.add(base + i*pageSize)
			}
		}
		err = errors.Join(ctx.Err(), pages.runs(base, func(from, to int64) error {
			piece := buffer[:to-from]
			local := []unix.Iovec{{Base: &piece[0], Len: uint64(len(piece))}}
			n, err := unix.ProcessVMReadv(pid, local, []unix.RemoteIovec{{Base: uintptr(address + from), Len: len(piece)}}, 0)
			if err != nil || n < len(piece) {
				return errors.Join(errors.New("cannot read the guest's memory"), err)
			}
			return writeSparse(dst, piece, from)
		}))
	}
	return pages, err
}
