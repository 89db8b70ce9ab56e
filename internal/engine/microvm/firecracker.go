package microvm

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/engine"
	"github.com/torpor-sandbox/torpor/internal/fault"
	"github.com/torpor-sandbox/torpor/internal/gateway"
	"github.com/torpor-sandbox/torpor/internal/kernel"
)

const jailerFile = "jailer"

// Firecracker is the monitor for production. It needs KVM.
type Firecracker struct {
	// Find returns the paths of the two programs. A build keeps copies, since a
	// checkpoint loads only in the version that wrote it.
	Find func() (firecracker, jailer string, err error)
}

func (Firecracker) name() string { return FirecrackerName }

func (Firecracker) features() engine.Features { return engine.Features{MaxVCPU: 32, OverheadMiB: 96} }

func (f Firecracker) addTo(_ context.Context, dir string) error {
	firecracker, jailer, err := f.Find()
	if err != nil {
		return fault.New(fault.BadRequest, "%v", err)
	}
	return errors.Join(linkTo(dir, FirecrackerName, firecracker), linkTo(dir, jailerFile, jailer))
}

// spawn runs the jailer, which moves into the jail, makes its devices, takes the
// monitor's user and becomes Firecracker. That installs its own seccomp filters.
func (Firecracker) spawn(m *machine, j *jail) error {
	disk, err := os.Stat(m.spec.Disk)
	if err = errors.Join(err, checkKVM()); err != nil {
		return err
	}
	user := strconv.Itoa(m.User)
	cmd := exec.Command(filepath.Join(m.spec.Build, jailerFile),
		"--id", jailID, "--exec-file", filepath.Join(m.spec.Build, FirecrackerName), "--chroot-base-dir", j.base, "--uid", user, "--gid", user,
		"--resource-limit", fmt.Sprint("fsize=", max(disk.Size(), m.memory(), maxState)), "--resource-limit", "no-file=512",
		"--", "--api-sock", inSocket, "--level", "Error")
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	return m.exec(cmd)
}

// object is a JSON object of Firecracker's API or QEMU's.
type object = map[string]any

type request struct {
	method, path string
	body         object
}

func (f Firecracker) boot(ctx context.Context, m *machine) error {
	drive := func(id, path string, readOnly bool) request {
		// The default cache would drop the guest's flushes.
		return request{"PUT", "/drives/" + id, object{
			"drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": readOnly, "cache_type": "Writeback",
		}}
	}
	return f.call(ctx, m,
		request{"PUT", "/machine-config", object{"vcpu_count": m.VCPU, "mem_size_mib": m.MemoryMiB, "track_dirty_pages": true}},
		request{"PUT", "/boot-source", object{
			"kernel_image_path": inBuild + "/" + kernel.Image, "initrd_path": inBuild + "/" + kernel.Initramfs,
			"boot_args": commandLine(m, "reboot=k", "i8042.noaux", "i8042.nomux", "i8042.dumbkbd", "swiotlb=noforce"),
		}},
		drive("system", inBuild+"/"+kernel.System, true), drive("image", inImage, true), drive("disk", inDisk, false),
		request{"PUT", "/network-interfaces/eth0", object{"iface_id": "eth0", "host_dev_name": gateway.TapName, "guest_mac": gateway.GuestMAC.String()}},
		request{"PUT", "/balloon", object{"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true}},
		request{"PUT", "/actions", object{"action_type": "InstanceStart"}},
	)
}

func (f Firecracker) load(ctx context.Context, m *machine) error {
	return f.call(ctx, m, request{"PUT", "/snapshot/load", object{
		"snapshot_path": inScratch + "/" + stateFile, "track_dirty_pages": true,
		"mem_backend": object{"backend_type": "File", "backend_path": inScratch + "/" + flatFile},
	}})
}

func (f Firecracker) setPaused(ctx context.Context, m *machine, paused bool) error {
	state := "Resumed"
	if paused {
		state = "Paused"
	}
	return f.call(ctx, m, request{"PATCH", "/vm", object{"state": state}})
}

// save takes a diff, which holds the pages written since the last one, or since
// the boot or the load.
func (f Firecracker) save(ctx context.Context, m *machine, state, layer string, whole bool) (saved, error) {
	kind, keep := "Diff", len(m.Chain)
	if whole || (keep > 0 && !m.exactHoles()) {
		kind, keep = "Full", 0
	}
	return saved{keep: keep}, f.call(ctx, m, request{"PUT", "/snapshot/create", object{
		"snapshot_type": kind, "snapshot_path": inScratch + "/" + state, "mem_file_path": inScratch + "/" + layer,
	}})
}

// holesByDir remembers the answers of probeHoles that were yes.
var holesByDir sync.Map

func (m *machine) exactHoles() bool {
	dir := filepath.Dir(m.spec.Scratch)
	_, exact := holesByDir.Load(dir)
	if exact = exact || probeHoles(m.spec.Scratch); exact {
		holesByDir.Store(dir, true)
	}
	return exact
}

// probeHoles reports whether a file in dir tells, page by page, what was written
// to it. A diff says so in no other way, and ZFS, for one, keeps holes by the record.
func probeHoles(dir string) bool {
	f, err := os.CreateTemp(dir, "holes")
	if err != nil {
		return false
	}
	defer os.Remove(f.Name())
	defer f.Close()
	const written = 5 * pageSize
	if _, err := f.WriteAt(zeros[:pageSize], written); errors.Join(err, f.Truncate(window), f.Sync()) != nil {
		return false
	}
	want := newPageSet(window)
	want.add(written)
	got, _ := dataPages(f, window)
	return bytes.Equal(got, want)
}

// call makes requests of the API in turn, until one fails.
func (Firecracker) call(ctx context.Context, m *machine, requests ...request) error {
	conn, err := m.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	replies := bufio.NewReader(io.LimitReader(conn, maxReplies))
	for _, r := range requests {
		body, err := json.Marshal(r.body)
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintf(conn, "%s %s HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", r.method, r.path, len(body), body); err != nil {
			return fmt.Errorf("%s: %w", r.path, err)
		}
		if err := readReply(replies); err != nil {
			return fmt.Errorf("%s: %w", r.path, err)
		}
	}
	return nil
}

// maxReplies bounds what is read from a monitor on one connection.
const maxReplies = 1 << 20

func readReply(r *bufio.Reader) error {
	resp, err := http.ReadResponse(r, nil)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusNoContent {
		return nil
	}
	var refusal struct {
		Message string `json:"fault_message"`
	}
	_ = json.NewDecoder(resp.Body).Decode(&refusal)
	return monitorError(refusal.Message)
}

// monitorError keeps a full disk recognisable.
func monitorError(message string) error {
	if strings.Contains(strings.ToLower(message), unix.ENOSPC.Error()) {
		return unix.ENOSPC
	}
	return fmt.Errorf("%.500s", message)
}
