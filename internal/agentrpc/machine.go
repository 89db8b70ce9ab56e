package agentrpc

import "time"

// Operations of a guest that has a kernel of its own. The host cannot reach into
// such a guest's file system or clock, so it asks.
var (
	// Quiesce brings the disk to rest until Wake.
	Quiesce = Op[QuiesceArgs, None]{name: "quiesce", once: true}
	// Wake sets the clock, reseeds the kernel's randomness from its data, and
	// only then undoes Quiesce. It is harmless to a guest that runs.
	Wake = Op[WakeArgs, None]{name: "wake", once: true}
	// Squeeze makes the disk look full, or undoes that.
	Squeeze = Op[SqueezeArgs, None]{name: "squeeze"}
	// Disk describes the disk.
	Disk = Op[DiskArgs, DiskState]{name: "disk"}
)

// QuiesceArgs say how much is to stand still.
type QuiesceArgs struct {
	// Processes stops every process too. Otherwise only writers wait.
	Processes bool `json:"processes,omitempty"`
}

// WakeArgs describe the moment at which a guest goes on.
type WakeArgs struct {
	Now time.Time `json:"now"`
	// Restored means that the far ends of the guest's connections are gone.
	Restored bool `json:"restored,omitempty"`
	// Squeezed is as On in SqueezeArgs. A checkpoint may have been saved either way.
	Squeezed bool `json:"squeezed,omitempty"`
	// HoldWrites leaves writers waiting until the next Wake.
	HoldWrites bool `json:"hold_writes,omitempty"`
}

// SqueezeArgs turn a squeeze on or off.
type SqueezeArgs struct {
	On bool `json:"on"`
}

// DiskArgs say how closely to look.
type DiskArgs struct {
	// Touch writes to the disk to learn whether it is broken, and so waits out a Quiesce.
	Touch bool `json:"touch,omitempty"`
}

// DiskState is the guest's view of its disk.
type DiskState struct {
	// Unflushed is the bytes by which a sync would grow the image.
	Unflushed int64 `json:"unflushed"`
	// Broken is set once failed writes have made the file system read-only.
	Broken bool `json:"broken,omitempty"`
}
