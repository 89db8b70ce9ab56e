package agentrpc

// Unpack takes the next piece of a tar as its data, and lays it over the root
// with owners, modes and links. It is for a guest in which no command runs.
var Unpack = Op[UnpackArgs, UnpackResult]{name: "unpack", once: true}

// PAX records by which an empty entry of a tar says more than a tar can.
const (
	// RecordRemoved means that the path, and all under it, is to be removed.
	RecordRemoved = "TORPOR.removed"
	// RecordOmitted means that a file was left out. Its value says why.
	RecordOmitted = "TORPOR.omitted"
)

// UnpackArgs describe a piece. The first opens the hold, and the last ends it.
type UnpackArgs struct {
	Hold  string `json:"hold"`
	First bool   `json:"first,omitempty"`
	Last  bool   `json:"last,omitempty"`
}

// MaxNamed is how many skipped entries an UnpackResult names.
const MaxNamed = 20

// UnpackResult is set in the answer to the last piece, when all is on disk.
type UnpackResult struct {
	// Skipped counts the entries that were not unpacked, and Named describes the first.
	Skipped int      `json:"skipped,omitempty"`
	Named   []string `json:"named,omitempty"`
}
