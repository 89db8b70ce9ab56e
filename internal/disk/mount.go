package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/disk/ext4"
	"github.com/torpor-sandbox/torpor/internal/failpoint"
)

// Guest root's files are host root's, so the host honours none of their powers.
const mountFlags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOATIME

// Volume is a disk that the host has mounted.
type Volume struct{ *ext4.Volume }

// Sync makes all that was written durable on the host's disk.
func (v *Volume) Sync() error {
	if err := failpoint.Hit("sync"); err != nil {
		return fmt.Errorf("syncing the sandbox's disk: %w", err)
	}
	return v.Volume.Sync()
}

// Isolated runs fn on a thread with a mount namespace of its own, and throws
// the thread away. What fn mounts is seen only by the processes that it starts,
// and goes when they and our open files do. The host's table is never touched.
func Isolated(fn func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot be thrown away; holding it forces another.
			defer runtime.UnlockOSThread()
			done <- Isolated(fn)
			return
		}
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			done <- fmt.Errorf("making a mount namespace: %w", err)
			return
		}
		// As a slave it still lets go of what the host unmounts.
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
			done <- fmt.Errorf("detaching the mount namespace: %w", err)
			return
		}
		done <- fn()
	}()
	return <-done
}

func mount(source, dir, fstype string, flags uintptr, options string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := unix.Mount(source, dir, fstype, mountFlags|flags, options); err != nil {
		return fmt.Errorf("mounting %s (%s): %w", source, fstype, err)
	}
	return nil
}

// Base is a template's image, held mounted so that its sandboxes share one cache.
type Base struct {
	device string
	root   *os.File
}

// OpenBase mounts the image at path read-only, using dir as a mount point.
func OpenBase(path, dir string) (*Base, error) {
	image, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer image.Close()
	device, err := attach(image, unix.LO_FLAGS_READ_ONLY)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	b := &Base{device: device.Name()}
	err = Isolated(func() (err error) {
		if err = b.mount(dir); err == nil {
			b.root, err = os.Open(dir)
		}
		return err
	})
	return b, err
}

func (b *Base) mount(dir string) error {
	return mount(b.device, dir, "ext4", unix.MS_RDONLY, "")
}

// Close lets go of the image. Sandboxes that use it are not disturbed.
func (b *Base) Close() error { return b.root.Close() }

// Mount mounts the disk at path over base and returns the merged root, which
// lies under dir. Call it within Isolated. Only a disk that no guest kernel has
// written may be mounted by the host.
func Mount(path string, base *Base, dir string) (v *Volume, root string, err error) {
	image, err := lock(path)
	if err != nil {
		return nil, "", err
	}
	defer image.Close()
	if err := prepare(image); err != nil {
		return nil, "", err
	}
	// Direct I/O spares the host a second cached copy of every block.
	device, err := attach(image, unix.LO_FLAGS_DIRECT_IO)
	if err != nil {
		return nil, "", err
	}
	defer device.Close()
	if v, err = mountVolume(device, dir); err != nil {
		return nil, "", err
	}
	lower, root := filepath.Join(dir, "base"), filepath.Join(dir, "root")
	if err = base.mount(lower); err == nil {
		err = mount("overlay", root, "overlay", 0, v.Layers(lower))
	}
	if err != nil {
		return nil, "", errors.Join(err, v.Close())
	}
	return v, root, nil
}

// ErrNotMounted is Reopen's answer for a disk that is not in use.
var ErrNotMounted = errors.New("the disk is not mounted")

// Reopen takes hold of a disk that an earlier server mounted, and undoes
// whatever restraint that server died holding.
func Reopen(path, dir string) (v *Volume, err error) {
	device := findLoop(path)
	if device == nil {
		return nil, ErrNotMounted
	}
	defer device.Close()
	// Mounting a device again yields the file system that is already there.
	if err := Isolated(func() (err error) { v, err = mountVolume(device, dir); return err }); err != nil {
		return nil, err
	}
	_ = v.ReleaseWrites() // It fails if they were not held.
	_ = v.Squeeze(false)
	return v, nil
}

func mountVolume(device *os.File, dir string) (*Volume, error) {
	dir = filepath.Join(dir, "disk")
	err := mount(device.Name(), dir, "ext4", 0, ext4.Options)
	if err != nil {
		return nil, err
	}
	v, err := ext4.Open(dir, filepath.Base(device.Name()))
	return &Volume{v}, err
}
