package export

import (
	"crypto/ed25519"
	"encoding/base64"
	"errors"
	"strings"
)

const keyPrefix = "ed25519:"

// FormatKey writes a public key as one word.
func FormatKey(key ed25519.PublicKey) string {
	return keyPrefix + base64.RawURLEncoding.EncodeToString(key)
}

// ParseKey reads exactly what FormatKey writes, so a key has one spelling.
func ParseKey(word string) (ed25519.PublicKey, error) {
	key, _ := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(word, keyPrefix))
	if len(key) != ed25519.PublicKeySize || FormatKey(key) != word {
		return nil, errors.New("is not a public key")
	}
	return key, nil
}

// ParseTrusted reads a list of public keys: one to a line, with anything after
// it a comment, as is a line that starts with "#". It returns the keys, and the
// numbers of the lines that are neither.
func ParseTrusted(text string) (keys []string, badLines []int) {
	for i, line := range strings.Split(text, "\n") {
		// Joining files leaves a byte order mark on any line.
		line, _, _ = strings.Cut(strings.ReplaceAll(line, "\ufeff", ""), "#")
		words := strings.Fields(line)
		if len(words) == 0 {
			continue
		}
		if _, err := ParseKey(words[0]); err != nil {
			badLines = append(badLines, i+1)
		} else {
			keys = append(keys, words[0])
		}
	}
	return keys, badLines
}
