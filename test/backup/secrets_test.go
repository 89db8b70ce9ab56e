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
	holder := storeSecret(t, s)

	// With no sandbox, a backup need not copy an image.
	release, exited := g.stop(t, h.command("backup", dest), "backup-commit")
	h.run(1, argv("rekey"), "a backup")
	release()
	must(t, <-exited)

	box, first := s.Create(t, holder), read(keyFile)
	for _, step := range []string{"rotate-key-added", "rotate-key-sealed"} {
		_, exited := g.stop(t, h.command("rekey"), step)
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
	must(t, box.Delete(ctx))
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
	restored := testserver.New(t, service.Reachable(testserver.Options{Data: h.data}))
	service.Expect(restored.Create(t, holder), "$KEY", "the-value")
}

// storeSecret returns the request for a sandbox that may use the secret, and nothing else.
func storeSecret(t *testing.T, s *testserver.Server) api.CreateRequest {
	hosts := []string{testserver.ServiceHost}
	_, err := s.Client.CreateSecret(t.Context(), api.SecretRequest{Name: "key", Value: "the-value", Auth: api.SecretAuth{Type: "bearer"}, Hosts: hosts})
	must(t, err)
	return api.CreateRequest{Secrets: map[string]string{"KEY": "key"}, Network: api.Network{AllowOut: hosts}}
}

// useEdge gives a sandbox a secret, rules, a private port and an audit log, and
// returns a check of them all for the server that it is restored to.
func useEdge(t *testing.T, s *testserver.Server, service *testserver.Service, box *testserver.Box) (check func(restored *testserver.Server)) {
	ctx, req := t.Context(), storeSecret(t, s)
	must(t, box.AttachSecret(ctx, "KEY", "key"))
	must(t, box.Update(ctx, api.PatchRequest{Network: &req.Network}))
	_, err := box.Publish(ctx, 3000, api.AccessPrivate)
	must(t, err)
	token, err := box.PreviewToken(ctx, 3000, api.TokenRequest{})
	must(t, err)
	service.Expect(box, "$KEY", "the-value")
	authority, err := os.ReadFile(filepath.Join(s.Data, "gateway-ca.pem"))
	must(t, err)
	return func(restored *testserver.Server) {
		if now, _ := os.ReadFile(filepath.Join(restored.Data, "gateway-ca.pem")); !bytes.Equal(now, authority) {
			t.Fatal("the restored server has another certificate authority than its guests' processes trust")
		}
		if audit, err := restored.Client.SecretAudit(ctx, "key", client.AuditOptions{}); err != nil || len(audit) != 1 {
			t.Fatalf("the audit log has %+v (%v)", audit, err)
		}
		box := restored.Box(t, box.Created)
		service.Expect(box, "$KEY", "the-value")
		again, err := box.PreviewToken(ctx, 3000, api.TokenRequest{})
		if must(t, err); again.Token != token.Token || len(box.State().Network.AllowOut) != 1 {
			t.Fatal("the preview's token or the rules are not as they were")
		}
	}
}
