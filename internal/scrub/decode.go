package scrub

import (
	"bufio"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

const (
	maxCodings = 2
	// maxZstdWindow is the most that HTTP allows.
	maxZstdWindow = 8 << 20
)

// Codings lists a body's content codings, in the order in which they were applied.
type Codings []string

// ParseCodings reads Content-Encoding. It fails on what Decode cannot undo.
func ParseCodings(h http.Header) (Codings, error) {
	var codings Codings
	for coding := range strings.SplitSeq(strings.ToLower(strings.Join(h.Values("Content-Encoding"), ",")), ",") {
		switch coding = strings.TrimSpace(coding); coding {
		case "", "identity", "none", "utf-8": // the last two are common mistakes
		case "gzip", "x-gzip", "deflate", "br", "zstd":
			codings = append(codings, coding)
		default:
			// The name is the host's text, so it is not quoted.
			return nil, errors.New("its Content-Encoding is none of gzip, deflate, br and zstd")
		}
	}
	if len(codings) > maxCodings {
		return nil, fmt.Errorf("it is compressed more than %d times", maxCodings)
	}
	return codings, nil
}

// Costly reports whether decoding may take megabytes of memory.
func (c Codings) Costly() bool { return slices.Contains(c, "br") || slices.Contains(c, "zstd") }

// Decode undoes the codings. It waits for the body's first bytes. The reader
// holds nothing that needs closing.
func (c Codings) Decode(body io.Reader) (io.Reader, error) {
	for _, coding := range slices.Backward(c) {
		in := bufio.NewReader(body)
		head, err := in.Peek(2)
		if len(head) == 0 && err == io.EOF { //nolint:errorlint // Readers return it bare.
			return in, nil
		}
		switch coding {
		case "br":
			body, err = brotli.NewReader(in), nil
		case "zstd":
			// At a concurrency of one it starts no goroutine.
			body, err = zstd.NewReader(in, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true), zstd.WithDecoderMaxWindow(maxZstdWindow))
		case "deflate":
			// Some servers leave out the zlib header.
			if body = flate.NewReader(in); err == nil && head[0]&0x0f == 8 && (int(head[0])<<8|int(head[1]))%31 == 0 {
				body, err = zlib.NewReader(in)
			}
		default:
			body, err = gzip.NewReader(in)
		}
		if err != nil {
			return nil, fmt.Errorf("decode %s: %w", coding, err)
		}
	}
	return body, nil
}
