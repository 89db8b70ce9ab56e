package export

import (
	"bufio"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"
)

// Writer writes an export in one pass and constant memory.
type Writer struct {
	w       io.Writer
	key     ed25519.PrivateKey
	encoder *zstd.Encoder
	// signed is the header and the hash of each part so far.
	signed []byte
	left   []Part
}

// NewWriter begins an export, and names key as its signer. Write each of the
// manifest's parts in order, and then Close or Abort.
func NewWriter(w io.Writer, key ed25519.PrivateKey, m Manifest) (*Writer, error) {
	m.Signer = FormatKey(key.Public().(ed25519.PublicKey))
	if err := m.check(); err != nil {
		return nil, fmt.Errorf("the manifest is wrong: %w", err)
	}
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(window),
		zstd.WithEncoderConcurrency(1), zstd.WithEncoderCRC(false), zstd.WithZeroFrames(true))
	if err != nil {
		return nil, err
	}
	out := &Writer{
		w: w, key: key, encoder: encoder, signed: binary.BigEndian.AppendUint16([]byte(Magic), version),
		left: append([]Part{{Name: manifestPart}}, m.Parts...),
	}
	if _, err := w.Write(out.signed); err != nil {
		return nil, err
	}
	return out, out.Write(manifestPart, func(w io.Writer) error { return json.NewEncoder(w).Encode(m) })
}

// Write writes the next part, whose content fill supplies.
func (w *Writer) Write(name string, fill func(io.Writer) error) error {
	if len(w.left) == 0 || w.left[0].Name != name {
		return fmt.Errorf("the part %s is not the manifest's next", name)
	}
	w.left = w.left[1:]
	sum := sha256.New()
	hashed := io.MultiWriter(w.w, sum)
	buffered := bufio.NewWriterSize(chunkWriter{hashed}, maxChunk/4)
	w.encoder.Reset(buffered)
	if err := fill(w.encoder); err != nil {
		return err
	}
	if err := errors.Join(w.encoder.Close(), buffered.Flush()); err != nil {
		return err
	}
	if _, err := hashed.Write(make([]byte, 4)); err != nil {
		return err
	}
	w.signed = sum.Sum(w.signed)
	_, err := w.w.Write(sum.Sum(nil))
	return err
}

type chunkWriter struct{ w io.Writer }

func (c chunkWriter) Write(data []byte) (n int, err error) {
	for n < len(data) {
		chunk := data[n:min(len(data), n+maxChunk)]
		if _, err = c.w.Write(binary.BigEndian.AppendUint32(nil, uint32(len(chunk)))); err == nil {
			_, err = c.w.Write(chunk)
		}
		if err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

// Close signs the export.
func (w *Writer) Close() error {
	if len(w.left) > 0 {
		return fmt.Errorf("the part %s is not written", w.left[0].Name)
	}
	_, err := w.w.Write(ed25519.Sign(w.key, w.signed))
	return err
}

// Abort ends the export so that every reader refuses it, with that reason.
func (w *Writer) Abort(reason string) {
	_, _ = w.w.Write(append(binary.BigEndian.AppendUint32(nil, abortMark), reason[:min(len(reason), maxReason)]...))
}
