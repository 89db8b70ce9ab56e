package store

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"strings"
)

// These limits are part of the format: readers refuse what exceeds them.
const (
	pageSize      = 4096
	maxChunkPages = 512
	maxFiles      = 4096
	maxFileName   = 255
	maxFileSize   = 8 << 40   // page numbers fit in 32 bits
	maxManifest   = 128 << 20 // a manifest is held in memory
	maxBundleName = 200       // its object is one file name

	bundleDir = "bundles"
	chunkDir  = "chunks"
)

// manifest lists the files of a bundle, sorted by name.
type manifest struct{ files []*file }

// file lists its runs by chunk, so that a reader fetches each chunk once
// however scattered its pages are. Pages in no run are holes.
type file struct {
	name   string
	mode   fs.FileMode
	size   int64
	chunks []*chunk
}

type chunk struct {
	id    chunkID
	pages int
	runs  []run // in file order
}

// run puts count pages of a chunk, starting with page from, at page to of a file.
type run struct {
	to          uint32
	from, count uint16
}

// place appends one page to c's runs.
func (c *chunk) place(from int, to uint32) {
	if n := len(c.runs); n > 0 {
		if r := &c.runs[n-1]; int(r.from+r.count) == from && r.to+uint32(r.count) == to {
			r.count++
			return
		}
	}
	c.runs = append(c.runs, run{to, uint16(from), 1})
}

// span returns where r lies in f, in bytes. The last page may be partial.
func (f *file) span(r run) (offset, length int64) {
	offset = int64(r.to) * pageSize
	return offset, min(int64(r.count)*pageSize, f.size-offset)
}

func (m *manifest) info() Info {
	var info Info
	for _, f := range m.files {
		entry := FileInfo{Name: f.name, Mode: f.mode, Length: f.size}
		for _, c := range f.chunks {
			for _, r := range c.runs {
				_, length := f.span(r)
				entry.Size += length
			}
		}
		info.Size += entry.Size
		info.Files = append(info.Files, entry)
	}
	return info
}

// chunkID is a keyed hash of a chunk's pages. Readers treat it as opaque.
type chunkID [16]byte

func (id chunkID) object() string {
	name := hex.EncodeToString(id[:])
	return chunkDir + "/" + name[:1] + "/" + name
}

func parseChunkObject(object string) (id chunkID, ok bool) {
	raw, _ := hex.DecodeString(object[strings.LastIndexByte(object, '/')+1:])
	copy(id[:], raw)
	return id, id.object() == object
}

var bundleName = regexp.MustCompile(`^\w[\w.:-]*(/\w[\w.:-]*)*$`)

func checkBundleName(name string) error {
	if len(name) > maxBundleName || !bundleName.MatchString(name) {
		return fmt.Errorf("%.*q is not a bundle name: use at most %d letters, digits and _ . : - /, starting each part with a letter, digit or _", maxBundleName, name, maxBundleName)
	}
	return nil
}

// bundleObject flattens a name, so that "a" and "a/b" can both be files.
func bundleObject(name string) string { return bundleDir + "/" + strings.ReplaceAll(name, "/", "~") }

func validFileName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= maxFileName && !strings.ContainsAny(name, "/\x00")
}

// encode writes the layout given in docs/store.md. Runs are stored as
// differences, which are small and compress well.
func (m *manifest) encode() []byte {
	var b []byte
	put := func(values ...int64) {
		for _, v := range values {
			b = binary.AppendVarint(b, v)
		}
	}
	put(int64(len(m.files)))
	for _, f := range m.files {
		put(int64(len(f.name)))
		b = append(b, f.name...)
		put(int64(f.mode), f.size, int64(len(f.chunks)))
		for _, c := range f.chunks {
			b = append(b, c.id[:]...)
			put(int64(c.pages), int64(len(c.runs)))
			var to, from int64
			for _, r := range c.runs {
				put(int64(r.to)-to, int64(r.from)-from, int64(r.count))
				to, from = int64(r.to)+int64(r.count), int64(r.from+r.count)
			}
		}
	}
	return b
}

// parser consumes a manifest. After a failure it yields zeros.
type parser struct {
	rest   []byte
	failed bool
}

func (p *parser) number(lowest, highest int64) int64 {
	v, n := binary.Varint(p.rest)
	if p.failed = p.failed || n <= 0 || v < lowest || v > highest; p.failed {
		return 0
	}
	p.rest = p.rest[n:]
	return v
}

func (p *parser) bytes(n int) []byte {
	if p.failed = p.failed || n > len(p.rest); p.failed {
		return make([]byte, n)
	}
	b := p.rest[:n]
	p.rest = p.rest[n:]
	return b
}

func (p *parser) chunk(filePages int64) *chunk {
	c := &chunk{id: chunkID(p.bytes(len(chunkID{})))}
	pages := p.number(1, maxChunkPages)
	c.pages = int(pages)
	var to, from int64
	for n := p.number(1, filePages); n > 0 && !p.failed; n-- {
		to += p.number(0, filePages-to)
		from += p.number(-from, pages-from)
		count := p.number(1, min(pages-from, filePages-to))
		c.runs = append(c.runs, run{uint32(to), uint16(from), uint16(count)})
		to, from = to+count, from+count
	}
	return c
}

func parseManifest(data []byte) (*manifest, error) {
	p, m, previous := parser{rest: data}, &manifest{}, ""
	for n := p.number(0, maxFiles); n > 0 && !p.failed; n-- {
		f := &file{name: string(p.bytes(int(p.number(1, maxFileName))))}
		p.failed = p.failed || !validFileName(f.name) || f.name <= previous
		f.mode = fs.FileMode(p.number(0, int64(fs.ModePerm)))
		f.size = p.number(0, maxFileSize)
		pages := (f.size + pageSize - 1) / pageSize
		for n := p.number(0, pages); n > 0 && !p.failed; n-- {
			f.chunks = append(f.chunks, p.chunk(pages))
		}
		m.files, previous = append(m.files, f), f.name
	}
	if p.failed || len(p.rest) > 0 {
		return nil, errors.New("it is not a valid manifest")
	}
	return m, nil
}
