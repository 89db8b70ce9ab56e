// Package local is how a server and the commands on its host find each other.
package local

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/torpor-sandbox/torpor/internal/hostinfo"
)

// The defaults of a server.
const (
	DefaultData   = "/var/lib/torpor"
	DefaultCache  = "/var/cache/torpor"
	DefaultListen = "127.0.0.1:7700"
)

// KeyFile, in a data directory, holds the operator's API key.
const KeyFile = "admin.key"

const noticeFile = "server.json"

// Server is the notice that a running server posts. Anyone on the host may read it.
type Server struct {
	URL  string `json:"url"`
	Data string `json:"data"`
	PID  int    `json:"pid"`
}

// RunDir returns the directory for what lasts only while data's server runs.
func RunDir(data string) (string, error) {
	key, err := hostinfo.DirKey(data)
	return filepath.Join(hostinfo.RunDir, key), err
}

// Post publishes the notice until withdraw.
func (s Server) Post() (withdraw func(), err error) {
	dir, err := RunDir(s.Data)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, noticeFile)
	data, _ := json.Marshal(s)
	if err := os.WriteFile(path, data, 0o644); err != nil {
		return nil, err
	}
	return func() {
		_ = os.Remove(path)
		_ = os.Remove(dir)
	}, nil
}

// Servers lists the servers that run on this host.
func Servers() []Server {
	var servers []Server
	paths, _ := filepath.Glob(filepath.Join(hostinfo.RunDir, "*", noticeFile))
	for _, path := range paths {
		var s Server
		if data, err := os.ReadFile(path); err == nil && json.Unmarshal(data, &s) == nil && s.alive() {
			servers = append(servers, s)
		}
	}
	return servers
}

// ReadKey returns the API key of a data directory.
func ReadKey(data string) (string, error) {
	text, err := os.ReadFile(filepath.Join(data, KeyFile))
	return strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff")), err
}

// alive tells a running server from the notice that a killed one left.
func (s Server) alive() bool {
	err := syscall.Kill(s.PID, 0)
	return s.PID > 0 && (err == nil || errors.Is(err, syscall.EPERM))
}
