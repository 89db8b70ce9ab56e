// Package kernel readies the Linux kernel that microVMs boot: Debian's cloud
// kernel, or the operator's own.
package kernel

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"debug/elf"
	_ "embed" // for the script
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/image"
)

// packVersion rises when what a Pack holds changes.
const packVersion = 1

// Limits on what a sandbox may hand back as a kernel.
const (
	maxBytes = 2 << 30
	maxFiles = 20_000
)

//go:embed debian.sh
var debianScript string

// Source says where a kernel comes from.
type Source struct {
	// CacheDir keeps each kernel once it is ready. Servers may share it.
	CacheDir string
	// File is an ELF kernel to use in place of Debian's. Modules is its
	// directory of modules, or empty if it has its drivers built in.
	File, Modules string
	// Update fetches Debian's kernel even if the cache has one.
	Update bool
	// Progress takes short lines for a person.
	Progress io.Writer
	// Run runs a shell script in a sandbox of the base template, with a network.
	// It is called with the cache locked. Nil allows only a kernel that is at hand.
	Run func(ctx context.Context, script string, stdout, stderr io.Writer) error
}

// Check refuses an operator's kernel that cannot be used.
func (s Source) Check() error {
	if s.File == "" {
		if s.Modules != "" {
			return errors.New("--kernel-modules needs --kernel")
		}
		return nil
	}
	f, err := elf.Open(s.File)
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("--kernel: %w", err)
	} else if err != nil || f.Machine != elf.EM_X86_64 {
		return fmt.Errorf("--kernel %s is not an x86-64 ELF file; give a vmlinux, or unpack a vmlinuz with the kernel's scripts/extract-vmlinux", s.File)
	}
	if _, err := os.Stat(filepath.Join(s.Modules, "modules.dep")); err != nil && s.Modules != "" {
		return errors.Join(fmt.Errorf("--kernel-modules %s has no modules.dep; give that kernel's /lib/modules/VERSION", s.Modules), f.Close())
	}
	return f.Close()
}

// place is where the cache keeps the kernel. An operator's is known by its files' times.
func (s Source) place() Pack {
	key := fmt.Sprint(packVersion, debianScript, bootModules, s.File, s.Modules)
	for _, file := range []string{s.File, s.Modules + "/modules.dep"} {
		if info, err := os.Stat(file); err == nil {
			key += fmt.Sprint(info.Size(), info.ModTime().UnixNano())
		}
	}
	sum := sha256.Sum256([]byte(key))
	return Pack(filepath.Join(s.CacheDir, fmt.Sprintf("kernel-%x", sum[:8])))
}

// Ensure returns the kernel, first readying it if the cache lacks it.
func (s Source) Ensure(ctx context.Context) (Pack, error) {
	pack := s.place()
	if pack.complete() && !s.Update {
		return pack, nil
	}
	unlock, err := image.LockCache(ctx, s.CacheDir, s.Progress)
	if err != nil {
		return "", err
	}
	defer unlock()
	if pack.complete() && !s.Update {
		return pack, nil
	}
	work := filepath.Join(s.CacheDir, "kernel-work")
	if err := errors.Join(os.RemoveAll(work), os.MkdirAll(filepath.Join(work, "debian"), 0o700)); err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	file, modules := s.File, s.Modules
	if file == "" {
		if file, modules, err = s.fetch(ctx, filepath.Join(work, "debian")); err != nil {
			return "", fmt.Errorf("getting Debian's kernel: %w\nA sandbox must be able to run apt-get; or give a kernel of your own with --kernel", err)
		}
	}
	made := Pack(filepath.Join(work, "pack"))
	if err := made.write(file, modules); err != nil {
		return "", fmt.Errorf("readying the kernel: %w", err)
	}
	if unix.Renameat2(unix.AT_FDCWD, string(made), unix.AT_FDCWD, string(pack), unix.RENAME_EXCHANGE) == nil {
		return pack, durable.Sync(s.CacheDir)
	}
	return pack, durable.Rename(string(made), string(pack))
}

// fetch has apt get the kernel inside a sandbox. So it is checked against Debian's
// signatures, and the host need be no Debian.
func (s Source) fetch(ctx context.Context, dir string) (file, modules string, err error) {
	if s.Run == nil {
		return "", "", errors.New("it is not in the cache; run: torpor engine install kernel")
	}
	fmt.Fprintf(s.Progress, "Getting Debian's cloud kernel. This takes about a minute, once; it is then cached in %s\n", s.CacheDir)
	r, w := io.Pipe()
	unpacked := make(chan error, 1)
	go func() {
		err := unpack(r, dir)
		r.CloseWithError(err)
		unpacked <- err
	}()
	err = image.WithProgress(s.Progress, func(log io.Writer) error { return s.Run(ctx, debianScript, w, log) })
	w.CloseWithError(err)
	if unpackErr := <-unpacked; err == nil {
		err = unpackErr
	}
	found, _ := filepath.Glob(filepath.Join(dir, "lib", "modules", "*"))
	if err == nil && len(found) != 1 {
		err = errors.New("its package does not have one directory of modules")
	}
	if err != nil {
		return "", "", err
	}
	fmt.Fprintf(s.Progress, "Got Linux %s\n", filepath.Base(found[0]))
	return filepath.Join(dir, "vmlinux"), found[0], nil
}

// unpack writes the plain files of a tar into dir, and reads r to its end.
func unpack(r io.Reader, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	r = io.LimitReader(r, maxBytes)
	archive, left := tar.NewReader(r), int64(maxBytes)
	for range maxFiles {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			_, err = io.Copy(io.Discard, r)
			return err
		} else if err != nil {
			return err
		}
		if h.Typeflag != tar.TypeReg || strings.HasSuffix(h.Name, "/") {
			continue
		}
		if left -= h.Size; left < 0 {
			break
		}
		_ = root.MkdirAll(filepath.Dir(h.Name), 0o700)
		f, err := root.Create(h.Name)
		if err != nil {
			return err
		}
		if _, err = io.CopyN(f, archive, h.Size); errors.Join(err, f.Close()) != nil {
			return fmt.Errorf("unpacking %.200q: %w", h.Name, err)
		}
	}
	return fmt.Errorf("it has over %d files or %d GiB", maxFiles, maxBytes>>30)
}
