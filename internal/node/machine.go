package node

import (
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"time"

	"github.com/torpor-sandbox/torpor/internal/agentrpc"
	"github.com/torpor-sandbox/torpor/internal/durable"
	"github.com/torpor-sandbox/torpor/internal/engine"
)

// glance bounds a question that the watcher, which serves every guest, asks of one.
const glance = 500 * time.Millisecond

// A machine is a guest with a kernel of its own. What the host does for other
// guests' disks and clocks, it has the agent do. An agent that only pretends to
// harms nothing but its own sandbox.
type machine struct {
	engine.Guest
	inst *instance
	// stopped is set from a Freeze to the Thaw. The disk is at rest meanwhile.
	stopped atomic.Bool
	// held is set from HoldWrites to ReleaseWrites.
	held     atomic.Bool
	squeezed atomic.Bool
}

// Freeze stops the processes and empties the guest's cache before it stops the
// machine. So the disk is whole without the memory, and wherever the memory is
// restored, nothing runs before the agent has set the clock and the randomness.
func (m *machine) Freeze(ctx context.Context) error {
	_, err := agentrpc.Quiesce.Call(ctx, patientAgent{m.inst}, agentrpc.QuiesceArgs{Processes: true})
	if err == nil {
		err = m.Guest.Freeze(ctx)
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), answerTimeout)
		defer cancel()
		_ = m.Thaw(ctx)
		return err
	}
	m.stopped.Store(true)
	return nil
}

func (m *machine) Thaw(ctx context.Context) error {
	if err := m.Guest.Thaw(ctx); err != nil {
		return err
	}
	m.stopped.Store(false)
	return m.wake(ctx, false)
}

func (m *machine) wake(ctx context.Context, restored bool) error {
	// The time would be stale after the wait for a guest that is slow to start.
	if _, err := agentrpc.Hello.Call(ctx, m.inst, agentrpc.None{}); err != nil {
		return err
	}
	entropy := make([]byte, 64)
	_, _ = rand.Read(entropy)
	args := agentrpc.WakeArgs{Now: time.Now(), Restored: restored, Squeezed: m.squeezed.Load(), HoldWrites: m.held.Load()}
	_, _, err := agentrpc.Wake.Exchange(ctx, m.inst, args, entropy)
	return err
}

// wake comes first in a guest that has just started.
func (inst *instance) wake(ctx context.Context, restored bool) error {
	if m, ok := inst.guest.(*machine); ok {
		return m.wake(ctx, restored)
	}
	return nil
}

// incremental returns the guest if its checkpoints build on each other.
func (inst *instance) incremental() (engine.Incremental, bool) {
	m, ok := inst.guest.(*machine)
	if !ok {
		return nil, false
	}
	guest, ok := m.Guest.(engine.Incremental)
	return guest, ok
}

// lastWords is what a machine printed, as a clause for an error.
func (inst *instance) lastWords() string {
	if m, ok := inst.guest.(*machine); ok {
		if console, ok := m.Guest.(engine.Console); ok {
			return console.LastWords()
		}
	}
	return ""
}

func (m *machine) Disk() engine.Disk { return m }

func (m *machine) Sync() error {
	if !m.stopped.Load() {
		if _, err := agentrpc.Sync.Call(context.Background(), patientAgent{m.inst}, agentrpc.None{}); err != nil {
			return err
		}
	}
	// A new sandbox's directory has moved since its guest started.
	if sb := m.inst.owner.Load(); sb != nil {
		return durable.Sync(sb.path(diskFile))
	}
	return durable.Sync(m.inst.spec.Disk)
}

func (m *machine) HoldWrites() error {
	if m.held.Store(true); m.stopped.Load() {
		return nil
	}
	_, err := agentrpc.Quiesce.Call(context.Background(), patientAgent{m.inst}, agentrpc.QuiesceArgs{})
	if err != nil {
		err = errors.Join(err, m.ReleaseWrites())
	}
	return err
}

func (m *machine) ReleaseWrites() error {
	if m.held.Store(false); m.stopped.Load() {
		return nil
	}
	return m.wake(context.Background(), false)
}

// Squeeze waits only a moment. A slow guest still gets the request, and one that
// goes on writing is found by the growth of its image.
func (m *machine) Squeeze(on bool) error {
	if m.squeezed.Store(on); m.stopped.Load() {
		return nil // It learns as it wakes.
	}
	done := make(chan error, 1)
	go func() {
		_, err := agentrpc.Squeeze.Call(context.Background(), m.inst, agentrpc.SqueezeArgs{On: on})
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-time.After(glance):
		return nil
	}
}

func (m *machine) state(limit time.Duration) (state agentrpc.DiskState) {
	if !m.stopped.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		state, _ = agentrpc.Disk.Call(ctx, m.inst, agentrpc.DiskArgs{Touch: limit > glance})
	}
	return state
}

// maxUnflushed is twice what the agent lets its kernel hold unwritten. It keeps a
// guest that claims more from making the host's disk look full to the others.
const maxUnflushed = 128 << 20

func (m *machine) Unflushed() int64 { return min(max(m.state(glance).Unflushed, 0), maxUnflushed) }

func (m *machine) Broken() bool { return m.state(answerTimeout).Broken }
