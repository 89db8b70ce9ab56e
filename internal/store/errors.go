package store

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/torpor-sandbox/torpor/internal/fault"
)

var (
	// ErrNotFound means that the store has no such bundle, or the bundle no such file.
	ErrNotFound = errors.New("not in the store")
	// ErrUnavailable means that the backend failed. It says nothing about the
	// data, and the same call may succeed later.
	ErrUnavailable = fault.New(fault.Unavailable, "the store is unavailable")
	// ErrWrongKey means that the store was written under another key.
	ErrWrongKey = errors.New("the store belongs to another key; use the key that it was made with, or another location")
	// ErrNoStore is what Probe returns for a location that holds no store.
	ErrNoStore = errors.New("there is no store at this location")
	// ErrNewerFormat means that a later release has written to the store.
	ErrNewerFormat = errors.New("the store has a newer format than this release reads; upgrade Torpor")
)

// DamageError reports an object that is missing or is not what was written.
type DamageError struct {
	Bundle string // empty for the marker
	File   string // empty for a manifest, whose damage hurts every file
	Object string // the key in the backend
	Err    error  // what is wrong with it
}

func (e *DamageError) Error() string {
	what := "the store"
	if e.Bundle != "" {
		what = "bundle " + e.Bundle
	}
	if e.File != "" {
		what = "file " + e.File + " of " + what
	}
	return fmt.Sprintf("%s is damaged: object %s: %v", what, e.Object, e.Err)
}

func (e *DamageError) Unwrap() error { return e.Err }

func isDamage(err error) bool {
	_, ok := errors.AsType[*DamageError](err)
	return ok
}

// unusable also counts a disk's read error. That may pass, so Get calls it an
// outage, but it must not stop work that can do without the object.
func unusable(err error) bool { return isDamage(err) || errors.Is(err, syscall.EIO) }

// blame adds to a DamageError whom it hurts.
func blame(err error, bundle, file string) error {
	if d, ok := errors.AsType[*DamageError](err); ok {
		d.Bundle, d.File = bundle, file
	}
	return err
}
