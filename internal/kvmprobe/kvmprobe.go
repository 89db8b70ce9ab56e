// Package kvmprobe remembers whether a guest booted on this host's KVM.
package kvmprobe

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/hostinfo"
)

// Memo is the place of one engine's answer.
type Memo struct {
	CacheDir, Engine string
	// Files are the monitor and the kernel. An answer holds until they change, or
	// the host's own kernel or CPU does.
	Files []string
	// Limit is the time that the guest is given. Only a longer one undoes a failure.
	Limit time.Duration
}

// Answer is the outcome of a probe.
type Answer struct {
	Conditions string `json:"conditions"`
	// Failure is empty if the guest booted.
	Failure string        `json:"failure,omitempty"`
	Limit   time.Duration `json:"limit"`
	path    string
}

// Err is nil if the guest booted.
func (a Answer) Err() error {
	if a.Failure == "" {
		return nil
	}
	return fmt.Errorf("no guest boots on /dev/kvm (%s); to try again, raise --probe-limit or remove %s", a.Failure, a.path)
}

func (m Memo) path() string { return filepath.Join(m.CacheDir, "kvm-"+m.Engine+".json") }

func (m Memo) conditions() string {
	model, features := hostinfo.CPU()
	host, _ := os.ReadFile("/proc/version")
	text := fmt.Sprint(model, features, string(host))
	for _, file := range m.Files {
		if info, err := os.Stat(file); err == nil {
			text += fmt.Sprint(file, info.Size(), info.ModTime().Unix())
		}
	}
	return fmt.Sprintf("%.16x", sha256.Sum256([]byte(text)))
}

// Last returns the latest answer, whether or not it still holds.
func (m Memo) Last() (a Answer, ok bool) {
	a.path = m.path()
	ok = durable.ReadJSON(a.path, &a) == nil
	return a, ok
}

// Recall returns the answer, if there is one that still holds.
func (m Memo) Recall() (Answer, bool) {
	a, ok := m.Last()
	return a, ok && a.Conditions == m.conditions() && (a.Failure == "" || m.Limit <= a.Limit)
}

// Keep remembers the outcome of a probe. If it cannot, the next start probes again.
func (m Memo) Keep(failure error) Answer {
	a := Answer{Conditions: m.conditions(), Limit: m.Limit, path: m.path()}
	if failure != nil {
		a.Failure = failure.Error()
	}
	_ = durable.WriteJSON(a.path, a)
	return a
}
