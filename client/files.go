package client

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"strconv"

	"github.com/torpor-sandbox/torpor/api"
)

// Download is a file or an archive on its way from a sandbox. Close it.
type Download struct {
	io.ReadCloser
	// Size is -1 for an archive.
	Size int64
	Mode fs.FileMode
	// Archive is set if the path is a directory.
	Archive bool
}

// Open streams a regular file.
func (s *Sandbox) Open(ctx context.Context, path string) (*Download, error) {
	return s.download(ctx, path, "")
}

// OpenZip streams a directory as a zip, under its own name and without symbolic
// links. A regular file comes as it is.
func (s *Sandbox) OpenZip(ctx context.Context, path string) (*Download, error) {
	return s.download(ctx, path, "zip")
}

// OpenTar streams a directory's contents as a tar. A regular file comes as it is.
func (s *Sandbox) OpenTar(ctx context.Context, path string) (*Download, error) {
	return s.download(ctx, path, "tar")
}

func (s *Sandbox) download(ctx context.Context, path, format string) (*Download, error) {
	resp, err := s.client.send(ctx, s.inside(http.MethodGet, "/files", params("path", path, "format", format)))
	if err != nil {
		return nil, err
	}
	mode, _ := strconv.ParseUint(resp.Header.Get(api.HeaderFileMode), 8, 32)
	d := &Download{ReadCloser: resp.Body, Size: resp.ContentLength, Mode: fs.FileMode(mode).Perm()}
	if d.Archive = resp.Header.Get("Content-Type") != "application/octet-stream"; d.Archive {
		d.Size = -1
	}
	return d, nil
}

// ReadFile returns a whole file.
func (s *Sandbox) ReadFile(ctx context.Context, path string) ([]byte, error) {
	file, err := s.Open(ctx, path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

// WriteFile stores what r holds, making parents. The file is on disk when it
// returns, and an error leaves the old one. A mode of zero keeps the old file's
// permissions, or gives a new one 0644.
func (s *Sandbox) WriteFile(ctx context.Context, path string, r io.Reader, mode fs.FileMode) (api.Written, error) {
	what := s.inside(http.MethodPost, "/files", params("path", path))
	if what.body = r; mode != 0 {
		what.query.Set("mode", fmt.Sprintf("%o", mode.Perm()))
	}
	return fetch[api.Written](ctx, s.client, what)
}

// WriteTar unpacks a tar into a directory, making it if need be.
func (s *Sandbox) WriteTar(ctx context.Context, dir string, r io.Reader) (api.Written, error) {
	what := s.inside(http.MethodPost, "/files", params("path", dir, "format", "tar"))
	what.body = r
	return fetch[api.Written](ctx, s.client, what)
}

// ListDir returns a page of a directory in name order, and how many entries it has.
func (s *Sandbox) ListDir(ctx context.Context, path string, page Page) (entries []api.FileInfo, total int, err error) {
	query := params("path", path, "limit", page.Limit, "offset", page.Offset)
	listing, total, err := fetchPage[api.Listing](ctx, s.client, s.inside(http.MethodGet, "/files/list", query))
	return listing.Entries, total, err
}

// Stat describes a file, without following a symbolic link.
func (s *Sandbox) Stat(ctx context.Context, path string) (api.FileInfo, error) {
	return fetch[api.FileInfo](ctx, s.client, s.inside(http.MethodGet, "/files/stat", params("path", path)))
}

// Mkdir makes a directory and its parents, if they are missing.
func (s *Sandbox) Mkdir(ctx context.Context, path string) error {
	return s.client.do(ctx, s.inside(http.MethodPost, "/files/mkdir", params("path", path)))
}

// Move renames a file or directory.
func (s *Sandbox) Move(ctx context.Context, from, to string, overwrite bool) error {
	return s.client.do(ctx, s.inside(http.MethodPost, "/files/move", params("path", from, "to", to, "overwrite", overwrite)))
}

// Remove removes a file or an empty directory, or with recursive any directory.
func (s *Sandbox) Remove(ctx context.Context, path string, recursive bool) error {
	return s.client.do(ctx, s.inside(http.MethodDelete, "/files", params("path", path, "recursive", recursive)))
}
