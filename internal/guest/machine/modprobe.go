package machine

import (
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/kmod"
)

// Modprobe loads the modules that args name, for the kernel or for a user.
func Modprobe(args []string) error {
	var system unix.Utsname
	if err := unix.Uname(&system); err != nil {
		return err
	}
	dir := "/usr/lib/modules/" + unix.ByteSliceToString(system.Release[:])
	index, err := kmod.Open(os.DirFS(dir))
	if err != nil {
		return err
	}
	for _, arg := range args {
		switch {
		case strings.Contains(arg, "=") || (strings.HasPrefix(arg, "-") && strings.Trim(arg, "-qvab") != ""):
			return errors.New("this modprobe only loads modules by name; for more, run: apt-get install kmod")
		case !strings.HasPrefix(arg, "-"):
			err = errors.Join(err, index.Probe(dir, arg))
		}
	}
	return err
}
