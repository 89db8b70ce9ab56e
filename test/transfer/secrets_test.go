package transfer

import (
	"bytes"
	"crypto/ed25519"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/export"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func TestRulesMoveAndValuesDoNot(t *testing.T) {
	service, ctx := testserver.NewService(t), t.Context()
	a, b := testserver.New(t, service.Reachable(testserver.Options{})), testserver.New(t, service.Reachable(testserver.Options{}))
	for s, value := range map[*testserver.Server]string{a: "value-of-a", b: "value-of-b"} {
		_, err := s.Client.CreateSecret(ctx, api.SecretRequest{Name: "key", Value: value, Auth: api.SecretAuth{Type: "bearer"}, Hosts: []string{testserver.ServiceHost}})
		must(t, err)
	}
	rules := api.Network{AllowOut: []string{testserver.ServiceHost}, HTTPRules: []api.HTTPRule{{Host: testserver.ServiceHost, Action: "deny", Path: "/denied"}}}
	source := a.Create(t, api.CreateRequest{MemoryMiB: new(256), DiskMiB: new(1024), Network: rules, Secrets: map[string]string{"KEY": "key"}})
	source.Sh("echo $KEY >held")
	_, err := source.Publish(ctx, 3000, api.AccessPublic)
	must(t, err)
	path := filepath.Join(t.TempDir(), "box.torpor")
	// A whole export holds the template, and takes ten times as long.
	kind := api.ImportKindFiles
	if os.Getenv("TORPOR_TEST_LONG") != "" {
		kind = api.ImportKindWhole
	}
	run(t, a.CLI("export", source.ID, path, fmt.Sprint("--files-only=", kind == api.ImportKindFiles)), 0)
	open := func() io.Reader {
		f, err := os.Open(path)
		must(t, err)
		t.Cleanup(func() { f.Close() })
		return f
	}
	r, err := export.NewReader(open())
	must(t, err)
	want := []export.Secret{{EnvKey: "KEY", ID: r.Manifest.Settings.Secrets[0].ID, Name: "key", StandIns: []string{source.Sh("cat held")}}}
	if !reflect.DeepEqual(r.Manifest.Settings.Secrets, want) {
		t.Fatalf("the export has %+v", r.Manifest.Settings.Secrets)
	}

	home, result := importFile(t, a, open(), kind)
	if result.UnattachedSecrets != nil {
		t.Fatalf("its own server did not attach %+v", result.UnattachedSecrets)
	}
	service.Expect(home, "$(cat held)", "value-of-a")

	must(t, os.WriteFile(filepath.Join(b.Data, "trusted-servers"), []byte(result.Signer), 0o600))
	moved, result := importFile(t, b, open(), kind)
	previews, err := moved.Previews(ctx)
	must(t, err)
	if !reflect.DeepEqual(moved.Created.Network, rules) || moved.Created.Secrets != nil || len(previews.Ports) != 0 ||
		!reflect.DeepEqual(result.UnattachedSecrets, []api.Binding{{EnvKey: "KEY", SecretName: "key"}}) {
		t.Fatalf("imported as %+v, with the ports %+v", result, previews.Ports)
	}
	service.Expect(moved, "$(cat held)$KEY", want[0].StandIns[0])
	must(t, moved.AttachSecret(ctx, "KEY", "key"))
	service.Expect(moved, "$(cat held)", "value-of-b")
	refusesBadSettings(t, b)
}

func refusesBadSettings(t *testing.T, s *testserver.Server) {
	standIn := strings.Repeat("s", 32)
	for word, change := range map[string]func(*export.Settings){
		"deny_out":        func(s *export.Settings) { s.Network.DenyOut = []string{"example.com"} },
		"list of secrets": func(s *export.Settings) { s.Secrets = []export.Secret{{EnvKey: "A", Name: "a"}} },
		"secrets is not": func(s *export.Settings) {
			s.Secrets = []export.Secret{{EnvKey: "A", Name: "a", StandIns: []string{"e"}}}
		},
		"not valid": func(s *export.Settings) {
			s.Secrets = []export.Secret{{EnvKey: "A", Name: "a", StandIns: []string{standIn}}, {EnvKey: "B", Name: "b", StandIns: []string{standIn}}}
		},
	} {
		m := export.Manifest{Settings: export.Settings{Name: "x", VCPU: 1, MemoryMiB: 256, DiskMiB: 1024}, Parts: []export.Part{{Name: export.ChangesPart, Size: 1024}}}
		change(&m.Settings)
		var file bytes.Buffer
		w, err := export.NewWriter(&file, ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)), m)
		must(t, err)
		must(t, w.Write(export.ChangesPart, func(io.Writer) error { return nil }))
		must(t, w.Close())
		expectRefusal(t, s, &file, word)
	}
}
