package release

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// Official is where Firecracker's makers publish its releases.
const Official = "https://github.com/firecracker-microvm/firecracker/releases/download"

const (
	maxArchiveBytes  = 256 << 20
	maxChecksumBytes = 64 << 10
	maxRedirects     = 10
	// stallLimit is how long a download may bring nothing.
	stallLimit = time.Minute
	heartbeat  = 2 * time.Second
)

type mirror struct {
	// url is that of the pinned release's directory. It may hold credentials.
	url    *url.URL
	client *http.Client
	stall  time.Duration
}

func parseMirror(text string) (mirror, error) {
	u, err := url.Parse(strings.TrimSpace(text))
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" {
		// The value is not quoted, as it may hold a password.
		return mirror{}, fmt.Errorf("the mirror must be an http or https URL that has %s/%s under it", Pinned, archiveName)
	}
	return mirror{url: u.JoinPath(Pinned), client: &http.Client{CheckRedirect: checkRedirect}, stall: stallLimit}, nil
}

// checkRedirect keeps a download on TLS, which is all that vouches for the checksum.
func checkRedirect(req *http.Request, via []*http.Request) error {
	if len(via) > maxRedirects {
		return fmt.Errorf("more than %d redirects", maxRedirects)
	}
	if via[len(via)-1].URL.Scheme == "https" && req.URL.Scheme != "https" {
		return errors.New("redirected from https to plain http")
	}
	return nil
}

// shown returns a file's URL without credentials.
func (m mirror) shown(name string) string {
	u := m.url.JoinPath(name)
	u.User, u.RawQuery = nil, ""
	return u.String()
}

// download writes the archive to w, and fails unless it matches the checksum published beside it.
func (m mirror) download(ctx context.Context, w, progress io.Writer) error {
	fmt.Fprintln(progress, "Downloading", m.shown(archiveName))
	var published bytes.Buffer
	if err := m.get(ctx, checksumName, maxChecksumBytes, &published, io.Discard); err != nil {
		return err
	}
	want, ok := parseChecksum(published.String())
	if !ok {
		return fmt.Errorf("%s holds no SHA-256 checksum of %s; try another --mirror", m.shown(checksumName), archiveName)
	}
	hash := sha256.New()
	if err := m.get(ctx, archiveName, maxArchiveBytes, io.MultiWriter(w, hash), progress); err != nil {
		return err
	}
	if got := hash.Sum(nil); !bytes.Equal(got, want) {
		return fmt.Errorf("%s does not match its published checksum (it is %x, not %x), so nothing was installed; try again, or another --mirror",
			archiveName, got, want)
	}
	fmt.Fprintf(progress, "It matches its published checksum, SHA-256 %x\n", want)
	return nil
}

// parseChecksum finds the archive's checksum in the output of sha256sum.
func parseChecksum(text string) (sum []byte, ok bool) {
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		if fields := strings.Fields(line); len(fields) == 2 && strings.TrimPrefix(fields[1], "*") == archiveName {
			sum, err := hex.DecodeString(fields[0])
			return sum, err == nil && len(sum) == sha256.Size
		}
	}
	return nil, false
}

// get copies a file of at most limit bytes to w.
func (m mirror) get(ctx context.Context, name string, limit int64, w, progress io.Writer) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := time.AfterFunc(m.stall, func() { cancel(fmt.Errorf("nothing came for %s", m.stall)) })
	defer stalled.Stop()
	failed := func(err error) error {
		if u, ok := errors.AsType[*url.Error](err); ok {
			err = u.Err // Its own text has the URL, credentials included.
		}
		return fmt.Errorf("download %s: %w; try again, or name another source with --mirror", m.shown(name), err)
	}

	req, err := http.NewRequestWithContext(ctx, http.MethodGet, m.url.JoinPath(name).String(), nil)
	if err != nil {
		return failed(err)
	}
	// Some servers label a .tgz as gzip-encoded, and Go would then decompress it.
	req.Header.Set("Accept-Encoding", "identity")
	resp, err := m.client.Do(req)
	if err != nil {
		return failed(err)
	}
	defer resp.Body.Close()
	tooLarge := fmt.Errorf("it is larger than the limit of %d KiB", limit>>10)
	if resp.StatusCode != http.StatusOK {
		return failed(fmt.Errorf("the server answered %d %s", resp.StatusCode, http.StatusText(resp.StatusCode)))
	} else if resp.ContentLength > limit {
		return failed(tooLarge)
	}

	buffer := make([]byte, 64<<10)
	for done, told := int64(0), time.Now(); ; {
		n, readErr := resp.Body.Read(buffer)
		stalled.Reset(m.stall)
		if done += int64(n); done > limit {
			return failed(tooLarge)
		}
		if _, err := w.Write(buffer[:n]); err != nil {
			return err
		}
		if errors.Is(readErr, io.EOF) {
			return nil
		} else if readErr != nil {
			return failed(readErr)
		}
		if time.Since(told) >= heartbeat {
			told = time.Now()
			fmt.Fprintln(progress, " ", amount(done, resp.ContentLength))
		}
	}
}

// amount words the progress of a download whose total is negative if not known.
func amount(done, total int64) string {
	if total < 0 {
		return fmt.Sprintf("%.1f MiB", float64(done)/(1<<20))
	}
	return fmt.Sprintf("%.1f of %.1f MiB", float64(done)/(1<<20), float64(total)/(1<<20))
}
