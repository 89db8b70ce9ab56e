package ca

import (
	"bytes"
	"crypto/x509"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestOpenKeepsTheAuthority(t *testing.T) {
	file := filepath.Join(t.TempDir(), "ca.pem")
	first, err := Open(file)
	must(t, err)
	text, err := os.ReadFile(file)
	must(t, err)
	if info, _ := os.Stat(file); info.Mode().Perm() != 0o600 || bytes.Contains(first.PEM(), []byte("PRIVATE")) {
		t.Errorf("the key is exposed: mode %v, PEM %s", info.Mode(), first.PEM())
	}
	for _, variant := range []string{string(text), "\ufeff" + strings.ReplaceAll(string(text), "\n", " \r\n")} {
		must(t, os.WriteFile(file, []byte(variant), 0o600))
		again, err := Open(file)
		must(t, err)
		if !bytes.Equal(again.PEM(), first.PEM()) {
			t.Error("the root changed")
		}
	}

	must(t, os.WriteFile(file, text[:len(text)-60], 0o600))
	if _, err := Open(file); err == nil || !strings.Contains(err.Error(), "restore it from a backup") {
		t.Errorf("a damaged file gave %v", err)
	}
	if left, _ := os.ReadFile(file); len(left) != len(text)-60 {
		t.Error("a damaged file was replaced")
	}
}

func TestLeavesVerifyHoweverLongAGuestSlept(t *testing.T) {
	a, err := New()
	must(t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(a.PEM())
	for _, years := range []int{0, 1, 50} {
		now := time.Now().AddDate(years, 0, 0)
		a.now = func() time.Time { return now }
		for _, host := range []string{"a.test", "203.0.113.2", strings.Repeat("long.", 40) + "test"} {
			leaf, err := a.Leaf(host)
			must(t, err)
			for _, skew := range []time.Duration{-7 * 24 * time.Hour, 7 * 24 * time.Hour} {
				_, err = leaf.Leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots, CurrentTime: now.Add(skew)})
				must(t, err)
			}
		}
	}
}

func TestLeavesPassOpenSSLsStrictMode(t *testing.T) {
	if _, err := exec.LookPath("openssl"); err != nil {
		t.Skip("needs openssl")
	}
	a, err := New()
	must(t, err)
	leaf, err := a.Leaf("a.test")
	must(t, err)
	root := filepath.Join(t.TempDir(), "root.pem")
	must(t, os.WriteFile(root, a.PEM(), 0o600))
	cmd := exec.Command("openssl", "verify", "-x509_strict", "-auth_level", "3", "-purpose", "sslserver", "-verify_hostname", "a.test", "-CAfile", root)
	cmd.Stdin = bytes.NewReader(certPEM(leaf.Leaf.Raw))
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
}
