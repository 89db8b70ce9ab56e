package backend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

func TestParseLocation(t *testing.T) {
	env := map[string]string{"AWS_ENDPOINT_URL": "https://env.example", "AWS_DEFAULT_REGION": "north"}
	for text, want := range map[string]string{
		"\ufeff a/b c\r\n":       "dir a/b c",
		"file:///a%20b":          "dir /a b",
		"s3://bucket":            "bucket  https://env.example north",
		"S3://bucket/a/b/":       "bucket a/b/ https://env.example north",
		"":                       "is empty",
		"file://a/b":             "absolute path",
		"gs://bucket":            `scheme "gs"`,
		"s3:/bucket":             "not a bucket name",
		"s3://host:9000/bucket":  "not a bucket name",
		"s3://bucket/a/../b":     "the prefix",
		"s3://id:hunter2@bucket": "must not hold credentials",
		"s3://id:hunter2/@b":     "not a valid URL",
		"s3://bucket?s=hunter2":  `parameter "s"`,

		"s3://bucket/p?endpoint=http://[::1]:9000&region=r": "bucket p/ http://[::1]:9000 r",
		"s3://bucket?endpoint=host:9000":                    "the endpoint must",
		"s3://bucket?endpoint=http://id:hunter2@host":       "the endpoint must",
		"s3://bucket?region=a&region=b":                     "twice",
		"s3://bucket?credentials=hunter2":                   "credentials=instance",
	} {
		loc, err := parseLocation(text, func(name string) string { return env[name] })
		got := fmt.Sprintf("%s %s %v %s", loc.bucket, loc.prefix, loc.endpoint, loc.region)
		if err != nil {
			got = err.Error()
		} else if loc.dir != "" {
			got = "dir " + loc.dir
		}
		if !strings.Contains(got, want) || strings.Contains(got, "hunter2") {
			t.Errorf("%q gives %q, want %q", text, got, want)
		}
	}
}

func FuzzParseLocation(f *testing.F) {
	for _, seed := range []string{"dir", "file:///dir", "s3://bucket/a/b?endpoint=http://host:1&region=r&addressing=path"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		loc, err := parseLocation(text, func(string) string { return "" })
		if err != nil {
			return
		}
		if (loc.dir == "") == (loc.bucket == "") || loc.bucket != "" && loc.endpoint.Host == "" || !fs.ValidPath(loc.prefix+"key") {
			t.Errorf("%q gives %+v", text, loc)
		}
	})
}

// misbehaving returns a bucket whose server does what a real one will not do on demand.
func misbehaving(t *testing.T, serve http.HandlerFunc) Backend {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Last-Modified", "Mon, 02 Jan 2006 15:04:05 GMT")
		serve(w, r)
	}))
	t.Cleanup(server.Close)
	t.Setenv("AWS_ACCESS_KEY_ID", "id")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "secret")
	b, err := Open("s3://bucket?region=r&endpoint="+server.URL, "probe")
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestBrokenBodyIsRetried(t *testing.T) {
	var tries atomic.Int32
	b := misbehaving(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "5")
		_, _ = io.WriteString(w, "whole"[:min(5, 3+tries.Add(1))])
	})
	if data, err := b.Get(t.Context(), "key", 10); err != nil || string(data) != "whole" || tries.Load() != 2 {
		t.Errorf("Get = %q, %v after %d tries", data, err, tries.Load())
	}
}

func TestSlowAnswerIsNotAnOutage(t *testing.T) {
	probed := make(chan struct{}, 16)
	b := misbehaving(t, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "probe") {
			probed <- struct{}{}
			w.WriteHeader(http.StatusNotFound)
			return
		}
		for range 2 { // the second probe shows that the first was taken as a sign of life
			select {
			case <-probed:
			case <-r.Context().Done():
			}
		}
	})
	if err := b.Put(t.Context(), Object{"key", []byte("data")}); err != nil {
		t.Error(err)
	}
}

func TestUnansweredChangesAreInDoubt(t *testing.T) {
	b := misbehaving(t, func(_ http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			panic(http.ErrAbortHandler)
		}
	})
	if err := b.Put(t.Context(), Object{"key", []byte("data")}); !errors.Is(err, ErrInDoubt) {
		t.Errorf("Put: %v", err)
	}
	if b.Delete(t.Context(), "key") == nil {
		t.Error("an unanswered Delete succeeded")
	}
	if _, err := b.Get(t.Context(), "key", 10); err == nil || !strings.Contains(err.Error(), "may still arrive") {
		t.Errorf("Get of a key that may yet be deleted: %v", err)
	}
	if _, err := b.Get(t.Context(), "other", 10); err != nil {
		t.Errorf("Get of another key: %v", err)
	}
}

// A listing that ended early without an error would let a collection miss manifests.
func TestCutListingFails(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	b := misbehaving(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("continuation-token") {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		_, _ = io.WriteString(w, `<ListBucketResult><IsTruncated>true</IsTruncated>
			<NextContinuationToken>t</NextContinuationToken><Contents><Key>d/a</Key></Contents></ListBucketResult>`)
	})
	if _, err := b.List(ctx, "d"); err == nil {
		t.Error("a listing without its second page succeeded")
	}
	cancel()
	if _, err := b.List(ctx, "d"); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled listing: %v", err)
	}
}
