package image

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor-sandbox/torpor/internal/durable"
)

// workPrefix starts the name of a build's scratch directory in the cache.
const workPrefix = "base-work-"

// A cache holds the image of one recipe as base-KEY-DIGEST.ext4, and a record
// of it, written last, as base-KEY.json. With the digest in the name, a reader
// without the lock cannot pair one build's record with another's image.
type cache struct{ dir, key string }

type record struct {
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
}

func (c cache) recordPath() string { return filepath.Join(c.dir, "base-"+c.key+".json") }

func (c cache) image(r record) Image {
	return Image{Path: filepath.Join(c.dir, "base-"+c.key+"-"+r.Digest+".ext4"), Digest: r.Digest, Size: r.Size}
}

func (c cache) lookup() (Image, bool) {
	var r record
	if durable.ReadJSON(c.recordPath(), &r) != nil {
		return Image{}, false
	}
	img := c.image(r)
	info, err := os.Stat(img.Path)
	return img, err == nil && info.Mode().IsRegular() && info.Size() == r.Size
}

// LockCache takes a cache directory's build lock, which dies with its holder.
func LockCache(ctx context.Context, dir string, progress io.Writer) (unlock func(), err error) {
	if err := durable.MkdirAll(dir); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(filepath.Join(dir, "base.lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	// Polling, because a blocked flock cannot be cancelled.
	const poll, remind = 100 * time.Millisecond, 15 * time.Second
	for waited := time.Duration(0); ; waited += poll {
		err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return func() { _ = f.Close() }, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return nil, errors.Join(err, f.Close())
		}
		if waited%remind == 0 {
			fmt.Fprintf(progress, "Waiting for another server to finish building in %s\n", dir)
		}
		select {
		case <-ctx.Done():
			return nil, errors.Join(context.Cause(ctx), f.Close())
		case <-time.After(poll):
		}
	}
}

// sweep removes what killed builds left, and this recipe's unusable image. The
// caller holds the lock. Other recipes' images stay, for the servers that use them.
func (c cache) sweep() error {
	entries, err := os.ReadDir(c.dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), workPrefix) || strings.HasPrefix(e.Name(), "base-"+c.key) {
			if err := os.RemoveAll(filepath.Join(c.dir, e.Name())); err != nil {
				return fmt.Errorf("clear an earlier build: %w", err)
			}
		}
	}
	return nil
}

// store moves a synced image from a scratch directory into the cache.
func (c cache) store(f *os.File) (Image, error) {
	hash := sha256.New()
	size, err := io.Copy(hash, io.NewSectionReader(f, 0, math.MaxInt64))
	if err != nil {
		return Image{}, err
	}
	r := record{Digest: hex.EncodeToString(hash.Sum(nil)), Size: size}
	// Staged beside the image, where sweep finds it if this process dies.
	staged := f.Name() + ".json"
	if err := durable.WriteJSON(staged, r); err != nil {
		return Image{}, err
	}
	img := c.image(r)
	if err := durable.Rename(f.Name(), img.Path); err != nil {
		return Image{}, err
	}
	return img, durable.Rename(staged, c.recordPath())
}
