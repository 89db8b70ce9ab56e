package guest

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
)

// A transcript is output, with the stream of each byte beside it.
type transcript struct{ data, streams []byte }

func (tr *transcript) add(stream agentrpc.Stream, data []byte) {
	tr.data, tr.streams = append(tr.data, data...), append(tr.streams, bytes.Repeat([]byte{byte(stream)}, len(data))...)
}

func (tr *transcript) addReply(result agentrpc.OutputResult, data []byte) {
	for _, segment := range result.Segments {
		tr.add(segment.Stream, data[:segment.Len])
		data = data[segment.Len:]
	}
}

func (tr *transcript) equalFrom(whole *transcript, offset int64) bool {
	return bytes.Equal(tr.data, whole.data[offset:]) && bytes.Equal(tr.streams, whole.streams[offset:])
}

// drawWrites returns up to three buffers' worth of writes.
func drawWrites(t *rapid.T) (writes []piece, whole *transcript) {
	source := rand.NewChaCha8([32]byte{rapid.Byte().Draw(t, "seed")})
	random, whole := rand.New(source), &transcript{}
	for range rapid.SampledFrom([]int{0, 1, 10, 100, 200}).Draw(t, "writes") {
		sizes := []int{1, 100, pieceSize, pumpSize, pumpSize}
		w := piece{agentrpc.Stream(1 + random.IntN(2)), make([]byte, 1+random.IntN(sizes[random.IntN(len(sizes))]))}
		_, _ = source.Read(w.data)
		writes = append(writes, w)
		whole.add(w.stream, w.data)
	}
	return writes, whole
}

func writeAll(o *output, writes []piece) {
	for _, w := range writes {
		o.write(w.stream, w.data)
	}
	o.finish(agentrpc.Exit{})
}

func TestReadersMissNothingThoughRepliesAreLost(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		writes, whole := drawWrites(t)
		o := newOutput()
		// The writer must not wait for a reader that has left.
		c, leaver := o.open(), o.open()
		go writeAll(o, writes)
		go leaver.release()
		var got transcript
		for lost := rapid.Uint64().Draw(t, "lost replies"); ; lost >>= 1 {
			result, data := c.read(int64(len(got.data)), time.Minute)
			if result.Offset != int64(len(got.data)) || len(data) > agentrpc.MaxData || (len(data) == 0 && result.Exit == nil) {
				t.Fatalf("at %d came %d bytes from %d", len(got.data), len(data), result.Offset)
			}
			if lost&1 == 1 {
				continue
			}
			if got.addReply(result, data); result.Exit != nil {
				break
			}
		}
		if !got.equalFrom(whole, 0) {
			t.Fatalf("read %d bytes that differ from the %d written", len(got.data), len(whole.data))
		}
	})
}

func TestUnreadOutputKeepsABoundedTail(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		writes, whole := drawWrites(t)
		o := newOutput()
		writeAll(o, writes)
		c, offset := o.open(), int64(0)
		var got transcript
		for ended := false; !ended; {
			result, data := c.read(offset, 0)
			got.addReply(result, data)
			offset, ended = result.Offset+int64(len(data)), result.Exit != nil
		}
		kept := len(got.data)
		if kept > outputLimit+pumpSize || kept < min(len(whole.data), outputLimit-2*pumpSize) || !got.equalFrom(whole, offset-int64(kept)) {
			t.Fatalf("kept %d of %d bytes, or the wrong ones", kept, len(whole.data))
		}
	})
}

func TestTinyWritesAreBounded(t *testing.T) {
	o := newOutput()
	for i := range 100_000 {
		o.write(agentrpc.Stream(1+i%2), []byte{'x'})
	}
	if len(o.pieces) > outputLimit/pieceCost {
		t.Fatalf("%d pieces are kept", len(o.pieces))
	}
}
