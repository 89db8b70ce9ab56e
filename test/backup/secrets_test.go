package backup

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/backup"
	"github.com/torpor-sandbox/torpor/internal/fsck"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestSecretsThroughRekeyLossAndRestore(t *testing.T) {
	service := testserver.NewService(t)
	ctx, g := t.Context(), newGate(t)
	s := testserver.New(t, service.Reachable(testserver.Options{Failpoints: true, Env: []string{g.env}}))
	h, dest, keyFile := hostOf(t, s), filepath.Join(t.TempDir(), "backup"), filepath.Join(s.Data, "secrets.key")
	read := func(path string) []byte {
		data, err := os.ReadFile(path)
		must(t, err)
		return data
	}
	_, err := s.Client.CreateSecret(ctx, api.SecretRequest{Name: "key", Value: "the-value", Auth: api.SecretAuth{Type: "bearer"}, Hosts: []string{testserver.ServiceHost}})
	must(t, err)
	box := s.Create(t, api.CreateRequest{Secrets: map[string]string{"KEY": "key"}, Network: api.Network{AllowOut: []string{testserver.ServiceHost}}})
	_, err = box.Publish(ctx, 3000, api.AccessPrivate)
	must(t, err)
	token, err := box.PreviewToken(ctx, 3000, api.TokenRequest{})
	must(t, err)
	service.Expect(box, "$KEY", "the-value")

	release, exited := g.stop(t, h.command("backup", dest), "backup-commit", 0)
	h.run(1, argv("rekey"), "a backup")
	release()
	must(t, <-exited)

	first := read(keyFile)
	for _, step := range []string{"rotate-key-added", "rotate-key-sealed"} {
		_, exited := g.stop(t, h.command("rekey"), step, 0)
		if s.Kill(); <-exited == nil {
			t.Fatalf("a rotation that died at %s succeeded", step)
		}
		s.Start()
		service.Expect(box, "$KEY", "the-value")
	}
	h.run(0, argv("rekey"), "1 secret ")
	s.Stop()
	h.run(0, argv("rekey"), "1 secret ")
	last := read(keyFile)
	if len(last) != len(first) || bytes.Equal(last, first) {
		t.Fatal("the file does not hold one new key")
	}

	must(t, os.Remove(keyFile))
	s.Start()
	service.Expect(box, "$KEY", "credential_revoked")
	testserver.Refused(t, box.AttachSecret(ctx, "OTHER", "key"), "conflict", "secrets.key")
	h.run(1, argv("rekey"), "no key opens")
	var damaged backup.Result
	h.json(1, &damaged, "backup", dest, "--keep", "1")
	if expectProblems(t, damaged.Problems, finding{file: "secrets.key", cost: fsck.CostSecrets}); len(damaged.Kept) != 2 {
		t.Fatal("the last generation with the key was removed")
	}
	s.Stop()
	expectProblems(t, h.fsck(1).Problems, finding{file: "secrets.key", cost: fsck.CostSecrets})

	// The first generation needs store.key alone, though its secrets.key is long gone.
	h.data = filepath.Join(t.TempDir(), "new")
	h.run(0, argv("restore", dest, "--key", keyOf(s.Data), "--generation", "1"))
	for _, name := range []string{"secrets.key", "gateway-ca.pem"} {
		if info, err := os.Stat(filepath.Join(h.data, name)); err != nil || info.Mode() != 0o600 {
			t.Fatalf("%s: %v, %v", name, info, err)
		}
	}
	if !bytes.Equal(read(filepath.Join(h.data, "gateway-ca.pem")), read(filepath.Join(s.Data, "gateway-ca.pem"))) {
		t.Fatal("the restored server has another certificate authority than its guests trust")
	}
	restored := testserver.New(t, service.Reachable(testserver.Options{Data: h.data}))
	box = restored.Box(t, box.Created)
	service.Expect(box, "$KEY", "the-value")
	again, err := box.PreviewToken(ctx, 3000, api.TokenRequest{})
	if must(t, err); again.Token != token.Token || len(box.State().Network.AllowOut) != 1 {
		t.Fatal("the preview's token or the rules are not as they were")
	}
	if audit, err := restored.Client.SecretAudit(ctx, "key", client.AuditOptions{}); err != nil || len(audit) != 2 {
		t.Fatalf("the audit log has %+v (%v)", audit, err)
	}
}
