package agentrpc

import (
	"context"

	"github.com/torpor-sandbox/torpor/internal/fault"
)

// Listener takes a process's output, in order. An error ends Follow.
type Listener interface {
	Output(stream Stream, data []byte) error
	// Skipped tells of output that was dropped before it was asked for.
	Skipped(bytes int64) error
}

// Follow polls a process's output from the given place until the process ends.
func Follow(ctx context.Context, c Caller, from OutputArgs, to Listener) (Exit, error) {
	for {
		result, data, err := Output.Exchange(ctx, c, from, nil)
		if err == nil && result.Offset > from.Offset {
			err = to.Skipped(result.Offset - from.Offset)
		}
		if err != nil {
			return Exit{}, err
		}
		from.Offset = result.Offset + int64(len(data))
		for _, segment := range result.Segments {
			if segment.Len <= 0 || segment.Len > len(data) || (segment.Stream != Stdout && segment.Stream != Stderr) {
				return Exit{}, fault.New(fault.ExecFailed, "the sandbox's agent sent malformed output")
			}
			if err := to.Output(segment.Stream, data[:segment.Len]); err != nil {
				return Exit{}, err
			}
			data = data[segment.Len:]
		}
		if result.Exit != nil {
			return *result.Exit, nil
		}
	}
}
