package guest

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// commandsTree is the parent of every command's tree.
const commandsTree tree = "/sys/fs/cgroup/commands"

// A tree is the cgroup of one command: all that it started, however detached.
type tree string

func (t tree) set(file, value string) error {
	fd, err := unix.Open(string(t)+"/"+file, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	_, err = unix.Write(fd, []byte(value))
	return err
}

// create makes the tree and bounds its processes and threads.
func (t tree) create(maxTasks int) error {
	if err := os.Mkdir(string(t), 0o755); err != nil && !os.IsExist(err) {
		return err
	}
	return t.set("pids.max", strconv.Itoa(maxTasks))
}

func (t tree) pids() []int {
	text, _ := os.ReadFile(string(t) + "/cgroup.procs")
	var pids []int
	for field := range strings.FieldsSeq(string(text)) {
		if pid, err := strconv.Atoi(field); err == nil && pid > 1 {
			pids = append(pids, pid)
		}
	}
	return pids
}

func (t tree) kill() {
	_ = t.set("cgroup.kill", "1")
}

// remove reports whether the tree is gone, which it is once it is empty.
func (t tree) remove() bool {
	err := unix.Rmdir(string(t))
	return err == nil || os.IsNotExist(err)
}
