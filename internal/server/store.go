package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torpor-sandbox/torpor/internal/backup"
	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/node"
	"github.com/torpor-sandbox/torpor/internal/store"
)

// placeFile remembers where the store is.
const placeFile = "store.json"

// place is the content of placeFile.
type place struct {
	// Location is empty for the store inside the data directory, which moves with that.
	Location string `json:"location"`
	// Was is the location before, for as long as an outage has kept this one from being checked.
	Was string `json:"was,omitempty"`
}

func (p place) in(dir string) string { return cmp.Or(p.Location, filepath.Join(dir, storeDir)) }

func readPlace(dir string) (p place, err error) {
	if err := durable.ReadJSON(filepath.Join(dir, placeFile), &p); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return p, fmt.Errorf("%w; remove it, and start the server with the --store that it had", err)
	}
	return p, nil
}

// placeAt describes a location that the operator gave.
func placeAt(dir, location string) (place, error) {
	if location == "" {
		return place{}, nil
	}
	location, _, err := store.Resolve(location)
	if location == filepath.Join(dir, storeDir) {
		location = ""
	}
	return place{Location: location}, err
}

// openStore opens a data directory's store, and lists what is sunk. It makes
// the key if create is set and nothing can need an earlier one.
func openStore(dir string, p place, create bool) (s *store.Store, sunk []node.Item, err error) {
	if _, sunk, err = node.ItemsIn(dir); err != nil {
		return nil, nil, err
	}
	load, path := store.LoadKey, filepath.Join(dir, storeKeyFile)
	if create && len(sunk) == 0 {
		load = store.LoadOrCreateKey
	}
	key, err := load(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, fmt.Errorf("%s is missing, and nothing in the store can be read without it; put your copy back", path)
	} else if err != nil {
		return nil, nil, err
	}
	s, err = store.Open(p.in(dir), key)
	return s, sunk, err
}

// chooseStore opens the store at location, or if that is empty where it last
// was, and remembers the place. It refuses a move that leaves sunk data behind.
func chooseStore(ctx context.Context, dir, location string, log *slog.Logger) (*store.Store, error) {
	old, err := readPlace(dir)
	if err != nil {
		return nil, err
	}
	next := place{Location: old.Location}
	if location != "" {
		if next, err = placeAt(dir, location); err != nil {
			return nil, err
		}
	}
	s, sunk, err := openStore(dir, next, true)
	if err != nil {
		return nil, err
	}
	if next != old {
		was := cmp.Or(old.Was, old.in(dir))
		switch err := checkMove(ctx, s, sunk); {
		case errors.Is(err, store.ErrUnavailable):
			log.Warn("the store's new location cannot be checked until it answers", "error", err)
			next.Was = was
		case err != nil && len(sunk) > 0:
			return nil, fmt.Errorf("cannot use the store %s: %w. Sunk sandboxes and snapshots (%d) are in %s; "+
				"start with that --store, or first copy all of it to the new location", next.in(dir), err, len(sunk), was)
		case err != nil:
			return nil, fmt.Errorf("cannot use the store %s: %w", next.in(dir), err)
		}
		if err := durable.WriteJSON(filepath.Join(dir, placeFile), next); err != nil {
			return nil, err
		}
	}
	if len(sunk) > 0 {
		s.Expect()
	}
	return s, nil
}

// checkMove returns why s cannot take the place of the store that held sunk.
func checkMove(ctx context.Context, s *store.Store, sunk []node.Item) error {
	if err := s.Probe(ctx); errors.Is(err, store.ErrNoStore) && len(sunk) == 0 {
		return nil
	} else if err != nil {
		return err
	}
	names, err := s.List(ctx, "")
	if err != nil {
		return err
	}
	if slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, backup.GenerationPrefix) }) {
		return errors.New("it holds a backup, which needs a place of its own")
	}
	for _, it := range sunk {
		if _, found := slices.BinarySearch(names, it.Path()); !found {
			return fmt.Errorf("it lacks %s", it.Path())
		}
	}
	return nil
}
