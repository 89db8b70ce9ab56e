package microvm

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torpor-sandbox/torpor/internal/engine"
)

// A checkpoint is stateFile and the memory. That is flatFile, which a monitor can
// map; or layers, lowest first, of which each after the first has a pageSet beside
// it. The sets are explicit because a copy may turn a page of zeros into a hole.
const (
	stateFile   = "machine.state"
	flatFile    = "ram"
	pagesSuffix = ".pages"
	// maxLayers is how many a running machine gathers before they are merged.
	maxLayers = 8
	// maxState is far above what either monitor writes for its devices.
	maxState = 64 << 20
)

// layerNames names the memory of a checkpoint.
func layerNames(count int) []string {
	if count == 1 {
		return []string{flatFile}
	}
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprintf("%s.%d", flatFile, i)
	}
	return names
}

func describe(c config) (engine.Checkpoint, error) {
	saved := engine.Checkpoint{Files: []string{stateFile}, Mapped: layerNames(c.Layers)}
	for _, name := range saved.Mapped[1:] {
		saved.Files = append(saved.Files, name+pagesSuffix)
	}
	var err error
	saved.Config, err = json.Marshal(c)
	return saved, err
}

func newName() string { return strings.ToLower(rand.Text()[:10]) }

// Checkpoint writes only what has changed. The layers under that are linked.
func (m *machine) Checkpoint(ctx context.Context, dir string) (engine.Checkpoint, error) {
	defer m.tidy()
	whole := m.Torn
	// From here the monitor may forget which pages had changed.
	m.Torn = true
	state, layer := newName(), newName()
	if err := errors.Join(m.writeRecord(), m.lend(state), m.lend(layer)); err != nil {
		return engine.Checkpoint{}, err
	}
	result, err := m.monitor.save(ctx, m, state, layer, whole)
	if err != nil {
		return engine.Checkpoint{}, fmt.Errorf("%s: %w", m.monitor.name(), err)
	}
	if err := errors.Join(m.takeBack(state, 1, maxState), m.takeBack(layer, m.memory(), m.memory())); err != nil {
		return engine.Checkpoint{}, err
	}
	if result.keep > 0 {
		if err := writePages(m.scratch(layer), result.pages, m.memory()); err != nil {
			return engine.Checkpoint{}, err
		}
	}
	m.Chain, m.Torn = append(m.Chain[:result.keep:result.keep], layer), false
	err = errors.Join(m.writeRecord(), os.Link(m.scratch(state), filepath.Join(dir, stateFile)))
	for i, name := range layerNames(len(m.Chain)) {
		err = errors.Join(err, os.Link(m.scratch(m.Chain[i]), filepath.Join(dir, name)))
		if i > 0 {
			err = errors.Join(err, os.Link(m.scratch(m.Chain[i]+pagesSuffix), filepath.Join(dir, name+pagesSuffix)))
		}
	}
	if err != nil {
		return engine.Checkpoint{}, err
	}
	return describe(config{VCPU: m.VCPU, MemoryMiB: m.MemoryMiB, Layers: len(m.Chain)})
}

// lend makes a file that the monitor may write. It cannot make any itself.
func (m *machine) lend(name string) error {
	return errors.Join(os.WriteFile(m.scratch(name), nil, 0o600), os.Chown(m.scratch(name), m.User, m.User))
}

func (m *machine) takeBack(name string, least, most int64) error {
	if err := errors.Join(os.Chown(m.scratch(name), 0, 0), os.Chmod(m.scratch(name), 0o644)); err != nil {
		return err
	}
	info, err := os.Stat(m.scratch(name))
	if err == nil && (info.Size() < least || info.Size() > most) {
		err = fmt.Errorf("%s wrote a checkpoint file of %d bytes", m.monitor.name(), info.Size())
	}
	return err
}

// tidy removes what no later checkpoint will need.
func (m *machine) tidy() {
	entries, _ := os.ReadDir(m.spec.Scratch)
	for _, entry := range entries {
		if !slices.Contains(m.Chain, strings.TrimSuffix(entry.Name(), pagesSuffix)) {
			_ = os.Remove(m.scratch(entry.Name()))
		}
	}
}

// Prepare implements engine.Incremental.
func (m *machine) Prepare(ctx context.Context) error {
	if len(m.Chain) < maxLayers || m.Torn {
		return nil
	}
	defer m.tidy()
	merged := newName()
	if err := merge(ctx, m.spec.Scratch, m.Chain, merged, m.memory()); err != nil {
		return err
	}
	m.Chain = []string{merged}
	return m.writeRecord()
}

// Distrust implements engine.Incremental.
func (m *machine) Distrust() {
	m.Torn = true
	_ = m.writeRecord()
}

// Flat implements engine.Layered.
func (*Engine) Flat(saved json.RawMessage) bool {
	c, err := readConfig(saved)
	return err != nil || c.Layers == 1
}

// Flatten implements engine.Layered.
func (*Engine) Flatten(ctx context.Context, dir string, saved json.RawMessage) (engine.Checkpoint, error) {
	c, err := readConfig(saved)
	if err != nil {
		return engine.Checkpoint{}, err
	}
	// An earlier try may have left one, which another directory may have linked.
	_ = os.Remove(filepath.Join(dir, flatFile))
	if err := merge(ctx, dir, layerNames(c.Layers), flatFile, c.memory()); err != nil {
		return engine.Checkpoint{}, err
	}
	c.Layers = 1
	return describe(c)
}
