// Package disk makes and mounts a sandbox's disk: a sparse ext4 image that is
// the upper layer of an overlay on its template's read-only image.
package disk

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"

	"github.com/torpor-sandbox/torpor/internal/disk/ext4"
	"github.com/torpor-sandbox/torpor/internal/sparse"
)

const blockSize = ext4.BlockSize

// mkfsConfig pins the format, whatever the host's mke2fs.conf says. Without
// spare superblocks and with tables left unwritten, a blank disk is a few
// hundred KiB.
const mkfsConfig = `[defaults]
	base_features = ""
[fs_types]
	default = {
	}
	ext4 = {
		features = has_journal,extent,huge_file,flex_bg,metadata_csum,64bit,dir_nlink,extra_isize,dir_index,ext_attr,filetype,large_file,sparse_super,sparse_super2
		blocksize = 4096
		inode_size = 256
		inode_ratio = 8192
		reserved_ratio = 0
	}
`

// A blank is the blocks of an empty disk that are not zero.
type blank []run

type run struct {
	offset int64
	data   []byte
}

// blanks remembers the latest sizes, so that mke2fs runs once for each.
var blanks struct {
	sync.Mutex
	bySize map[int64]blank
}

const maxBlanks = 8

// Create makes an empty disk at path, which must not exist. It does not sync.
func Create(path string, size int64) error {
	content, err := blankOf(size, filepath.Dir(path))
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	err = f.Truncate(size)
	for _, r := range content {
		if err == nil {
			_, err = f.WriteAt(r.data, r.offset)
		}
	}
	return errors.Join(err, f.Close())
}

func blankOf(size int64, scratch string) (blank, error) {
	blanks.Lock()
	defer blanks.Unlock()
	if b, ok := blanks.bySize[size]; ok {
		return b, nil
	}
	dir, err := os.MkdirTemp(scratch, "mkfs")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	b, err := format(dir, size)
	if err != nil {
		return nil, fmt.Errorf("formatting a disk: %w", err)
	}
	if blanks.bySize == nil || len(blanks.bySize) == maxBlanks {
		blanks.bySize = map[int64]blank{}
	}
	blanks.bySize[size] = b
	return b, nil
}

func format(dir string, size int64) (blank, error) {
	for _, name := range []string{ext4.UpperDir, ext4.WorkDir, ext4.DockerDir} {
		path := filepath.Join(dir, "root", name)
		if err := errors.Join(os.MkdirAll(path, 0o755), os.Chmod(path, 0o755)); err != nil {
			return nil, err
		}
	}
	config := filepath.Join(dir, "mke2fs.conf")
	if err := os.WriteFile(config, []byte(mkfsConfig), 0o600); err != nil {
		return nil, err
	}
	f, err := os.Create(filepath.Join(dir, "image"))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := f.Truncate(size); err != nil {
		return nil, err
	}
	cmd := exec.Command(Tool("mke2fs"), "-q", "-F", "-t", "ext4", "-T", "default", "-J", "size=16", "-d", filepath.Join(dir, "root"),
		"-E", "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,nodiscard,root_owner=0:0", f.Name())
	cmd.Env = []string{"MKE2FS_CONFIG=" + config}
	if out, err := cmd.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("mke2fs: %w: %s", err, bytes.TrimSpace(out))
	}
	return readBlank(f)
}

func readBlank(f *os.File) (blank, error) {
	var b blank
	block, zero := make([]byte, blockSize), make([]byte, blockSize)
	for extent, err := range sparse.Extents(f) {
		if err != nil {
			return nil, err
		}
		for at := extent.Offset &^ (blockSize - 1); at < extent.Offset+extent.Length; at += blockSize {
			if _, err := f.ReadAt(block, at); err != nil {
				return nil, err
			}
			if bytes.Equal(block, zero) {
				continue
			}
			if n := len(b); n == 0 || b[n-1].offset+int64(len(b[n-1].data)) != at {
				b = append(b, run{offset: at})
			}
			b[len(b)-1].data = append(b[len(b)-1].data, block...)
		}
	}
	return b, nil
}

// Tool finds one of e2fsprogs' programs, which an ordinary PATH often misses.
// If there is none it returns the bare name, which fails when run.
func Tool(name string) string {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	return name
}
