package disk

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// fsckUser is below the range from which monitors get theirs, and no account's.
const fsckUser = 1_899_999_999

// Fsck runs e2fsck on the image at path, and returns the start of its output. A
// guest's kernel may have written the image, so e2fsck runs with no privilege
// and no network, and sees no other process.
func Fsck(ctx context.Context, path string, args ...string) ([]byte, error) {
	const inherited = "/proc/self/fd/3"
	image, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer image.Close()
	if err := image.Chown(fsckUser, fsckUser); err != nil {
		return nil, err
	}
	var out head
	cmd := exec.CommandContext(ctx, Tool("e2fsck"), append(args, inherited)...)
	cmd.Env, cmd.Dir = []string{"LC_ALL=C", "E2FSCK_CONFIG=/dev/null"}, "/"
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = &out, &out, []*os.File{image}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Credential: &syscall.Credential{Uid: fsckUser, Gid: fsckUser},
		Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWPID | syscall.CLONE_NEWIPC,
	}
	err = cmd.Run()
	return bytes.ReplaceAll(out.text, []byte(inherited), []byte(filepath.Base(path))), err
}

// head keeps the start of what is written to it.
type head struct{ text []byte }

func (h *head) Write(p []byte) (int, error) {
	h.text = append(h.text, p[:min(len(p), 4096-len(h.text))]...)
	return len(p), nil
}
