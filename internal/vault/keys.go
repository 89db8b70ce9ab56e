package vault

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/egress"
)

const maxKeyFile = 64 << 10

type key [32]byte

func newKey() (k key) {
	_, _ = rand.Read(k[:])
	return k
}

func (k key) cipher() cipher.AEAD {
	block, _ := aes.NewCipher(k[:]) // These fail only for a key of another size.
	aead, _ := cipher.NewGCMWithRandomNonce(block)
	return aead
}

// A ring is one key or more. The first seals, and any may open.
type ring []key

// seal ties a value to its secret's id, so that it opens in no other row.
func (r ring) seal(id string, value egress.Value) []byte {
	return r[0].cipher().Seal(nil, nil, []byte(value), []byte(id))
}

func (r ring) open(id string, sealed []byte) (egress.Value, bool) {
	for _, k := range r {
		if value, err := k.cipher().Open(nil, nil, sealed, []byte(id)); err == nil {
			return egress.Value(value), true
		}
	}
	return "", false
}

func readRing(path string) (ring, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxKeyFile+1))
	if err != nil {
		return nil, err
	}
	r, err := parseRing(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s is damaged: %w; put your copy back, or remove it and give each secret its value again", path, err)
	}
	return r, nil
}

// parseRing reads a key in hex from each line. Its error quotes none of the text.
func parseRing(text string) (r ring, _ error) {
	if len(text) > maxKeyFile {
		return nil, fmt.Errorf("it has over %d KiB", maxKeyFile>>10)
	}
	// Joining files leaves a byte order mark on any line.
	for i, line := range strings.Split(strings.ReplaceAll(text, "\ufeff", ""), "\n") {
		line, _, _ = strings.Cut(line, "#")
		for word := range strings.FieldsSeq(line) {
			raw, err := hex.DecodeString(word)
			if err != nil || len(raw) != len(key{}) {
				return nil, fmt.Errorf("line %d is not a key of 64 hex digits", i+1)
			}
			r = append(r, key(raw))
		}
	}
	if len(r) == 0 {
		return nil, errors.New("it has no key")
	}
	return r, nil
}

func (r ring) write(path string) error {
	var text []byte
	for _, k := range r {
		text = append(hex.AppendEncode(text, k[:]), '\n')
	}
	return durable.WriteFile(path, text, 0o600)
}
