package conformance

import (
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// apiRules takes a paused sandbox.
func apiRules(t *testing.T, s *testserver.Server, box *testserver.Box) {
	w, route := wireKey(t, s), "PUT /sandboxes/"+box.ID+"/network/rules"
	const stored = `{"allow_out":["*.example.com","198.51.100.0/24"],"deny_out":["0.0.0.0/0"],` +
		`"http_rules":[{"action":"deny","host":"api.example.com","methods":["PUT"],"path":"/a/**"}]}`
	reply, _ := w.want(200, route, `{"allow_out":[" *.Example.COM. ","198.51.100.7/24","*.example.com"],"deny_out":["0.0.0.0/0"],
		"http_rules":[{"host":"API.example.com","action":"Deny","methods":["put"],"path":"/a/**"}]}`)
	wantSame(t, "the reply", reply, stored+"\n")

	w.refused(400, route, `{"allow_out":["https://example.com",""],"http_rules":[{"host":"example.com","action":"block"}]}`, "bare host", `allow_out ""`, "http_rules[0]")
	w.refused(400, route, `{"allow_out":`+asJSON(slices.Repeat([]string{"example.com"}, 257))+`}`, "256")
	w.refused(400, route, `{"allowOut":["example.com"]}`, "unknown")
	w.refused(400, route, "", "{}")
	w.refused(400, route, "null", "{}")
	w.refused(409, "PATCH /sandboxes/"+box.ID, `{"network":{}}`, "PUT")
	w.want(204, "PATCH /sandboxes/"+box.ID, `{"name":"renamed"}`)
	listed, _, err := s.Client.List(t.Context(), client.ListOptions{Name: "renamed"})
	testserver.Must(t, err)
	wantSame(t, "the rules after refusals and another change", asJSON(listed[0].Network), stored)
	w.want(200, route, "{}")
	wantSame(t, "the rules", asJSON(box.State().Network), "{}")
}

func apiLogs(t *testing.T, s *testserver.Server, service *testserver.Service) {
	ctx, w := t.Context(), wireKey(t, s)
	secret := serviceSecret(t, s, "logged")
	box := s.Create(t, api.CreateRequest{
		Name: "logger", MemoryMiB: new(256), Secrets: map[string]string{"KEY": "logged"},
		Network: api.Network{AllowOut: []string{testserver.ServiceHost}, HTTPRules: []api.HTTPRule{{Host: testserver.ServiceHost, Action: "deny", Path: "/denied"}}},
	})
	route := "GET /sandboxes/" + box.ID + "/network"
	reply, _ := w.want(200, route, "")
	wantSame(t, "an empty log", reply, `{"data":[],"has_more":false,"next_cursor":null}`+"\n")

	box.Sh(fmt.Sprintf(`curl -sS -H "Authorization: Bearer $KEY" '%[1]s/200?n=[1-55]' %[1]s/404 %[1]s/503; curl -sS %[1]s/denied`, service.URL))
	testserver.Must(t, box.Pause(ctx))
	read := func(opts client.NetworkLogOptions) (events []api.NetworkEvent, pages int) {
		for more := true; more; pages++ {
			page, err := box.NetworkLog(ctx, opts)
			testserver.Must(t, err)
			if events, more = append(events, page.Data...), page.HasMore; more {
				opts.Before = *page.NextCursor
			}
		}
		return events, pages
	}
	// A pause ends every connection, though not all of them before it answers.
	var all []api.NetworkEvent
	testserver.Eventually(t, "both connections are logged", func() bool {
		allowed, _ := read(client.NetworkLogOptions{Verdict: api.VerdictAllowed})
		return len(slices.DeleteFunc(allowed, func(e api.NetworkEvent) bool { return *e.BytesRecv == 0 })) == 2
	})
	all, pages := read(client.NetworkLogOptions{})
	small, _ := read(client.NetworkLogOptions{Limit: 7})
	wantSame(t, "the log in small pages", asJSON(small), asJSON(all))
	wantSame(t, "events and pages", fmt.Sprint(len(all), pages), "60 2")
	blocked, _ := read(client.NetworkLogOptions{Verdict: api.VerdictBlocked})
	if len(blocked) != 1 || blocked[0].MatchRule != "http-rule" || blocked[0].Path != "/denied" || blocked[0].Reason == "" {
		t.Fatalf("the blocked events are %+v", blocked)
	}
	at := blocked[0].TS.Time
	since, _ := read(client.NetworkLogOptions{Since: at})
	before, _ := read(client.NetworkLogOptions{Before: at.In(time.FixedZone("", 3600)).Format(time.RFC3339Nano)})
	if len(since)+len(before) != len(all) || len(before) < 57 || len(since) == 0 {
		t.Errorf("of %d events, %d are before the refusal and %d since", len(all), len(before), len(since))
	}
	for _, query := range []string{"limit=0", "limit=201", "before=-1", "before=soon", "since=7", "verdict=denied"} {
		name, _, _ := strings.Cut(query, "=")
		w.refused(400, route+"?"+query, "", name)
	}
	wantSame(t, "the status", box.State().Status, api.StatusPaused)

	used, err := s.Client.GetSecret(ctx, "logged")
	if testserver.Must(t, err); !used.LastUsedAt.After(secret.CreatedAt.Time) {
		t.Errorf("the secret was last used at %v", used.LastUsedAt)
	}
	testserver.Must(t, box.Delete(ctx))
	testserver.Must(t, s.Client.DeleteSecret(ctx, "logged"))
	w.refused(404, route, "")
	audit := func(opts client.AuditOptions) []api.AuditEvent {
		events, err := s.Client.SecretAudit(ctx, secret.ID, opts)
		testserver.Must(t, err)
		return events
	}
	first := audit(client.AuditOptions{})
	rest := audit(client.AuditOptions{Before: first[len(first)-1].ID})
	wantSame(t, "the audit's pages, errors and 5xx",
		fmt.Sprint(len(first), len(rest), len(audit(client.AuditOptions{Status: "errors"})), len(audit(client.AuditOptions{Status: "5xx"}))), "50 7 2 1")
	last := first[0]
	wantSame(t, "the last request", fmt.Sprintln(last.SandboxName, last.Method, last.Host, last.Path, last.Status, last.UpstreamStatus, rest[0].Path),
		"logger GET "+testserver.ServiceHost+" /503 503 503 /200\n")
	w.refused(400, "GET /secrets/"+secret.ID+"/audit?status=200&before=x&limit=201", "", "status", "before", "limit")
}

// apiPreviews takes a paused sandbox.
func apiPreviews(t *testing.T, s *testserver.Server, box *testserver.Box) {
	ctx, w, path := t.Context(), wireKey(t, s), " /sandboxes/"+box.ID+"/preview-ports"
	reply, _ := w.want(200, "GET"+path, "")
	wantSame(t, "no ports", reply, `{"ports":[],"preview_access":"public"}`+"\n")
	publish := func(port int, access, want api.Access) api.PreviewPort {
		t.Helper()
		got, err := box.Publish(ctx, port, access)
		if testserver.Must(t, err); got.Port != port || got.Access != want {
			t.Fatalf("publishing %d as %q gave %+v", port, access, got)
		}
		return got
	}
	publish(65535, "", api.AccessPublic)
	testserver.Must(t, box.Update(ctx, api.PatchRequest{PreviewAccess: "private"}))
	publish(65535, "", api.AccessPublic)
	port := publish(1024, "", api.AccessPrivate)
	publish(65535, api.AccessPrivate, api.AccessPrivate)
	if address, err := url.Parse(port.URL); err != nil || address.Hostname() != "1024-"+box.ID+".localhost" {
		t.Errorf("the URL is %s", port.URL)
	}
	for _, body := range []string{`{}`, `{"port":1023}`, `{"port":65536}`, `{"port":49983}`, `{"port":"3000"}`} {
		w.refused(400, "POST"+path, body, "port")
	}
	w.refused(400, "POST"+path, `{"port":3000,"access":"legacy_public"}`, "access")
	w.refused(400, "DELETE"+path+"/http", "", "number")
	w.refused(404, "POST"+path+"/3000/token", "", "publish")
	w.refused(404, "POST"+path+"/3000/token/rotate", "", "publish")
	for _, body := range []string{`{"expires_in_seconds":0}`, `{"expires_in_seconds":604801}`} {
		w.refused(400, "POST"+path+"/1024/token/rotate", body, "expires_in_seconds")
	}

	reply, _ = w.want(200, "POST"+path+"/1024/token", "")
	lasting := fromJSON[api.PreviewToken](t, reply)
	wantSame(t, "the token", lasting, api.PreviewToken{
		Port: 1024, Access: api.AccessPrivate, TokenVersion: 1, PreviewAccess: "private", Token: lasting.Token, URL: port.URL,
		Header: "X-Superserve-Preview-Token", QueryParam: "superserve_preview_token", SignedURL: port.URL + "/?superserve_preview_token=" + lasting.Token,
	})
	brief, err := box.PreviewToken(ctx, 1024, api.TokenRequest{ExpiresInSeconds: new(604800)})
	if testserver.Must(t, err); time.Until(brief.ExpiresAt.Time).Round(24*time.Hour) != 7*24*time.Hour {
		t.Errorf("a week's token expires at %v", brief.ExpiresAt)
	}
	rotated, err := box.RotatePreviewToken(ctx, 1024, api.TokenRequest{})
	if testserver.Must(t, err); rotated.Token == lasting.Token || rotated.TokenVersion != 2 || publish(1024, "", api.AccessPrivate).TokenVersion != 2 {
		t.Errorf("a rotation gave %+v", rotated)
	}
	w.want(204, "DELETE"+path+"/1024", "")
	w.want(204, "DELETE"+path+"/1024", "")
	publish(1024, "", api.AccessPrivate)
	if again, err := box.PreviewToken(ctx, 1024, api.TokenRequest{}); err != nil || again.Token == lasting.Token || again.Token == rotated.Token {
		t.Errorf("a port that is published again has an old token (%v)", err)
	}

	for n := 2125; n >= 2000; n-- {
		publish(n, "", api.AccessPrivate)
	}
	w.refused(409, "POST"+path, `{"port":3000}`, "128")
	publish(2000, api.AccessPublic, api.AccessPublic)
	previews, err := box.Previews(ctx)
	if testserver.Must(t, err); len(previews.Ports) != 128 || !slices.IsSortedFunc(previews.Ports, func(a, b api.PreviewPort) int { return a.Port - b.Port }) {
		t.Errorf("the ports are %+v", previews.Ports)
	}
}
