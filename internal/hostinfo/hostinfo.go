// Package hostinfo reads facts about the host.
package hostinfo

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
)

// RunDir holds one directory for each running server, named by DirKey.
const RunDir = "/run/torpor"

// DirKey names a data directory by what it is rather than where, so that one
// that was moved is still the same and a copy is not.
func DirKey(dir string) (string, error) {
	var st syscall.Stat_t
	if err := syscall.Stat(dir, &st); err != nil {
		return "", &os.PathError{Op: "stat", Path: dir, Err: err}
	}
	return fmt.Sprintf("%x-%x", st.Dev, st.Ino), nil
}

// BootID differs after every reboot.
func BootID() string {
	text, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(text))
}

// field returns the value of the first "name: value" line of a file.
func field(text []byte, name string) string {
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// CPU returns the processor's model and features.
func CPU() (model, features string) {
	text, _ := os.ReadFile("/proc/cpuinfo")
	return field(text, "model name"), field(text, "flags")
}

// Memory is the host's, in bytes.
type Memory struct {
	Total, Available int64
	// Dirty has been written to files and not yet to their disks.
	Dirty int64
}

// ReadMemory returns the current figures.
func ReadMemory() Memory {
	text, _ := os.ReadFile("/proc/meminfo")
	bytes := func(name string) int64 {
		kib, _ := strconv.ParseInt(strings.TrimSuffix(field(text, name), " kB"), 10, 64)
		return kib << 10
	}
	return Memory{Total: bytes("MemTotal"), Available: bytes("MemAvailable"), Dirty: bytes("Dirty")}
}

// Space is a file system's, in bytes.
type Space struct {
	Total, Free int64
	// FreeForRoot includes the blocks that ordinary users cannot take.
	FreeForRoot int64
}

// ReadSpace returns the current figures for the file system that holds dir.
func ReadSpace(dir string) Space {
	var fs syscall.Statfs_t
	_ = syscall.Statfs(dir, &fs)
	unit := int64(fs.Bsize) //nolint:unconvert // It is narrower on macOS.
	// Ext4 counts as free up to 4096 blocks that it keeps even from root.
	forRoot := max(int64(fs.Bavail), int64(fs.Bfree)-4096)
	return Space{Total: int64(fs.Blocks) * unit, Free: int64(fs.Bavail) * unit, FreeForRoot: forRoot * unit}
}

// TrustedRoots returns the host's bundle of certificates, or nil if it has none
// of at most 1 MiB.
func TrustedRoots() []byte {
	for _, path := range []string{
		os.Getenv("SSL_CERT_FILE"), "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
		"/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
	} {
		if pem, err := os.ReadFile(path); err == nil && len(pem) <= 1<<20 {
			return pem
		}
	}
	return nil
}
