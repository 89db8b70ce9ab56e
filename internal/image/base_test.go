package image

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// serveImage points TORPOR_BASE_IMAGE at a two-layer image on loopback.
func serveImage(t *testing.T, arch string) {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	img, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: arch})
	must(t, err)
	img, err = mutate.AppendLayers(img,
		static.NewLayer(archive(file("etc/kept", "lower"), file("etc/changed", "lower"), file("etc/gone", "lower")), types.OCIUncompressedLayer),
		static.NewLayer(archive(file("etc/changed", "upper"), file("etc/.wh.gone", "")), types.OCIUncompressedLayer))
	must(t, err)
	ref, err := name.ParseReference(server.Listener.Addr().String() + "/debian:test")
	must(t, err)
	must(t, remote.Write(ref, img))
	t.Setenv(envImage, ref.String())
	t.Setenv(envMirror, "")
}

// newBase returns a Base whose sandbox calls run and yields a one-file system.
func newBase(t *testing.T, run func(ctx context.Context, log io.Writer) error) Base {
	serveImage(t, runtime.GOARCH)
	return Base{
		CacheDir: filepath.Join(t.TempDir(), "cache"),
		RunInSandbox: func(ctx context.Context, _, _ string, log io.Writer) (io.ReadCloser, error) {
			if err := run(ctx, log); err != nil {
				return nil, err
			}
			return io.NopCloser(bytes.NewReader(archive(file("built", "yes")))), nil
		},
	}
}

func succeed(context.Context, io.Writer) error { return nil }

func wantNames(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	var got []string
	for _, e := range entries {
		got = append(got, e.Name())
	}
	if slices.Sort(want); !slices.Equal(got, want) {
		t.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got %v, want an error about %q", err, part)
		}
	}
}

type writerFunc func(string)

func (f writerFunc) Write(b []byte) (int, error) { f(string(b)); return len(b), nil }

func TestBuildFromOCI(t *testing.T) {
	serveImage(t, runtime.GOARCH)
	// Consulting this helper would fail the pull.
	docker := t.TempDir()
	must(t, os.WriteFile(filepath.Join(docker, "config.json"), []byte(`{"credsStore":"absent"}`), 0o600))
	t.Setenv("DOCKER_CONFIG", docker)

	b := Base{CacheDir: t.TempDir()}
	b.RunInSandbox = func(_ context.Context, image, script string, _ io.Writer) (io.ReadCloser, error) {
		root := mount(t, image)
		wantContent(t, root, map[string]string{"etc/kept": "lower", "etc/changed": "upper"})
		wantNames(t, root+"/etc", "kept", "changed", "hostname", "hosts", "resolv.conf")
		if out, err := exec.Command("sh", "-nc", script).CombinedOutput(); err != nil || !strings.Contains(script, " python3-pip ") {
			t.Errorf("the script is malformed or installs no pip: %v %s", err, out)
		}
		return io.NopCloser(bytes.NewReader(archive(
			file("usr/bin/node", "node"), file("etc/resolv.conf", "nameserver 192.0.2.1"), file("etc/hosts.allow", "kept"),
			file(".torpor/agent", "agent"), file("tmp/junk", ""), file("run/secret", ""),
		))), nil
	}
	img, err := b.Ensure(t.Context())
	must(t, err)
	data, err := os.ReadFile(img.Path)
	must(t, err)
	if img.Size != int64(len(data)) || img.Digest != fmt.Sprintf("%x", sha256.Sum256(data)) {
		t.Errorf("%+v does not describe the file", img)
	}
	root := mount(t, img.Path)
	wantContent(t, root, map[string]string{"usr/bin/node": "node", "etc/resolv.conf": "", "etc/hosts.allow": "kept"})
	for _, dir := range []string{".torpor", "dev", "proc", "sys", "tmp"} {
		wantNames(t, filepath.Join(root, dir))
	}
	wantNames(t, root+"/run", "lock")
}

func TestImageForAnotherCPUIsRefused(t *testing.T) {
	b := newBase(t, succeed)
	serveImage(t, "mips")
	_, err := b.Ensure(t.Context())
	wantError(t, err, "linux/mips", envImage)
}

func TestCacheIsReusedUntilDamaged(t *testing.T) {
	builds := 0
	b := newBase(t, func(context.Context, io.Writer) error { builds++; return nil })
	record := cache{b.CacheDir, recipeKey()}.recordPath()
	img, err := b.Ensure(t.Context())
	must(t, err)
	if again, err := b.Ensure(t.Context()); again != img || builds != 1 {
		t.Fatalf("got %+v (%v) after %d builds, want %+v after one", again, err, builds, img)
	}
	linked := filepath.Join(t.TempDir(), "linked")
	must(t, os.Link(img.Path, linked))
	original := img.Digest

	for i, damage := range []func() error{
		func() error { return os.WriteFile(record, []byte("{"), 0o600) },
		func() error { return os.Remove(img.Path) },
		func() error { return errors.Join(os.Chmod(img.Path, 0o600), os.Truncate(img.Path, 4096)) },
	} {
		must(t, damage())
		must(t, os.MkdirAll(filepath.Join(b.CacheDir, workPrefix+"killed", "rootfs"), 0o700))
		if img, err = b.Ensure(t.Context()); err != nil || builds != i+2 {
			t.Fatalf("damage %d: %v after %d builds", i, err, builds)
		}
		wantNames(t, b.CacheDir, "base.lock", filepath.Base(record), filepath.Base(img.Path))
	}
	if data, err := os.ReadFile(linked); fmt.Sprintf("%x", sha256.Sum256(data)) != original {
		t.Errorf("a rebuild changed a hard-linked image (%v)", err)
	}
}

func TestConcurrentCallersShareOneBuild(t *testing.T) {
	var builds atomic.Int32
	building, waiting := make(chan struct{}, 2), make(chan struct{})
	first := newBase(t, func(context.Context, io.Writer) error {
		builds.Add(1)
		building <- struct{}{}
		<-waiting
		return nil
	})
	onWait := func(f func()) Base {
		b := first
		b.Progress = writerFunc(func(line string) {
			if strings.HasPrefix(line, "Waiting") {
				f()
			}
		})
		return b
	}
	var built Image
	var buildErr error
	var wg sync.WaitGroup
	wg.Go(func() { built, buildErr = first.Ensure(t.Context()); close(building) })
	<-building

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if _, err := onWait(cancel).Ensure(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled wait returned %v", err)
	}
	shared, err := onWait(sync.OnceFunc(func() { close(waiting) })).Ensure(t.Context())
	wg.Wait()
	if must(t, errors.Join(err, buildErr)); shared != built || builds.Load() != 1 {
		t.Errorf("%d builds gave %+v and %+v", builds.Load(), built, shared)
	}
}

func TestFailedBuildShowsItsLogAndLeavesNothing(t *testing.T) {
	b := newBase(t, func(_ context.Context, log io.Writer) error {
		fmt.Fprint(log, "too early\n", strings.Repeat("noise\n", tailLines), "E: Failed to fetch http://me:hunter2@mirror.example/x")
		return errors.New("exit status 100")
	})
	_, err := b.Ensure(t.Context())
	wantError(t, err, "exit status 100", "E: Failed to fetch http://mirror.example/x")
	if strings.Contains(err.Error(), "too early") {
		t.Errorf("the log is not cut to its tail: %v", err)
	}
	wantNames(t, b.CacheDir, "base.lock")
}

func TestCancelledBuildLeavesNothing(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	b := newBase(t, func(ctx context.Context, _ io.Writer) error { cancel(); return ctx.Err() })
	if _, err := b.Ensure(ctx); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	wantNames(t, b.CacheDir, "base.lock")
}

func TestFailedBootstrapFallsBack(t *testing.T) {
	needNamespaces(t)
	b := newBase(t, succeed)
	t.Setenv(envMirror, "file://"+t.TempDir()) // an empty mirror
	if _, err := hostMirror(); err != nil {
		t.Skipf("this host cannot bootstrap: %v", err)
	}
	var said strings.Builder
	b.Progress = &said
	_, err := b.Ensure(t.Context())
	must(t, err)
	for _, want := range []string{"Bootstrapping", "Release", "Pulling", "Built"} {
		if !strings.Contains(said.String(), want) {
			t.Errorf("progress lacks %q:\n%s", want, &said)
		}
	}
}

func TestMethod(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	for _, c := range []struct{ mirror, image, want string }{
		{" http://mirror.example/debian\r\n", "", "debian:trixie-slim, because mmdebstrap is not installed"},
		{"", "images.example/debian:13", "images.example/debian:13, because TORPOR_BASE_IMAGE is set"},
		{"mirror.example", "", "error: TORPOR_DEBIAN_MIRROR: give the http"},
		{"", "Not An Image", "error: TORPOR_BASE_IMAGE must be"},
	} {
		t.Setenv(envMirror, c.mirror)
		t.Setenv(envImage, c.image)
		got, err := Method()
		if err != nil {
			got = "error: " + err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}
