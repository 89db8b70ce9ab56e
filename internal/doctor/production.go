package doctor

import (
	"cmp"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

const vulnerabilitiesDir = "/sys/devices/system/cpu/vulnerabilities"

// production holds the host to Firecracker's guide, docs/prod-host-setup.md.
// trusted are the paths that the jailer is given.
func (h host) production(trusted ...string) []Finding {
	findings := []Finding{h.jailPaths(trusted), h.smt(), h.ksm(), h.swap(), h.sideChannels(), h.microcode(), h.ecc(), h.console()}
	// Until the module is loaded, its settings cannot be known.
	if h.has("/sys/module/kvm/parameters") {
		findings = append(findings, h.timers(), h.vmCreation())
	}
	return findings
}

func (h host) jailPaths(trusted []string) Finding {
	var open []string
	for _, start := range trusted {
		for p := start; ; p = path.Dir(p) {
			if h.othersMayChange(p, p != start) && !slices.Contains(open, p) {
				open = append(open, p)
			}
			if p == path.Dir(p) {
				break
			}
		}
	}
	if len(open) == 0 {
		return fine("jail paths", "only root can change Firecracker, its jailer and the data directory")
	}
	return Finding{"jail paths", Note, "the jailer trusts what users other than root can change: " + strings.Join(open, ", "),
		"keep Firecracker and --data under directories that root owns and alone can write to"}
}

func (h host) othersMayChange(p string, parent bool) bool {
	info, err := fs.Stat(h.root, relative(p))
	if err != nil {
		return false
	}
	owner, ok := info.Sys().(*syscall.Stat_t)
	if !ok || owner.Uid != 0 {
		return true
	}
	// In a sticky directory, nobody can replace what root owns.
	if parent && info.Mode()&fs.ModeSticky != 0 {
		return false
	}
	return info.Mode()&0o002 != 0 || (info.Mode()&0o020 != 0 && owner.Gid != 0)
}

func (h host) smt() Finding {
	if h.read("/sys/devices/system/cpu/smt/active") != "1" {
		return fine("smt", "off")
	}
	return Finding{"smt", Note, "on, so sandboxes that share a core may spy on each other",
		"if they do not trust each other, run: echo off >/sys/devices/system/cpu/smt/control, and boot with nosmt"}
}

func (h host) ksm() Finding {
	const cure = "run: echo 2 >/sys/kernel/mm/ksm/run, and disable any ksm or ksmtuned service"
	if h.read("/sys/kernel/mm/ksm/run") == "1" {
		return Finding{"ksm", Note, "on, and merged pages can tell one sandbox what another has in memory", cure}
	}
	if merged, _ := strconv.Atoi(h.read("/sys/kernel/mm/ksm/pages_shared")); merged > 0 {
		return Finding{"ksm", Note, "stopped, but the pages that it merged still are", cure}
	}
	return fine("ksm", "off")
}

func (h host) swap() Finding {
	var plain []string
	detail := "none"
	for _, row := range h.rows("/proc/swaps", 2) {
		switch name := row[0]; {
		case name == "Filename":
		case row[1] == "partition" && h.leavesNoTrace(path.Base(name), 0):
			detail = "encrypted or in memory"
		default:
			plain = append(plain, name)
		}
	}
	if len(plain) == 0 {
		return fine("swap", detail)
	}
	return Finding{"swap", Note, "guests' memory may be left on " + strings.Join(plain, ", "),
		"unless that is on an encrypted disk, run: swapoff -a, and remove it from /etc/fstab"}
}

// leavesNoTrace reports whether what is written to a block device reaches no disk in the clear.
func (h host) leavesNoTrace(device string, depth int) bool {
	const maxDepth = 8
	dir := "/sys/block/" + device
	if strings.HasPrefix(device, "zram") {
		return cmp.Or(h.read(dir+"/backing_dev"), "none") == "none"
	}
	if uuid := h.read(dir + "/dm/uuid"); strings.HasPrefix(uuid, "CRYPT-LUKS") || strings.HasPrefix(uuid, "CRYPT-PLAIN") {
		return true
	}
	below, _ := fs.ReadDir(h.root, relative(dir+"/slaves"))
	return len(below) > 0 && depth < maxDepth &&
		!slices.ContainsFunc(below, func(d fs.DirEntry) bool { return !h.leavesNoTrace(d.Name(), depth+1) })
}

// vulnerabilities returns the names of those whose status has a word, in any case.
func (h host) vulnerabilities(word string) (names []string) {
	entries, _ := fs.ReadDir(h.root, relative(vulnerabilitiesDir))
	for _, e := range entries {
		if strings.Contains(strings.ToLower(h.read(vulnerabilitiesDir+"/"+e.Name())), word) {
			names = append(names, e.Name())
		}
	}
	return names
}

func (h host) sideChannels() Finding {
	const check, details = "side channels", "; the details are in " + vulnerabilitiesDir
	open, unknown := h.vulnerabilities("vulnerable"), h.vulnerabilities("unknown")
	switch {
	case h.bootedWith("mitigations=off"):
		return Finding{check, Note, "the kernel's mitigations are turned off", "remove mitigations=off from the kernel's command line"}
	case len(open) > 0:
		return Finding{check, Note, "not fully mitigated: " + strings.Join(open, ", "), "update the kernel and microcode, and turn SMT off" + details}
	case len(unknown) > 0:
		return Finding{check, Note, "the kernel cannot tell about: " + strings.Join(unknown, ", "), "in a VM, ask who runs its hypervisor" + details}
	case !h.has(vulnerabilitiesDir):
		return Finding{check, Note, "the kernel reports nothing on them", "mount /sys, or use a distribution's kernel"}
	}
	return fine(check, "the kernel mitigates all that it knows of")
}

func (h host) microcode() Finding {
	const cure = "update the firmware, or install intel-microcode or amd64-microcode and reboot; in a VM, its provider must"
	revision := "revision " + cmp.Or(strings.Join(h.cpu("microcode"), " "), "unknown")
	if lacking := h.vulnerabilities("no microcode"); len(lacking) > 0 {
		return Finding{"microcode", Note, revision + " lacks the fix for: " + strings.Join(lacking, ", "), cure}
	}
	if strings.HasPrefix(h.read(vulnerabilitiesDir+"/old_microcode"), "Vulnerable") {
		return Finding{"microcode", Note, revision + " is out of date", cure}
	}
	return fine("microcode", revision+"; the kernel asks for no newer one")
}

func (h host) ecc() Finding {
	modes, _ := fs.Glob(h.root, "sys/devices/system/edac/mc/mc*/*/dimm_edac_mode")
	for _, file := range modes {
		// The modes that correct errors: SECDED, S4ECD4ED and the like.
		if mode := h.read(file); strings.Contains(mode, "EC") {
			return fine("rowhammer", "the memory corrects errors ("+mode+")")
		}
	}
	return Finding{"rowhammer", Note, "the kernel reports no error-correcting memory", "use ECC memory with Target Row Refresh; in a VM, ask its provider"}
}

func (h host) console() Finding {
	var level int
	_, _ = fmt.Sscan(h.read("/proc/sys/kernel/printk"), &level)
	for _, row := range h.rows("/proc/consoles", 1) {
		if name := row[0]; level > 1 && (strings.HasPrefix(name, "ttyS") || strings.HasPrefix(name, "hvc")) {
			return Finding{"console", Note, fmt.Sprintf("the kernel logs to %s at level %d, which can slow each restore", name, level),
				"run: dmesg -n 1, and boot with quiet loglevel=1"}
		}
	}
	return fine("console", "the kernel logs little or nothing to a serial port")
}

func (h host) timers() Finding {
	const file, kernelDefault = "/sys/module/kvm/parameters/min_timer_period_us", 200
	period, err := strconv.Atoi(h.read(file))
	if err != nil {
		return Finding{"guest timers", Note, "cannot read " + file, "run this with sudo"}
	}
	if period > kernelDefault {
		return fine("guest timers", fmt.Sprintf("at most one every %d microseconds", period))
	}
	// A guest's own tick is 1000 Hz at most, so the advised period leaves it alone.
	return Finding{"guest timers", Note, fmt.Sprintf("a guest may fire one every %d microseconds, at the cost of a kernel thread outside its cgroup", period),
		"run: echo 500 >" + file + ", and put \"options kvm min_timer_period_us=500\" in /etc/modprobe.d/kvm.conf"}
}

// vmCreation looks for either cure for the slow cgroup moves of Linux 6.
func (h host) vmCreation() Finding {
	const check = "vm creation"
	var major int
	if _, _ = fmt.Sscanf(h.read("/proc/sys/kernel/osrelease"), "%d.", &major); major < 6 {
		return fine(check, "a kernel before 6.0 needs no tuning")
	}
	if h.read("/sys/module/kvm/parameters/nx_huge_pages") == "never" {
		return fine(check, "nx_huge_pages is never")
	}
	cure := "boot with cgroup_favordynmods=true"
	for _, row := range h.rows("/proc/mounts", 4) {
		if strings.HasPrefix(row[2], "cgroup") && slices.Contains(strings.Split(row[3], ","), "favordynmods") {
			return fine(check, "cgroups have favordynmods")
		}
		if row[1] == "/sys/fs/cgroup" && row[2] == "cgroup2" {
			cure = "run: mount -o remount,favordynmods /sys/fs/cgroup"
		}
	}
	// On a processor that is affected, this would turn a mitigation off.
	if h.read(vulnerabilitiesDir+"/itlb_multihit") == "Not affected" {
		cure += ", or load the kvm module with nx_huge_pages=never"
	}
	return Finding{check, Note, "each microVM's start may wait on the kernel's cgroup lock", cure}
}
