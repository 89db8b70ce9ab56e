package store

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/torpor-sandbox/torpor/internal/store/backend"
)

// markerObject says whose store this is, and in which format. It is an empty
// sealed object followed by the SHA-256 of that. The sum needs no key, so
// damage can be told from a wrong key or a later version.
const markerObject = "torpor-store"

// witnesses is how many manifests are tried to learn whose a store is when
// its marker is lost.
const witnesses = 16

// Check reports whether the store is reachable and belongs to this key. It
// marks an empty location as this key's, and replaces a lost or damaged
// marker if the bundles there are this key's.
func (s *Store) Check(ctx context.Context) error {
	marked, err := s.identify(ctx)
	if marked || err != nil && !errors.Is(err, ErrNoStore) {
		return err
	}
	marker := s.key.seal(markerObject, nil)
	sum := sha256.Sum256(marker.Data)
	marker.Data = append(marker.Data, sum[:]...)
	if err := s.write(ctx, marker); err != nil {
		return err
	}
	if err := s.sync(ctx, "."); err != nil {
		return err
	}
	return s.requireMarker(ctx)
}

// Probe is Check without the writing: an empty location is ErrNoStore.
func (s *Store) Probe(ctx context.Context) error {
	_, err := s.identify(ctx)
	return err
}

// Expect says that the store exists already. If its location is empty, as the
// mount point of an absent disk is, that is then an outage and not a new store.
func (s *Store) Expect() { s.seen.Store(true) }

// identify returns nil if the store is this key's, and whether its marker says so.
func (s *Store) identify(ctx context.Context) (marked bool, err error) {
	seen := s.seen.Load()
	lost := s.readMarker(ctx)
	if !isDamage(lost) {
		return lost == nil, lost
	}
	names, err := s.List(ctx, "")
	if err != nil {
		return false, err
	}
	for _, name := range names[:min(len(names), witnesses)] {
		if _, _, err := s.readManifest(ctx, name); !isDamage(err) && !errors.Is(err, ErrNotFound) {
			return false, err
		}
	}
	switch {
	case len(names) > 0:
		return false, ErrWrongKey
	case seen && errors.Is(lost, backend.ErrMissing):
		return false, fmt.Errorf("%w: its location has become empty; mount it again, or delete what was sunk there and restart to begin a new store", ErrUnavailable)
	}
	return false, ErrNoStore
}

func (s *Store) readMarker(ctx context.Context) error {
	data, err := s.fetch(ctx, markerObject, 4096)
	if err != nil {
		return err
	}
	sealed := data[:max(len(data)-sha256.Size, 0)]
	if sum := sha256.Sum256(sealed); len(sealed) < len(header) || !bytes.HasSuffix(data, sum[:]) {
		return &DamageError{Object: markerObject, Err: errors.New("its checksum is wrong")}
	}
	if sealed[len(magic)] > version {
		return ErrNewerFormat
	}
	if _, err := s.key.unseal(markerObject, sealed); err != nil {
		return ErrWrongKey
	}
	s.seen.Store(true)
	return nil
}

// requireMarker guards the last step of work that began with Check. A marker
// lost since then means that the location changed under that work.
func (s *Store) requireMarker(ctx context.Context) error {
	err := s.readMarker(ctx)
	if isDamage(err) {
		return fmt.Errorf("%w: its marker was lost during the operation", ErrUnavailable)
	}
	return err
}

// confirm passes on a verdict of damage or absence only if the store is there
// and is this key's. An unmounted disk or a wrong key looks just like either,
// and callers give up data on such a verdict.
func (s *Store) confirm(ctx context.Context, verdict error) error {
	if isDamage(verdict) || errors.Is(verdict, ErrNotFound) {
		if err := s.Probe(ctx); err != nil && !errors.Is(err, ErrNoStore) {
			return err
		}
	}
	return verdict
}
