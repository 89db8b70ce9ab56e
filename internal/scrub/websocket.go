package scrub

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
)

// The parts of a WebSocket frame's first two bytes.
const (
	finalBit   = 0x80
	extensions = 0x70
	controlBit = 0x08
	opcodeMask = 0x0f
	opClose    = 0x08
	maskedBit  = 0x80
)

const (
	maxControl = 125
	// maxPiece is the largest frame that is passed on as one.
	maxPiece = 64 << 10
)

var errFrame = errors.New("the host sent a WebSocket frame that is masked, compressed or malformed")

// CopyWebSocket copies a server's frames until src ends, scrubbing each message.
// No extension may be in use.
func (r *Replacer) CopyWebSocket(dst io.Writer, src io.Reader) error {
	in := bufio.NewReader(src)
	message := stream{r: r}
	for {
		first, size, err := readFrameHead(in)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		for more := true; more; first &^= opcodeMask {
			piece := make([]byte, min(size, maxPiece))
			if _, err := io.ReadFull(in, piece); err != nil {
				return err
			}
			size -= uint64(len(piece))
			head := first
			switch more = size > 0; {
			case first&controlBit != 0:
				piece = r.control(first, piece)
			case more || first&finalBit == 0:
				head, piece = first&^finalBit, message.next(piece, r.wordStart)
			default:
				piece = message.next(piece, holdNothing)
				message = stream{r: r} // an idle socket keeps no buffer
			}
			if _, err := dst.Write(frame(head, piece)); err != nil {
				return err
			}
		}
	}
}

func (r *Replacer) control(first byte, payload []byte) []byte {
	if payload = r.Bytes(payload); len(payload) <= maxControl {
		return payload
	}
	if first&opcodeMask == opClose { // a code, and a reason that must stay UTF-8
		return append(payload[:2:2], bytes.ToValidUTF8(payload[2:maxControl], nil)...)
	}
	return payload[:maxControl]
}

func readFrameHead(in io.Reader) (first byte, size uint64, err error) {
	var head [8]byte
	if _, err := io.ReadFull(in, head[:2]); err != nil {
		return 0, 0, err
	}
	first, size = head[0], uint64(head[1])
	switch {
	case first&extensions != 0, size&maskedBit != 0, first&controlBit != 0 && size > maxControl:
		err = errFrame
	case size == 126:
		_, err = io.ReadFull(in, head[:2])
		size = uint64(binary.BigEndian.Uint16(head[:]))
	case size == 127:
		_, err = io.ReadFull(in, head[:])
		size = binary.BigEndian.Uint64(head[:])
	}
	return first, size, err
}

func frame(first byte, payload []byte) []byte {
	out := append(make([]byte, 0, 10+len(payload)), first)
	switch n := len(payload); {
	case n <= maxControl:
		out = append(out, byte(n))
	case n <= math.MaxUint16:
		out = binary.BigEndian.AppendUint16(append(out, 126), uint16(n))
	default:
		out = binary.BigEndian.AppendUint64(append(out, 127), uint64(n))
	}
	return append(out, payload...)
}
