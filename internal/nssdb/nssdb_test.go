package nssdb

import (
	"bytes"
	"crypto/x509"
	"database/sql"
	"encoding/pem"
	"os"
	"path/filepath"
	"testing"

	_ "modernc.org/sqlite"

	"github.com/torpor-sandbox/torpor/internal/ca"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRoot(t testing.TB) []byte {
	authority, err := ca.New()
	must(t, err)
	block, _ := pem.Decode(authority.PEM())
	return block.Bytes
}

func TestSQLiteReadsAndWritesIt(t *testing.T) {
	for _, count := range []int{1, 5, 30, 200} {
		roots := [][]byte{[]byte("junk")}
		for range count {
			roots = append(roots, newRoot(t))
		}
		built, file := Build(roots), filepath.Join(t.TempDir(), "cert9.db")
		must(t, os.WriteFile(file, built, 0o600))
		db, err := sql.Open("sqlite", file)
		must(t, err)
		defer db.Close()

		last, err := x509.ParseCertificate(roots[count])
		must(t, err)
		var integrity string
		var value []byte
		var rows int
		must(t, db.QueryRow("PRAGMA integrity_check").Scan(&integrity))
		must(t, db.QueryRow("SELECT a11 FROM nssPublic WHERE a101 = ? AND a81 = ?", last.RawSubject, last.RawIssuer).Scan(&value))
		must(t, db.QueryRow("SELECT count(*) FROM nssPublic WHERE ace536358 = x'ce534352'").Scan(&rows))
		if integrity != "ok" || !bytes.Equal(value, last.Raw) || rows > count || rows < min(count, 30) {
			t.Errorf("of %d roots: integrity %q, %d trusted", count, integrity, rows)
		}

		_, err = db.Exec("INSERT INTO nssPublic (id, a11) VALUES (9999, zeroblob(100000))")
		must(t, err)
		after, err := os.ReadFile(file)
		must(t, err)
		ours, changed := Ours(built)
		stillOurs, nowChanged := Ours(after)
		if !ours || changed || !stillOurs || !nowChanged {
			t.Errorf("Ours = %v, %v, and after a write %v, %v", ours, changed, stillOurs, nowChanged)
		}
	}
}

func FuzzNames(f *testing.F) {
	f.Add(newRoot(f))
	f.Fuzz(func(t *testing.T, der []byte) {
		_, issuer, subject, ok := names(der)
		if cert, err := x509.ParseCertificate(der); err == nil && len(der) < 1<<16 && (!ok || !bytes.Equal(issuer, cert.RawIssuer) || !bytes.Equal(subject, cert.RawSubject)) {
			t.Errorf("names disagrees with crypto/x509")
		}
	})
}
