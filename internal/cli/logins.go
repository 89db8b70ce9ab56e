package cli

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/durable"
)

// logins is the file in which torpor login keeps keys.
type logins struct {
	// Current is the server of commands that name none.
	Current string `json:"current,omitempty"`
	// Servers is keyed by serverURL.
	Servers map[string]*login `json:"servers"`
}

type login struct {
	Key string `json:"key"`
	// CA, in PEM, is trusted for this server in place of the system's authorities.
	CA string `json:"ca,omitempty"`
}

func loginsPath() (string, error) {
	dir := os.Getenv("XDG_CONFIG_HOME")
	if !filepath.IsAbs(dir) {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", fmt.Errorf("there is no place to keep logins: %w", err)
		}
		dir = filepath.Join(home, ".config")
	}
	return filepath.Join(dir, "torpor", "logins.json"), nil
}

// readLogins takes a file that is missing, or another user's, for an empty one.
func readLogins() (logins, error) {
	var saved logins
	path, _ := loginsPath()
	text, err := os.ReadFile(path)
	if text = bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\ufeff"))); len(text) > 0 {
		err = json.Unmarshal(text, &saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
		return saved, fmt.Errorf("cannot read %s: %w\nMend it, or remove it and run torpor login again", path, err)
	}
	if saved.Servers == nil {
		saved.Servers = map[string]*login{}
	}
	return saved, nil
}

func (l logins) write() error {
	path, err := loginsPath()
	if err != nil {
		return err
	}
	text, err := json.MarshalIndent(l, "", "  ")
	if err == nil {
		err = os.MkdirAll(filepath.Dir(path), 0o700)
	}
	if err == nil {
		err = durable.WriteFile(path, append(text, '\n'), 0o600)
	}
	return err
}

// chosenLogin returns the saved login that a command means, or nil if it means none.
func chosenLogin(cmd *cobra.Command) (address string, _ *login, _ error) {
	if address = setting(cmd, "url"); address == "" && setting(cmd, "data") != "" {
		return "", nil, nil
	}
	saved, err := readLogins()
	address, _ = serverURL(cmp.Or(address, saved.Current))
	return address, saved.Servers[address], err
}

// serverURL returns the one spelling of a server's URL. A bare name means HTTPS.
func serverURL(typed string) (string, error) {
	text := strings.TrimSpace(typed)
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	u, err := url.Parse(text)
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" || u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return "", errors.New("a server's URL is written like https://torpor.example.com, with no user name and no query")
	}
	host := strings.TrimSuffix(strings.ToLower(u.Host), map[string]string{"http": ":80", "https": ":443"}[u.Scheme])
	return u.Scheme + "://" + host + strings.TrimRight(u.EscapedPath(), "/"), nil
}

func (l login) client(address string) (*client.Client, error) {
	c, err := client.New(address, l.Key)
	if err != nil || l.CA == "" {
		return c, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM([]byte(l.CA)) {
		return nil, fmt.Errorf("the authority of %s must be a certificate in PEM; give one with: torpor login --ca FILE %[1]s", address)
	}
	c.HTTP.Transport.(*http.Transport).TLSClientConfig = &tls.Config{RootCAs: roots}
	return c, nil
}
