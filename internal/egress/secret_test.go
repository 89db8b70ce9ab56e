package egress

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"testing"
)

func parseAuth(t testing.TB, text string) (auth Auth) {
	if err := json.Unmarshal([]byte(text), &auth); err != nil {
		t.Fatal(err)
	}
	return auth
}

func TestNormalizeSecret(t *testing.T) {
	for _, c := range [][3]string{
		{`{"type":"Bearer"}`, "X.com *.api.x.com", ""},
		{`{"per_host":[{"hosts":["a.x.com"],"type":"basic"},{"hosts":["b.x.com"],"type":"bearer"}]}`, "*.x.com", ""},
		{`{"type":"bearer"}`, "", "1 to 16"},
		{`{"type":"bearer"}`, "*.co.uk", "anyone can have a name"},
		{`{"type":"bearer"}`, "*.github.io", "anyone can have a name"},
		{`{"type":"bearer"}`, "1.2.3.4", "not a host name"},
		{`{"type":"digest"}`, "x.com", "want bearer"},
		{`{"type":"bearer","header":"X"}`, "x.com", "belong to type api-key"},
		{`{"type":"api-key"}`, "x.com", "want a header name"},
		{`{"type":"api-key","header":"host"}`, "x.com", "cannot carry a secret"},
		{`{"type":"api-key","header":"X","prefix":"a\r\nB: "}`, "x.com", "control character"},
		{`{"type":"basic","username":"a:b"}`, "x.com", "no colon"},
		{`{"type":"custom","headers":{"X":"fixed"}}`, "x.com", "must contain"},
		{`{"type":"custom","headers":{"X":"{{value}}","x":"{{value}}"}}`, "x.com", "twice"},
		{`{"per_host":[{"hosts":["y.com"],"type":"bearer"}]}`, "x.com", "not among"},
		{`{"per_host":[{"hosts":["*.x.com"],"type":"basic"},{"hosts":["a.x.com"],"type":"bearer"}]}`, "*.x.com", "overlaps"},
	} {
		_, _, err := NormalizeSecret(parseAuth(t, c[0]), strings.Fields(c[1]))
		if (err == nil) != (c[2] == "") || err != nil && !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%q: %v", c, err)
		}
	}
}

func TestValueStaysHidden(t *testing.T) {
	policy := Policy{Bindings: []Binding{{Value: "hunter2"}}}
	var out strings.Builder
	fmt.Fprintf(&out, "%v %+v %#v %s %q", policy, policy, policy, policy.Bindings, policy.Bindings)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "policy", policy, "value", policy.Bindings[0].Value)
	_, err := ParseValue("hunter2\nmore")
	if fmt.Fprint(&out, err); err == nil || strings.Contains(out.String(), "hunter2") {
		t.Error(out.String())
	}
}

func basic(pair string) string {
	return "Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(pair))
}

const perHost = `{"per_host":[{"hosts":["a.x.com"],"type":"bearer"},{"hosts":["b.x.com"],"type":"basic","username":"git"}]}`

func TestSwap(t *testing.T) {
	for _, c := range []struct{ auth, host, sent, want string }{
		{`{"type":"bearer"}`, "a.x.com", "Authorization: bearer  STAND", "Authorization: Bearer re$1al"},
		{`{"type":"bearer"}`, "a.x.com", "Authorization: token OLD", "Authorization: Bearer re$1al"},
		{`{"type":"bearer"}`, "a.x.com", "Authorization: Bearer STANDx", ""},
		{`{"type":"bearer"}`, "a.x.com", "X-Note: Bearer STAND", ""},
		{`{"type":"bearer"}`, "a.b.x.com", "Authorization: Bearer STAND", HostMismatch},
		{`{"type":"bearer"}`, "x.com", basic("me:STAND"), HostMismatch},
		{`{"type":"bearer"}`, "x.com", "Authorization: Bearer mine", ""},
		{`{"type":"basic"}`, "a.x.com", basic("me:STAND"), basic("me:re$1al")},
		{`{"type":"basic"}`, "a.x.com", basic(":STAND"), basic("x:re$1al")},
		{`{"type":"basic"}`, "a.x.com", basic("STAND:"), basic("x:re$1al")},
		{`{"type":"api-key","header":"x-key","prefix":"Key "}`, "a.x.com", "X-Key: Key STAND", "X-Key: Key re$1al"},
		{`{"type":"api-key","header":"x-key"}`, "a.x.com", "X-Key: <b>STAND", "X-Key: re$1al"},
		{`{"type":"custom","headers":{"A":"k={{ value }};{{value}}","B":"{{ value }}"}}`, "a.x.com", "B: STAND", "A: k=re$1al;re$1al\r\nB: re$1al"},
		{perHost, "a.x.com", "Authorization: Bearer STAND", "Authorization: Bearer re$1al"},
		{perHost, "b.x.com", basic("me:STAND"), basic("git:re$1al")},
		{perHost, "b.x.com", "Authorization: Bearer STAND", ""},
		{perHost, "c.x.com", "Authorization: Bearer STAND", HostMismatch},
	} {
		live := Binding{SecretID: "s", StandIns: []string{"STAND", "OLD"}, Hosts: []string{"*.x.com"}, Auth: parseAuth(t, c.auth), Value: "re$1al"}
		detached := live // and then attached again
		detached.Value, detached.Refusal = "", TokenRevoked
		name, value, _ := strings.Cut(c.sent, ": ")
		header := http.Header{name: {value}}
		uses, _ := Keyring{detached, live}.Swap(c.host, header)
		var wire strings.Builder
		_ = header.Write(&wire)
		got := strings.TrimSpace(wire.String())
		if len(uses) == 0 && got == c.sent {
			got = ""
		} else if len(uses) == 1 && uses[0].Refusal != "" {
			got = uses[0].Refusal
		}
		if got != c.want {
			t.Errorf("%+v: got %q, %v", c, got, uses)
		}
	}
}

// Whatever a guest sends, the value goes only to its hosts, in a header of a fixed form.
func FuzzSwap(f *testing.F) {
	f.Add("a.x.com", "Authorization", "Bearer STAND")
	f.Add("b.x.com", "Authorization", basic("me:STAND")[len("Authorization: "):])
	keys := Keyring{{StandIns: []string{"STAND"}, Hosts: []string{"*.x.com"}, Auth: parseAuth(f, perHost), Value: "real"}}
	f.Fuzz(func(t *testing.T, host, name, value string) {
		header := http.Header{}
		header.Set(name, value)
		uses, undo := keys.Swap(host, header)
		want := map[string]string{"a.x.com": "Authorization: Bearer real", "b.x.com": basic("git:real")}[host]
		if got := header.Get(name); len(header) != 1 || got != value && (len(uses) != 1 || len(undo) == 0 || http.CanonicalHeaderKey(name)+": "+got != want) {
			t.Fatalf("the header became %v", header)
		}
	})
}
