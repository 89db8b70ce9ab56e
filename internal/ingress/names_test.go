package ingress

import (
	"net/http"
	"strings"
	"testing"
)

const sandboxID = "0b9e6f1c-5d0a-4c55-9f3e-2a7d8c41e6b2"

func TestHostsAreTheAPIsOrPreviews(t *testing.T) {
	const label = "3000-" + sandboxID
	const api, preview, nothing = "the API", "a preview", "nothing"
	for names, hosts := range map[Names]map[string]string{
		{}: {
			"127.0.0.1:7700": api, "[::1]:7700": api, "localhost": api, "": api, "boxd-" + sandboxID + ".localhost": api,
			label + ".localhost:7700": preview, strings.ToUpper(label) + ".LOCALHOST.": preview,
			label: nothing, label + ".example.com": nothing, label + ".a.localhost": nothing,
		},
		{Domain: "a.test", PreviewDomain: "a.test"}: {
			"a.test": api, "boxd-" + sandboxID + ".a.test": api, label + ".a.test:443": preview, label + ".localhost": preview,
		},
		{Domain: "a.test", PreviewDomain: "p.a.test"}: {
			"a.test": api, label + ".p.a.test": preview, label + ".a.test": nothing, "p.a.test": nothing, "www.p.a.test": nothing,
		},
		{Domain: "api.a.test", PreviewDomain: "a.test"}: {"api.a.test": api, label + ".a.test": preview, "a.test": nothing},
	} {
		for host, want := range hosts {
			got := api
			if _, _, found := names.find(host); found {
				got = preview
			} else if names.IsPreview(host) {
				got = nothing
			}
			if got != want {
				t.Errorf("under %+v, %q is %s, want %s", names, host, got, want)
			}
		}
	}
}

func TestPreviewURL(t *testing.T) {
	const label = "3000-" + sandboxID
	for _, test := range []struct {
		names      Names
		host, want string
	}{
		{Names{LocalPort: 7700}, "torpor", "http://" + label + ".localhost:7700"},
		{Names{LocalPort: 7700}, "localhost:9000", "http://" + label + ".localhost:9000"},
		{Names{LocalPort: 7700}, "localhost:1/x", "http://" + label + ".localhost:7700"},
		{Names{PreviewDomain: "a.test", Port: 443}, "localhost:7700", "https://" + label + ".a.test"},
		{Names{PreviewDomain: "a.test", Port: 8443}, "a.test", "https://" + label + ".a.test:8443"},
	} {
		if got := test.names.PreviewURL(&http.Request{Host: test.host}, sandboxID, 3000); got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
}

func FuzzFind(f *testing.F) {
	for _, seed := range []string{"3000-", "03000-", "+3000-", "65536-", "3000-{", "3000-urn:uuid:"} {
		f.Add(seed + sandboxID + ".a.test:443")
	}
	names := Names{Domain: "api.test", PreviewDomain: "a.test"}
	f.Fuzz(func(t *testing.T, host string) {
		target, _, ok := names.find(host)
		if name := hostname(host); ok && (!names.IsPreview(host) || (name != target.label()+".a.test" && name != target.label()+".localhost")) {
			t.Fatalf("%q was taken for %+v", host, target)
		}
	})
}

func TestConfig(t *testing.T) {
	got, port, err := Config{Domain: " Bücher.Example.:8443 ", ACMEEmail: "admin@example.com"}.Check()
	if err != nil || port != 8443 || got.Domain != "xn--bcher-kva.example" || got.PreviewDomain != got.Domain || got.Listen != ":8443" {
		t.Errorf("got %+v, port %d, %v", got, port, err)
	}
	for _, domain := range []string{"https://a.test", "*.a.test", "a.test/", "a..test", "a.test:0", "a.test:x", "192.0.2.1", "a b", " ", strings.Repeat("a.", 110) + "test"} {
		if _, _, err := (Config{Domain: domain, Listen: Proxied}).Check(); err == nil || !strings.Contains(err.Error(), "must be a host name") {
			t.Errorf("the domain %q: %v", domain, err)
		}
	}
	for cfg, words := range map[Config][]string{
		{CertFile: "c"}:                                         {"need --domain"},
		{Domain: "a.test", CertFile: "c"}:                       {"go together"},
		{Domain: "a.test", KeyFile: "k", ACMEEmail: "a@a.test"}: {"choose one"},
		{Domain: "a.test", Listen: Proxied, CertFile: "c"}:      {"leaves HTTPS to a proxy"},
		{Domain: "a.test", ACMEHook: "true"}:                    {"needs certificates", "need --acme-email"},
		{Domain: "a.test", PreviewDomain: "*.p.test", ACMEEmail: "me", ACMEDirectory: "http://ca.test", ACMEHook: "/missing"}: {
			"--preview-domain", "--acme-email", "--acme-directory", "--acme-dns-hook",
		},
	} {
		_, _, err := cfg.Check()
		for _, word := range words {
			if err == nil || !strings.Contains(err.Error(), word) {
				t.Errorf("%+v: %v, want %q", cfg, err, word)
			}
		}
	}
}
