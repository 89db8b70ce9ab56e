// Package ext4 is a sandbox's disk as mounted by whichever kernel runs it: the
// host's for gVisor, or a microVM's own.
package ext4

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// BlockSize is that of every disk.
const BlockSize = 4096

// The directories at the top of a disk. Docker's cannot sit on an overlay, so
// it has a place beside the upper layer.
const (
	UpperDir  = "upper"
	WorkDir   = "work"
	DockerDir = "docker"
)

const (
	// Options are a disk's. Discards hand freed blocks back to the host.
	// Initialising inode tables would fill the holes that keep the image small.
	Options = "discard,noinit_itable,no_prefetch_block_bitmaps,errors=remount-ro"
	// OverlayOptions pin the format of the upper layer.
	OverlayOptions = "redirect_dir=on,index=off,metacopy=off,xino=off"
)

// Volume is a mounted disk. It stays mounted at least until Close.
type Volume struct {
	root *os.File
	// name is the device's, as in "loop3".
	name string
}

// Open takes hold of the file system that is mounted on dir from the device of that name.
func Open(dir, name string) (*Volume, error) {
	root, err := os.Open(dir)
	return &Volume{root: root, name: name}, err
}

// Layers returns the options of an overlay that has the disk as its upper layer.
func (v *Volume) Layers(lower string) string {
	return fmt.Sprintf("lowerdir=%s,upperdir=%s/%s,workdir=%[2]s/%[4]s,", lower, v.root.Name(), UpperDir, WorkDir) + OverlayOptions
}

// Close lets go of the file system.
func (v *Volume) Close() error { return v.root.Close() }

func (v *Volume) control(what string, fn func(fd int) error) error {
	raw, err := v.root.SyscallConn()
	if err == nil {
		var fnErr error
		if err = raw.Control(func(fd uintptr) { fnErr = fn(int(fd)) }); err == nil {
			err = fnErr
		}
	}
	if err != nil {
		return fmt.Errorf("%s the sandbox's disk: %w", what, err)
	}
	return nil
}

// Sync makes all that was written durable on the host's disk.
func (v *Volume) Sync() error {
	return v.control("syncing", unix.Syncfs)
}

// FIFREEZE and FITHAW, from linux/fs.h.
const (
	ioctlFreeze = 0xc0045877
	ioctlThaw   = 0xc0045878
)

// HoldWrites syncs the disk and makes every writer wait, so that its image
// stands still while the guest runs.
func (v *Volume) HoldWrites() error {
	return v.control("holding writes to", func(fd int) error { return unix.IoctlSetInt(fd, ioctlFreeze, 0) })
}

// ReleaseWrites undoes HoldWrites.
func (v *Volume) ReleaseWrites() error {
	return v.control("releasing writes to", func(fd int) error { return unix.IoctlSetInt(fd, ioctlThaw, 0) })
}

// ordinaryReserve is what ext4 sets aside by itself on a disk of 1 GiB or more.
const ordinaryReserve = 4096

// Squeeze makes the disk look full, or undoes that. A squeezed guest runs on,
// and is refused new blocks with ENOSPC before its writes are accepted, instead
// of losing them when a full host cannot store them.
func (v *Volume) Squeeze(on bool) error {
	return v.control("limiting", func(fd int) error {
		reserve := uint64(ordinaryReserve)
		if on {
			var fs unix.Statfs_t
			if err := unix.Fstatfs(fd, &fs); err != nil {
				return err
			}
			reserve = fs.Blocks
		}
		return os.WriteFile("/sys/fs/ext4/"+v.name+"/reserved_clusters", strconv.AppendUint(nil, reserve, 10), 0)
	})
}

// Broken reports whether the file system has stopped taking writes after an error.
func (v *Volume) Broken() bool {
	err := v.control("touching", func(fd int) error { return unix.Fchmod(fd, 0o755) })
	return errors.Is(err, unix.EROFS) || errors.Is(err, unix.EIO)
}

// Unflushed returns the bytes that the guest has written and that have no
// place on the host's disk yet.
func (v *Volume) Unflushed() int64 {
	text, _ := os.ReadFile("/sys/fs/ext4/" + v.name + "/delayed_allocation_blocks")
	blocks, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return blocks * BlockSize
}
