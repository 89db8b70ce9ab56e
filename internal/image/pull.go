package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

func baseReference() (name.Reference, error) {
	ref, err := name.ParseReference(cmp.Or(setting(envImage), defaultImage))
	if err != nil {
		return nil, fmt.Errorf("%s must be an image reference such as %s: %s", envImage, defaultImage, redact(err.Error()))
	}
	return ref, nil
}

// pull flattens an OCI image into a new ext4 image at path. It is anonymous:
// the server must not run the credential helpers that ~/.docker names.
func pull(ctx context.Context, ref name.Reference, path string, p *progress) (err error) {
	want := v1.Platform{OS: "linux", Architecture: runtime.GOARCH}
	img, err := remote.Image(ref, remote.WithContext(ctx), remote.WithAuth(authn.Anonymous), remote.WithPlatform(want))
	if err != nil {
		return err
	}
	// The platform option only chooses from an index.
	config, err := img.ConfigFile()
	if err != nil {
		return err
	}
	if got := config.Platform(); got != nil && !got.Satisfies(want) {
		return fmt.Errorf("the image is for %s, not %s", got, want)
	}
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	files := mutate.Extract(img)
	defer files.Close()
	return convert(p.counted(files), f, baseFixtures)
}

// fromOCI builds the base system in a sandbox started from ref, whose image it
// keeps at scratch meanwhile.
func (b Base) fromOCI(ctx context.Context, ref name.Reference, scratch string, dst *os.File, p *progress) error {
	if b.RunInSandbox == nil {
		return errors.New("no sandbox engine is available to install the packages")
	}
	p.begin("Pulling %s", ref)
	if err := pull(ctx, ref, scratch, p); err != nil {
		return fmt.Errorf("pull (%s names another image): %w", envImage, err)
	}
	p.begin("Installing packages in a sandbox")
	files, err := b.RunInSandbox(ctx, scratch, script(packages), p)
	if err != nil {
		return fmt.Errorf("install packages: %w", err)
	}
	return errors.Join(convert(p.counted(files), dst, baseFixtures), files.Close())
}
