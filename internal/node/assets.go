package node

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/torpor-sandbox/torpor/internal/durable"
)

// hashBuild names a build by its content.
func hashBuild(build fs.FS) (string, error) {
	sum := sha256.New()
	err := fs.WalkDir(build, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		f, err := build.Open(name)
		if err != nil {
			return err
		}
		defer f.Close()
		size, err := io.Copy(sum, f)
		fmt.Fprintf(sum, "\x00%s\x00%d\x00", name, size)
		return err
	})
	return hex.EncodeToString(sum.Sum(nil))[:32], err
}

// soundBuild reports whether the build of that hash is here and undamaged.
func (n *Node) soundBuild(hash string) bool {
	actual, err := hashBuild(os.DirFS(n.path(buildsDir, hash)))
	return err == nil && actual == hash
}

// installBuild unpacks a build, unless it is already here, and returns its hash.
func (n *Node) installBuild(build fs.FS) (string, error) {
	hash, err := hashBuild(build)
	if err != nil || n.soundBuild(hash) {
		return hash, err
	}
	work, err := n.newWork()
	if err != nil {
		return "", err
	}
	defer work.remove()
	err = fs.WalkDir(build, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() {
			// Guests, whatever their user, see the agent's directory.
			return errors.Join(durable.MkdirAll(work.path(name)), os.Chmod(work.path(name), 0o755))
		}
		f, err := build.Open(name)
		if err != nil {
			return err
		}
		defer f.Close()
		return durable.WriteFrom(work.path(name), f, 0o755)
	})
	if err != nil {
		return "", err
	}
	return hash, publish(work, files(n.path(buildsDir, hash)))
}

func (n *Node) imagePath(digest string) string { return n.path(imagesDir, digest+".ext4") }

// AddImage keeps the image at path, which is never written again, under its digest.
func (n *Node) AddImage(path, digest string) error {
	to := n.imagePath(digest)
	if _, err := os.Stat(to); err == nil {
		return nil
	}
	if os.Link(path, to) == nil {
		return durable.Sync(filepath.Dir(to))
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return durable.WriteFrom(to, f, 0o400)
}

// bundleDirs lists the directory of every sandbox and snapshot.
func (n *Node) bundleDirs() ([]files, error) {
	var dirs []files
	for _, kind := range []string{sandboxesDir, snapshotsDir} {
		entries, err := os.ReadDir(n.path(kind))
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			dirs = append(dirs, files(n.path(kind, entry.Name())))
		}
	}
	return dirs, nil
}

// Prune removes the builds and images that nothing needs, apart from the
// installed build and the given image. Call it before any other operation. If a
// record cannot be read, everything stays.
func (n *Node) Prune(image string) error {
	builds, images := []string{n.build}, []string{filepath.Base(n.imagePath(image))}
	haveBuilds, _ := os.ReadDir(n.path(buildsDir))
	haveImages, _ := os.ReadDir(n.path(imagesDir))
	if len(haveBuilds) <= 1 && len(haveImages) <= 1 {
		return nil
	}
	for _, inst := range n.allInstances() {
		builds = append(builds, inst.Build)
	}
	dirs, err := n.bundleDirs()
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		r, err := dir.record()
		if err != nil {
			return err
		}
		images = append(images, filepath.Base(n.imagePath(r.Image)))
		if dir.has(memoryFile) {
			m, err := dir.memory()
			if err != nil {
				return err
			}
			builds = append(builds, m.Build)
		}
	}
	return errors.Join(removeAllBut(n.path(buildsDir), builds...), removeAllBut(n.path(imagesDir), images...))
}
