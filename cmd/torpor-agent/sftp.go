package main

import (
	"errors"
	"io"
	"os"

	"github.com/pkg/sftp"
)

// serveSFTP speaks SFTP on the standard streams, as an ordinary command, so that
// scp and sftp need nothing of the image.
func serveSFTP() error {
	server, err := sftp.NewServer(struct {
		io.Reader
		io.WriteCloser
	}{os.Stdin, os.Stdout})
	if err != nil {
		return err
	}
	if err := server.Serve(); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}
