package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// attachMu keeps our own threads from racing for one free device.
var attachMu sync.Mutex

// attach returns an open loop device over image. The kernel frees the device
// once it is neither open nor mounted, so a crash leaves none behind.
func attach(image *os.File, flags uint32) (*os.File, error) {
	attachMu.Lock()
	defer attachMu.Unlock()
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return nil, fmt.Errorf("%w; run: modprobe loop", err)
	}
	defer control.Close()
	config := unix.LoopConfig{Fd: uint32(image.Fd()), Size: blockSize}
	config.Info.Flags = flags | unix.LO_FLAGS_AUTOCLEAR
	for attempt := 0; ; attempt++ {
		n, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, fmt.Errorf("finding a free loop device: %w", err)
		}
		device, err := os.OpenFile(fmt.Sprintf("/dev/loop%d", n), os.O_RDWR, 0)
		if err == nil {
			if err = unix.IoctlLoopConfigure(int(device.Fd()), &config); err == nil {
				return device, nil
			}
			_ = device.Close()
		}
		switch {
		case errors.Is(err, unix.EINVAL) && config.Info.Flags&unix.LO_FLAGS_DIRECT_IO != 0:
			config.Info.Flags &^= unix.LO_FLAGS_DIRECT_IO
		case attempt < 200 && (errors.Is(err, unix.EBUSY) || errors.Is(err, unix.ENXIO)):
			time.Sleep(time.Millisecond) // Another program took it first.
		default:
			return nil, fmt.Errorf("attaching a loop device: %w", err)
		}
	}
}

// findLoop returns the open loop device that is attached to the image at path,
// or nil if there is none.
func findLoop(path string) *os.File {
	var image unix.Stat_t
	if unix.Stat(path, &image) != nil {
		return nil
	}
	attached, _ := filepath.Glob("/sys/block/loop*/loop")
	for _, dir := range attached {
		device, err := os.Open("/dev/" + filepath.Base(filepath.Dir(dir)))
		if err != nil {
			continue
		}
		if info, err := unix.IoctlLoopGetStatus64(int(device.Fd())); err == nil && info.Device == image.Dev && info.Inode == image.Ino {
			return device
		}
		_ = device.Close()
	}
	return nil
}

// lock opens the image for this caller alone. A loop device keeps the open
// file, and so the lock, for as long as anything has it mounted. That rules
// out two mounts of one image, however slowly the earlier one is torn down.
func lock(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	deadline := time.Now().Add(time.Minute)
	for pause := 200 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return f, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) || time.Now().After(deadline) {
			_ = f.Close()
			return nil, fmt.Errorf("disk %s is still mounted: %w", path, err)
		}
		time.Sleep(pause)
	}
}
