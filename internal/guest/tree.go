package guest

import (
	"fmt"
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

func (t tree) unlimited() bool {
	text, _ := os.ReadFile(string(t) + "/memory.max")
	return string(text) == "max\n"
}

// oomKilled reports whether the guest's kernel has killed in the tree for memory.
func (t tree) oomKilled() bool {
	text, _ := os.ReadFile(string(t) + "/memory.events")
	_, count, ok := strings.Cut(string(text), "\noom_kill ")
	return ok && !strings.HasPrefix(count, "0")
}

// wedged reports whether files in memory, which no kill frees, have left the tree
// too little for a command to start.
func (t tree) wedged() bool {
	var limit, files int64
	text, _ := os.ReadFile(string(t) + "/memory.max")
	_, err := fmt.Sscan(string(text), &limit)
	text, _ = os.ReadFile(string(t) + "/memory.stat")
	_, rest, _ := strings.Cut(string(text), "\nshmem ")
	_, _ = fmt.Sscan(rest, &files)
	return err == nil && limit-files < 8<<20
}

func (t tree) kill() {
	_ = t.set("cgroup.kill", "1")
}

// remove reports whether the tree is gone, which it is once it is empty.
func (t tree) remove() bool {
	err := unix.Rmdir(string(t))
	return err == nil || os.IsNotExist(err)
}
