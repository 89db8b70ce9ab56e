package local

import (
	"os"

	"golang.org/x/sys/unix"
)

// hold locks f until it is closed. Unlike flock's, this lock can be taken only
// by someone who may write the file, so no other user can fake a live server.
func hold(f *os.File) error {
	return unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
}

// held reports whether someone holds f.
func held(f *os.File) bool {
	probe := unix.Flock_t{Type: unix.F_RDLCK}
	return unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &probe) == nil && probe.Type == unix.F_WRLCK
}
