package ingress

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/certmagic"
	"github.com/mholt/acmez/v3"
	"github.com/mholt/acmez/v3/acme"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/torpor-sandbox/torpor/internal/fault"
)

// hookLimit allows for a hook that waits until its record has spread.
const hookLimit = 10 * time.Minute

// ACME gets and renews a domain's certificates. With a DNS hook, previews share
// a wildcard. Without, each gets its own at its first visit.
type ACME struct {
	cfg      Config
	names    Names
	caches   []*certmagic.Cache
	standing *certmagic.Config
	// onDemand is nil if there is a wildcard.
	onDemand *certmagic.Config

	ctx    context.Context
	cancel context.CancelFunc
	// backend is set before started is closed.
	backend Backend
	started chan struct{}
	tasks   sync.WaitGroup
}

// NewACME keeps its account and certificates in dir, and answers challenges on
// the listener at addr. It asks for nothing until Start. Close it.
func NewACME(cfg Config, names Names, dir string, addr *net.TCPAddr, log *slog.Logger) *ACME {
	a := &ACME{cfg: cfg, names: names, started: make(chan struct{})}
	a.ctx, a.cancel = context.WithCancel(context.Background())
	logger := zapTo(log)
	issuer := certmagic.ACMEIssuer{
		CA: cmp.Or(cfg.ACMEDirectory, certmagic.LetsEncryptProductionCA), Email: cfg.ACMEEmail, Agreed: true, Logger: logger,
		DisableHTTPChallenge: true, AltTLSALPNPort: addr.Port,
	}
	if !addr.IP.IsUnspecified() {
		issuer.ListenHost = addr.IP.String()
	}
	if cfg.ACMEHook != "" {
		issuer.DNS01Solver = dnsHook(cfg.ACMEHook)
	}
	manager := func(onDemand *certmagic.OnDemandConfig) (m *certmagic.Config) {
		cache := certmagic.NewCache(certmagic.CacheOptions{
			Capacity: 4096, Logger: logger, GetConfigForCert: func(certmagic.Certificate) (*certmagic.Config, error) { return m, nil },
		})
		a.caches = append(a.caches, cache)
		m = certmagic.New(cache, certmagic.Config{
			Storage: &certmagic.FileStorage{Path: dir}, OnDemand: onDemand, Logger: logger, OCSP: certmagic.OCSPConfig{DisableStapling: true},
		})
		m.Issuers = []certmagic.Issuer{certmagic.NewACMEIssuer(m, issuer)}
		return m
	}
	if a.standing = manager(nil); cfg.ACMEHook == "" {
		a.onDemand = manager(&certmagic.OnDemandConfig{DecisionFunc: a.published})
	}
	return a
}

// Start gets the standing certificates in the background, and tries again for as
// long as that fails. The listener must be serving.
func (a *ACME) Start(backend Backend) error {
	a.backend = backend
	close(a.started)
	a.tasks.Go(func() {
		_ = certmagic.CleanStorage(a.ctx, a.standing.Storage, certmagic.CleanStorageOptions{Logger: zap.NewNop(), ExpiredCerts: true})
	})
	names := []string{a.cfg.Domain}
	if a.onDemand == nil {
		names = append(names, "*."+a.cfg.PreviewDomain)
	}
	return a.standing.ManageAsync(a.ctx, names)
}

// Close stops renewing.
func (a *ACME) Close() {
	a.cancel()
	a.tasks.Wait()
	for _, cache := range a.caches {
		cache.Stop()
	}
}

// TLS serves the certificates, and the answers to the authority's challenges.
func (a *ACME) TLS() *tls.Config {
	return &tls.Config{
		NextProtos: []string{"h2", "http/1.1", acmez.ACMETLS1Protocol},
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if _, secure, ok := a.names.find(hello.ServerName); ok && secure && a.onDemand != nil {
				return a.onDemand.GetCertificate(hello)
			}
			return a.standing.GetCertificate(hello)
		},
	}
}

// published keeps strangers from spending the domain's allowance of certificates.
func (a *ACME) published(ctx context.Context, name string) error {
	select {
	case <-a.started:
	default:
		return errors.New("the server is starting")
	}
	t, _, _ := a.names.find(name)
	if _, err := a.backend.Preview(ctx, t.id, t.port, ""); fault.CodeOf(err) != fault.Unauthorized {
		return err
	}
	return nil
}

// dnsHook is the operator's program, which is run as: HOOK present|cleanup NAME VALUE.
type dnsHook string

func (h dnsHook) Present(ctx context.Context, c acme.Challenge) error {
	return h.run(ctx, "present", c)
}

func (h dnsHook) CleanUp(ctx context.Context, c acme.Challenge) error {
	return h.run(context.WithoutCancel(ctx), "cleanup", c)
}

func (h dnsHook) run(ctx context.Context, action string, c acme.Challenge) error {
	ctx, cancel := context.WithTimeout(ctx, hookLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, string(h), action, c.DNS01TXTRecordName()+".", c.DNS01KeyAuthorization())
	cmd.WaitDelay = time.Second
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("--acme-dns-hook %s: %w: %s", action, err, output[max(0, len(output)-1000):])
	}
	return nil
}

// zapTo passes certmagic's warnings and errors to the server's log.
func zapTo(log *slog.Logger) *zap.Logger {
	encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message", ConsoleSeparator: " ", EncodeDuration: zapcore.StringDurationEncoder})
	return zap.New(zapcore.NewCore(encoder, zapcore.AddSync(acmeLog{log}), zapcore.WarnLevel))
}

type acmeLog struct{ *slog.Logger }

func (l acmeLog) Write(line []byte) (int, error) {
	l.Warn("getting a certificate", "error", strings.TrimSpace(string(line)))
	return len(line), nil
}
