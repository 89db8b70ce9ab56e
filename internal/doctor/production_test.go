package doctor

import (
	"io/fs"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
)

const (
	vulnerable = "sys/devices/system/cpu/vulnerabilities/"
	kvmOption  = "sys/module/kvm/parameters/"
	swapHeader = "Filename\t\t\t\tType\t\tSize\t\tUsed\t\tPriority\n"
	// gone, as a file's content, removes it.
	gone = "\x00"
)

type files map[string]string

// hardened follows the whole guide.
var hardened = files{
	"dev/kvm":                           "",
	"dev/net/tun":                       "",
	"proc/cmdline":                      "root=/dev/sda1 quiet loglevel=1 nosmt\n",
	"proc/consoles":                     "ttyS0                -W- (EC p a)    4:64\n",
	"proc/cpuinfo":                      "model name\t: Some Processor\nmicrocode\t: 0xd0003e7\nflags\t\t: fpu vmx sse\nvmx flags\t: ept\n",
	"proc/mounts":                       "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate,favordynmods 0 0\n",
	"proc/swaps":                        swapHeader,
	"proc/sys/kernel/osrelease":         "6.1.0-30-amd64\n",
	"proc/sys/kernel/printk":            "1\t4\t1\t7\n",
	"sys/devices/system/cpu/smt/active": "0\n",
	"sys/devices/system/edac/mc/mc0/dimm0/dimm_edac_mode": "SECDED\n",
	"sys/kernel/mm/ksm/pages_shared":                      "0\n",
	"sys/kernel/mm/ksm/run":                               "0\n",
	kvmOption + "min_timer_period_us":                     "500\n",
	kvmOption + "nx_huge_pages":                           "N\n",
	vulnerable + "itlb_multihit":                          "Not affected\n",
	vulnerable + "mds":                                    "Mitigation: Clear CPU buffers; SMT disabled\n",
}

func fakeHost(changes files) host {
	all := maps.Clone(hardened)
	maps.Copy(all, changes)
	root := fstest.MapFS{}
	for name, text := range all {
		if text != gone {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
	}
	return host{root}
}

func (h host) all() []Finding { return append(h.production(), h.kvm(), h.tun()) }

func TestHostAdvice(t *testing.T) {
	const plainV2 = "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n"
	swapOn := func(device string) string { return swapHeader + device + " partition 1024 0 -2\n" }
	for name, c := range map[string]struct {
		changes files
		// notes are the checks that must give one. Between them they say says, and not never.
		notes, says, never string
	}{
		"hardened":      {},
		"smt":           {changes: files{"sys/devices/system/cpu/smt/active": "1\n"}, notes: "smt", says: "nosmt"},
		"ksm running":   {changes: files{"sys/kernel/mm/ksm/run": "1\n"}, notes: "ksm", says: "echo 2"},
		"ksm stopped":   {changes: files{"sys/kernel/mm/ksm/pages_shared": "12\n"}, notes: "ksm", says: "still are"},
		"ksm not built": {changes: files{"sys/kernel/mm/ksm/run": gone, "sys/kernel/mm/ksm/pages_shared": gone}},

		"swap partition":  {changes: files{"proc/swaps": swapOn("/dev/sda2")}, notes: "swap", says: "/dev/sda2"},
		"swap file":       {changes: files{"proc/swaps": swapHeader + "/zram.img file 1024 0 -2\n"}, notes: "swap", says: "/zram.img"},
		"zram":            {changes: files{"proc/swaps": swapOn("/dev/zram0"), "sys/block/zram0/backing_dev": "none\n"}},
		"zram, backed":    {changes: files{"proc/swaps": swapOn("/dev/zram0"), "sys/block/zram0/backing_dev": "/dev/sda3\n"}, notes: "swap"},
		"swap on LVM":     {changes: files{"proc/swaps": swapOn("/dev/dm-1"), "sys/block/dm-1/slaves/sda2": ""}, notes: "swap"},
		"swap under LUKS": {changes: files{"proc/swaps": swapOn("/dev/dm-1"), "sys/block/dm-1/slaves/dm-0": "", "sys/block/dm-0/dm/uuid": "CRYPT-LUKS2-ab-root\n"}},

		"vulnerable":      {changes: files{vulnerable + "retbleed": "Vulnerable\n"}, notes: "side channels", says: "retbleed", never: "mds"},
		"half mitigated":  {changes: files{vulnerable + "mds": "Mitigation: Clear CPU buffers; SMT vulnerable\n"}, notes: "side channels", says: "mds"},
		"in a VM":         {changes: files{vulnerable + "srbds": "Unknown: Dependent on hypervisor status\n"}, notes: "side channels", says: "cannot tell about: srbds"},
		"mitigations off": {changes: files{"proc/cmdline": "ro mitigations=off\n"}, notes: "side channels", says: "remove mitigations=off"},
		"no reports":      {changes: files{vulnerable + "mds": gone, vulnerable + "itlb_multihit": gone}, notes: "side channels"},
		"no microcode": {changes: files{vulnerable + "mds": "Vulnerable: Clear CPU buffers attempted, no microcode\n"},
			notes: "side channels,microcode", says: "0xd0003e7 lacks the fix for: mds"},
		"old microcode": {changes: files{vulnerable + "old_microcode": "Vulnerable\n"}, notes: "side channels,microcode", says: "out of date"},
		"no ECC":        {changes: files{"sys/devices/system/edac/mc/mc0/dimm0/dimm_edac_mode": "None\n"}, notes: "rowhammer", says: "ECC"},

		"loud serial": {changes: files{"proc/sys/kernel/printk": "7\t4\t1\t7\n"}, notes: "console", says: "ttyS0 at level 7"},
		"loud screen": {changes: files{"proc/sys/kernel/printk": "7\t4\t1\t7\n", "proc/consoles": "tty0 -WU (EC p) 4:1\n"}},
		"fast timers": {changes: files{kvmOption + "min_timer_period_us": "200\n"}, notes: "guest timers", says: "min_timer_period_us=500"},

		"cgroup v2":     {changes: files{"proc/mounts": plainV2}, notes: "vm creation", says: "remount,favordynmods /sys/fs/cgroup, or load the kvm module"},
		"cgroup v1":     {changes: files{"proc/mounts": "cgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\n"}, notes: "vm creation", says: "cgroup_favordynmods=true"},
		"iTLB multihit": {changes: files{"proc/mounts": plainV2, vulnerable + "itlb_multihit": "KVM: Mitigation: Split huge pages\n"}, notes: "vm creation", never: "nx_huge_pages"},
		"nx never":      {changes: files{"proc/mounts": plainV2, kvmOption + "nx_huge_pages": "never\n"}},
		"Linux 5":       {changes: files{"proc/mounts": plainV2, "proc/sys/kernel/osrelease": "5.15.0\n"}},

		"kvm not loaded": {changes: files{"dev/kvm": gone, kvmOption + "nx_huge_pages": gone, kvmOption + "min_timer_period_us": gone},
			notes: "kvm", says: "modprobe kvm_intel"},
		"kvm without hardware": {changes: files{"proc/cpuinfo": "flags\t: fpu hypervisor\n"}, notes: "kvm", says: "may run no guest"},
		"no tun":               {changes: files{"dev/net/tun": gone}, notes: "tun", says: "modprobe tun"},
	} {
		t.Run(name, func(t *testing.T) {
			var notes []string
			var said string
			for _, f := range fakeHost(c.changes).all() {
				if f.Level == Missing || f.Detail == "" || (f.Level == Note) != (f.Cure != "") {
					t.Errorf("advice must be ok, or a note with a cure: %+v", f)
				}
				if f.Level == Note {
					notes, said = append(notes, f.Check), said+f.Detail+" -> "+f.Cure+"\n"
				}
			}
			if strings.Join(notes, ",") != c.notes || !strings.Contains(said, c.says) || (c.never != "" && strings.Contains(said, c.never)) {
				t.Errorf("notes on %q, want %q saying %q and not %q:\n%s", notes, c.notes, c.says, c.never, said)
			}
		})
	}
}

func TestJailPaths(t *testing.T) {
	entry := func(mode fs.FileMode, uid, gid uint32) *fstest.MapFile {
		return &fstest.MapFile{Mode: mode, Sys: &syscall.Stat_t{Uid: uid, Gid: gid}}
	}
	h := host{fstest.MapFS{
		".":             entry(fs.ModeDir|0o755, 0, 0),
		"opt":           entry(fs.ModeDir|0o775, 0, 0),
		"opt/jailer":    entry(0o755, 0, 0),
		"opt/loose":     entry(0o757, 0, 0),
		"home":          entry(fs.ModeDir|0o700, 1000, 1000),
		"home/jailer":   entry(0o755, 0, 0),
		"shared":        entry(fs.ModeDir|0o775, 0, 50),
		"shared/jailer": entry(0o755, 0, 0),
		"tmp":           entry(fs.ModeDir|fs.ModeSticky|0o777, 0, 0),
		"tmp/data":      entry(fs.ModeDir|0o700, 0, 0),
	}}
	for path, open := range map[string]string{
		"/opt/jailer": "", "/tmp/data": "",
		"/opt/loose": "/opt/loose", "/home/jailer": "/home", "/shared/jailer": "/shared", "/tmp": "/tmp",
	} {
		f := h.jailPaths([]string{path, path})
		if _, named, _ := strings.Cut(f.Detail, ": "); named != open || (f.Level == OK) != (open == "") {
			t.Errorf("%s: got %+v, want it to name %q", path, f, open)
		}
	}
}

func FuzzHostFiles(f *testing.F) {
	names := slices.Sorted(maps.Keys(hardened))
	for i, name := range names {
		f.Add(uint8(i), hardened[name])
	}
	f.Fuzz(func(t *testing.T, which uint8, text string) {
		for _, f := range fakeHost(files{names[int(which)%len(names)]: text}).all() {
			if f.Level == Missing || (f.Level == Note) != (f.Cure != "") {
				t.Errorf("advice must be ok, or a note with a cure: %+v", f)
			}
		}
	})
}
