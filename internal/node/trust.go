package node

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

// The files, in the data directory, that decide whose exports run here.
const (
	// SigningKeyFile holds the key with which this server signs its exports.
	SigningKeyFile = "signing.key"
	// TrustedFile lists the public keys of other servers. The operator writes it.
	TrustedFile = "trusted-servers"

	maxTrusted = 1 << 20
)

// SigningKey returns the server's key, making one if there is none. It must not
// be called concurrently.
func (n *Node) SigningKey() (ed25519.PrivateKey, error) {
	text, err := os.ReadFile(n.path(SigningKeyFile))
	if errors.Is(err, fs.ErrNotExist) {
		key, err := newSigningKey(n.path(SigningKeyFile))
		return key, n.explain("cannot make the server's signing key", err)
	} else if err != nil {
		return nil, n.explain("cannot read the server's signing key", err)
	}
	if block, _ := pem.Decode(text); block != nil {
		parsed, _ := x509.ParsePKCS8PrivateKey(block.Bytes)
		if key, ok := parsed.(ed25519.PrivateKey); ok {
			return key, nil
		}
	}
	return nil, fault.New(fault.Internal, "%s in the server's data directory is damaged; restore it, or remove it to get a new key", SigningKeyFile)
}

func newSigningKey(path string) (ed25519.PrivateKey, error) {
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return key, durable.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), 0o600)
}

// Trusted returns the text of TrustedFile, which is empty if there is none.
func (n *Node) Trusted() (string, error) {
	f, err := os.Open(n.path(TrustedFile))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	var text []byte
	if err == nil {
		defer f.Close()
		text, err = io.ReadAll(io.LimitReader(f, maxTrusted+1))
	}
	if len(text) > maxTrusted {
		err = fault.New(fault.Internal, "%s has over %d MiB; shorten it", TrustedFile, maxTrusted>>20)
	}
	return string(text), n.explain("cannot tell which servers are trusted", err)
}
