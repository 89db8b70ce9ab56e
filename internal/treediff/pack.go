package treediff

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

// Pack writes the tar, of at most limit bytes, with which agentrpc.Unpack turns
// From into To. A file of over maxFile bytes, or whose path is too long to open,
// is named in it as omitted.
func (p Pair) Pack(ctx context.Context, w io.Writer, maxFile, limit int64) error {
	k := &packer{
		ctx: ctx, agent: p.To, tar: tar.NewWriter(&bounded{w, limit, limit}), maxFile: maxFile, firstNames: map[uint64]string{},
	}
	// Every boot writes resolv.conf anew.
	walk := &walk{Pair: p, filter: Filter{excludes: []string{"/etc/resolv.conf"}}, forPacking: true, visit: k.add}
	walk.tooDeep = func(path string) {
		k.note(path, agentrpc.RecordOmitted, fmt.Sprintf("its path has over %d bytes", maxPath))
	}
	if err := walk.run(ctx); err != nil {
		return err
	}
	if err := k.flush(); err != nil {
		return err
	}
	return k.tar.Close()
}

type bounded struct {
	w           io.Writer
	limit, left int64
}

func (b *bounded) Write(data []byte) (int, error) {
	if b.left -= int64(len(data)); b.left < 0 {
		return 0, fault.New(fault.TooLarge, "the sandbox's files pass %d MiB with their holes; remove its largest sparse files", b.limit>>20)
	}
	return b.w.Write(data)
}

// A packer queues entries, so that one call to the agent reads many small files.
type packer struct {
	ctx     context.Context
	agent   agentrpc.Caller
	tar     *tar.Writer
	maxFile int64
	// firstNames holds the name under which each file with several was packed.
	firstNames map[uint64]string

	queue []queued
	size  int64
}

// queued is a header, a piece of the latest header's file, or both.
type queued struct {
	header *tar.Header
	piece  agentrpc.Piece
}

func (k *packer) note(path, record, value string) {
	k.queue = append(k.queue, queued{header: &tar.Header{
		Name: path[1:], Typeflag: tar.TypeReg, Format: tar.FormatPAX, PAXRecords: map[string]string{record: value},
	}})
}

func (k *packer) add(c *change) error {
	f := c.to
	if c.from != nil && (f == nil || f.Mode&typeMask != c.from.Mode&typeMask) {
		k.note(c.path, agentrpc.RecordRemoved, "1")
	}
	if f == nil {
		return k.push(queued{})
	}
	h := &tar.Header{
		Name: c.path[1:], Mode: int64(f.permissions()), Uid: int(f.UID), Gid: int(f.GID),
		ModTime: time.Unix(f.Modified[0], f.Modified[1]), Format: tar.FormatPAX,
	}
	switch first := k.firstNames[f.Inode]; {
	case f.is(typeDir):
		h.Typeflag, h.Name = tar.TypeDir, h.Name+"/"
	case f.is(typeSymlink):
		h.Typeflag, h.Linkname = tar.TypeSymlink, string(f.Target)
	case !f.is(typeFile):
		k.note(c.path, agentrpc.RecordOmitted, "it is a socket, a device or a FIFO")
		h = nil
	case f.Size > k.maxFile:
		k.note(c.path, agentrpc.RecordOmitted, "it is a sparse file larger than the sandbox's disk")
		h = nil
	case first != "":
		h.Typeflag, h.Linkname = tar.TypeLink, first
	default:
		if h.Typeflag, h.Size = tar.TypeReg, f.Size; f.Inode != 0 {
			k.firstNames[f.Inode] = h.Name
		}
		return k.addFile(h, c.path)
	}
	return k.push(queued{header: h})
}

func (k *packer) addFile(h *tar.Header, path string) error {
	for at, size := int64(0), h.Size; h != nil || at < size; h = nil {
		piece := agentrpc.Piece{Path: []byte(path), Offset: at, Len: min(size-at, agentrpc.MaxData-k.size)}
		if err := k.push(queued{h, piece}); err != nil {
			return err
		}
		at += piece.Len
	}
	return nil
}

func (k *packer) push(q queued) error {
	k.queue, k.size = append(k.queue, q), k.size+q.piece.Len
	if len(k.queue) < maxPieces && k.size < agentrpc.MaxData {
		return nil
	}
	return k.flush()
}

func (k *packer) flush() error {
	var pieces agentrpc.Pieces
	for _, q := range k.queue {
		if q.piece.Len > 0 {
			pieces = append(pieces, q.piece)
		}
	}
	data, err := read(k.ctx, k.agent, pieces...)
	for _, q := range k.queue {
		if err == nil && q.header != nil {
			err = k.tar.WriteHeader(q.header)
		}
		if err == nil && q.piece.Len > 0 {
			_, err = k.tar.Write(data[:q.piece.Len])
			data = data[q.piece.Len:]
		}
	}
	k.queue, k.size = k.queue[:0], 0
	return err
}
