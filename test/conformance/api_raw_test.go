package conformance

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

// wire makes raw requests, for tests of shapes that the SDK hides.
type wire struct {
	t      *testing.T
	s      *testserver.Server
	header http.Header
}

// wireWith sends the given header names and values, and no others.
func wireWith(t *testing.T, s *testserver.Server, pairs ...string) wire {
	w := wire{t, s, http.Header{}}
	for i := 0; i < len(pairs); i += 2 {
		w.header.Set(pairs[i], pairs[i+1])
	}
	return w
}

func wireKey(t *testing.T, s *testserver.Server) wire {
	return wireWith(t, s, api.HeaderAPIKey, s.Key)
}

func wireToken(t *testing.T, s *testserver.Server, box *testserver.Box) wire {
	return wireWith(t, s, api.HeaderAccessToken, box.Created.AccessToken)
}

// open sends a request such as "GET /health" and leaves its reply unread.
func (w wire) open(route, body string) *http.Response {
	w.t.Helper()
	method, path, _ := strings.Cut(route, " ")
	req, err := http.NewRequestWithContext(w.t.Context(), method, w.s.URL+path, strings.NewReader(body))
	testserver.Must(w.t, err)
	req.Header, req.Host = w.header.Clone(), w.header.Get("Host")
	req.Header.Set("Content-Type", "application/json")
	resp, err := w.s.Client.HTTP.Do(req)
	testserver.Must(w.t, err)
	w.t.Cleanup(func() { resp.Body.Close() })
	return resp
}

// want checks a reply's status, and returns its body and headers.
func (w wire) want(status int, route, body string) (string, http.Header) {
	w.t.Helper()
	resp := w.open(route, body)
	data, err := io.ReadAll(resp.Body)
	testserver.Must(w.t, err)
	if resp.StatusCode != status {
		w.t.Errorf("%.200s %.200s answered %d, want %d: %.500s", route, body, resp.StatusCode, status, data)
	}
	return string(data), resp.Header
}

var wireCodes = map[int]string{400: "bad_request", 401: "unauthorized", 404: "not_found", 405: "bad_request", 409: "conflict", 413: "too_large"}

// refused checks for the error envelope, with a message that has each of words.
func (w wire) refused(status int, route, body string, words ...string) {
	w.t.Helper()
	text, _ := w.want(status, route, body)
	got := fromJSON[api.ErrorBody](w.t, text).Error
	for _, word := range append(words, "") {
		if got.Code != wireCodes[status] || got.Message == "" || !strings.Contains(got.Message, word) {
			w.t.Errorf("%.200s %.200s: got %+v, want %s with %q", route, body, got, wireCodes[status], words)
			return
		}
	}
}

func fromJSON[T any](t *testing.T, text string) (v T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &v); err != nil {
		t.Fatalf("%v in %.500q", err, text)
	}
	return v
}

func asJSON(v any) string {
	data, _ := json.Marshal(v)
	return string(data)
}

func wantSame[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %.500s, want %.500s", what, asJSON(got), asJSON(want))
	}
}
