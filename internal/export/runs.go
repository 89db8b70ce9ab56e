package export

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
)

// A file's part is a series of runs in rising order: a big-endian uint64 offset,
// a uint32 length, and that many bytes. What no run covers is zero.
const (
	runHeader = 12
	block     = 4096
)

var zeroBlock [block]byte

// WriteRuns writes the blocks of a range of f that are not all zero. Call it for
// each range that is not a hole, in order.
func WriteRuns(w io.Writer, f io.ReaderAt, offset, length int64) error {
	buffer := make([]byte, min(length, maxChunk))
	for end := offset + length; offset < end; {
		data := buffer[:min(end-offset, maxChunk)]
		if n, err := f.ReadAt(data, offset); n < len(data) {
			return err
		}
		for len(data) > 0 {
			n, zero := span(data)
			if !zero {
				header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, uint64(offset)), uint32(n))
				if _, err := w.Write(header); err != nil {
					return err
				}
				if _, err := w.Write(data[:n]); err != nil {
					return err
				}
			}
			data, offset = data[n:], offset+int64(n)
		}
	}
	return nil
}

// span returns the length of the leading blocks that are all zero, or all not.
func span(data []byte) (n int, zero bool) {
	for n < len(data) {
		next := data[n:min(len(data), n+block)]
		isZero := bytes.Equal(next, zeroBlock[:len(next)])
		if n > 0 && isZero != zero {
			break
		}
		n, zero = n+len(next), isZero
	}
	return n, zero
}

// Footprint is the size of the whole blocks that a range of a file touches.
func Footprint(offset, length int64) int64 {
	return (offset+length+block-1)&^(block-1) - offset&^(block-1)
}

// ReadRuns writes the runs of a part into f, which holds p.Size zeros. They take
// no more of its disk than p.Data, in whole blocks.
func ReadRuns(f io.WriterAt, p Part, content io.Reader) error {
	buffer := make([]byte, min(p.Size, maxChunk))
	for end, room := int64(0), Footprint(0, p.Data); ; {
		var header [runHeader]byte
		if _, err := io.ReadFull(content, header[:]); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return malformed("a run of its data cannot be read")
		}
		offset, n := int64(binary.BigEndian.Uint64(header[:])), int64(binary.BigEndian.Uint32(header[8:]))
		if n == 0 || n > maxChunk || offset < end || offset > p.Size-n {
			return malformed("a run of its data is out of order or out of bounds")
		}
		if room -= Footprint(0, offset+n) - max(offset&^(block-1), Footprint(0, end)); room < 0 {
			return malformed("it has more data than the manifest says")
		}
		if _, err := io.ReadFull(content, buffer[:n]); err != nil {
			return malformed("a run of its data cannot be read")
		}
		if _, err := f.WriteAt(buffer[:n], offset); err != nil {
			return err
		}
		end = offset + n
	}
}
