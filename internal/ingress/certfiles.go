package ingress

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/torpor-sandbox/torpor/internal/pemfile"
)

// reloadInterval is how long a renewed certificate may go unnoticed.
const reloadInterval = time.Second

// certFiles serves the operator's certificate, and the next one when the files change.
type certFiles struct {
	cfg Config
	log *slog.Logger

	mu      sync.Mutex
	cert    *tls.Certificate
	checked time.Time
	// complaint is the latest that was logged.
	complaint string
}

// FileTLS serves the certificate in cfg's files.
func FileTLS(cfg Config, log *slog.Logger) (*tls.Config, error) {
	cert, err := loadCert(cfg)
	if err != nil {
		return nil, err
	}
	if cert.Leaf.VerifyHostname("preview."+cfg.PreviewDomain) != nil {
		log.Warn("browsers will refuse previews: the certificate lacks the name *."+cfg.PreviewDomain, "file", cfg.CertFile)
	}
	if time.Now().After(cert.Leaf.NotAfter) {
		log.Warn("the certificate has expired; replace its files, which needs no restart", "file", cfg.CertFile)
	}
	files := &certFiles{cfg: cfg, log: log, cert: cert, checked: time.Now()}
	return &tls.Config{GetCertificate: files.get, NextProtos: []string{"h2", "http/1.1"}}, nil
}

func (f *certFiles) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.checked) < reloadInterval {
		return f.cert, nil
	}
	f.checked = time.Now()
	// A renewal replaces one file and then the other.
	if cert, err := loadCert(f.cfg); err == nil {
		f.cert, f.complaint = cert, ""
	} else if err.Error() != f.complaint {
		f.complaint = err.Error()
		f.log.Warn("keeping the certificate that was loaded before", "error", err)
	}
	return f.cert, nil
}

func loadCert(cfg Config) (*tls.Certificate, error) {
	certPEM, err := pemfile.Read(cfg.CertFile)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert: %w", err)
	}
	keyPEM, err := pemfile.Read(cfg.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("--tls-key: %w", err)
	}
	cert, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert and --tls-key must be a certificate chain and its unencrypted key, in PEM: %w", err)
	}
	if err := cert.Leaf.VerifyHostname(cfg.Domain); err != nil {
		return nil, fmt.Errorf("--tls-cert must have the names %s and *.%s: %w", cfg.Domain, cfg.PreviewDomain, err)
	}
	return &cert, nil
}
