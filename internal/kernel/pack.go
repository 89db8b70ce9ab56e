package kernel

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/cavaliergopher/cpio"

	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/image"
	"github.com/torpor-sandbox/torpor/internal/kmod"
)

// A Pack is a directory that holds a kernel, ready for a monitor.
type Pack string

// The files of a Pack, and of the engine builds that are made from it.
const (
	// Image is the kernel itself.
	Image = "vmlinux"
	// System is an ext4 image with the modules, which lies under a template's files.
	System = "system.ext4"
	// Initramfs holds the agent and the modules that it needs to boot.
	Initramfs = "initramfs.cpio"

	bootDir = "boot"
	// Agent is the path of process 1 in a guest.
	Agent = "/.torpor/agent"
)

// bootModules reach the drives and the network, give memory back to the host, and
// let the agent end the connections that a restore has orphaned.
var bootModules = []string{"virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "ext4", "overlay", "tcp_diag"}

// Path is that of one of the pack's files.
func (p Pack) Path(name string) string { return filepath.Join(string(p), name) }

func (p Pack) complete() bool {
	_, noImage := os.Stat(p.Path(Image))
	_, noSystem := os.Stat(p.Path(System))
	return noImage == nil && noSystem == nil
}

func copyFile(from, to string) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer f.Close()
	return durable.WriteFrom(to, f, 0o444)
}

func (p Pack) write(kernel, modules string) error {
	if err := errors.Join(durable.MkdirAll(p.Path(bootDir)), copyFile(kernel, p.Path(Image))); err != nil {
		return err
	}
	if modules != "" {
		index, err := kmod.Open(os.DirFS(modules))
		if err != nil {
			return err
		}
		files, err := index.Files(bootModules...)
		if err != nil {
			return fmt.Errorf("%w, which a sandbox needs", err)
		}
		for i, file := range files {
			if !filepath.IsLocal(file) {
				return fmt.Errorf("modules.dep names %.200q, which is outside its directory", file)
			}
			if err := copyFile(filepath.Join(modules, file), p.Path(fmt.Sprintf("%s/%02d-%s", bootDir, i, path.Base(file)))); err != nil {
				return err
			}
		}
	}
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(systemTar(w, modules)) }()
	return durable.Write(p.Path(System), 0o444, func(f *os.File) error { return image.FromTar(r, f) })
}

// systemTar writes what a microVM has besides its template.
func systemTar(w io.Writer, modules string) error {
	out := tar.NewWriter(w)
	err := errors.Join(
		out.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: "var/lib/docker", Mode: 0o755}),
		out.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "usr/sbin/modprobe", Linkname: Agent}),
		// This shows only in a template whose /lib is a directory of its own.
		out.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "lib/modules", Linkname: "/usr/lib/modules"}),
	)
	if err == nil && modules != "" {
		tree := os.DirFS(modules)
		err = fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			content, err := fs.ReadFile(tree, name)
			if err == nil {
				err = out.WriteHeader(&tar.Header{Name: path.Join("usr/lib/modules", filepath.Base(modules), name), Mode: 0o644, Size: int64(len(content))})
			}
			if err == nil {
				_, err = out.Write(content)
			}
			return err
		})
	}
	if err != nil {
		return err
	}
	return out.Close()
}

// WriteInitramfs writes the archive that the kernel starts from.
func (p Pack) WriteInitramfs(w io.Writer, agent []byte) error {
	out := cpio.NewWriter(w)
	add := func(name string, mode cpio.FileMode, content []byte) error {
		err := out.WriteHeader(&cpio.Header{Name: name, Mode: mode, Size: int64(len(content))})
		if err == nil {
			_, err = out.Write(content)
		}
		return err
	}
	dir := path.Dir(Agent)
	err := errors.Join(add(dir, cpio.TypeDir|0o755, nil), add(Agent, cpio.TypeReg|0o755, agent),
		add(dir+"/modprobe", cpio.TypeSymlink|0o777, []byte(path.Base(Agent))), add(bootDir, cpio.TypeDir|0o755, nil))
	modules, listErr := os.ReadDir(p.Path(bootDir))
	for _, entry := range modules {
		name := bootDir + "/" + entry.Name()
		content, readErr := os.ReadFile(p.Path(name))
		err = errors.Join(err, readErr, add(name, cpio.TypeReg|0o644, content))
	}
	return errors.Join(err, listErr, out.Close())
}
