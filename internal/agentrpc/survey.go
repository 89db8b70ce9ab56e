package agentrpc

// Operations that compare, pack and unpack whole file systems. The host uses
// them only in a guest where no command runs, so the files stand still. The
// first three leave out what Torpor itself writes into a sandbox.
//
// Paths and names are bytes, since Linux does not require them to be UTF-8.
var (
	// Scan lists a page of a directory, in name order.
	Scan = Op[ScanArgs, ScanResult]{name: "scan"}
	// Sum gives the SHA-256 of each piece, one after another, as its data.
	Sum = Op[Pieces, None]{name: "sum"}
	// Read gives the pieces, one after another, as its data.
	Read = Op[Pieces, None]{name: "read"}
)

// MaxScan is the most entries in a page. Each may have a link's 4 KiB target.
const MaxScan = 2000

// ScanArgs ask for the entries of Dir whose names come after After.
type ScanArgs struct {
	Dir   []byte `json:"dir"`
	After []byte `json:"after,omitempty"`
}

// ScanResult is a page of a directory.
type ScanResult struct {
	Entries []Entry `json:"entries"`
	More    bool    `json:"more,omitempty"`
}

// Entry describes a file without following a symbolic link.
type Entry struct {
	Name []byte `json:"n"`
	// Mode is Linux's, with the type's bits.
	Mode uint32 `json:"m"`
	UID  uint32 `json:"u,omitempty"`
	GID  uint32 `json:"g,omitempty"`
	Size int64  `json:"s,omitempty"`
	// Modified and Changed are the mtime and the ctime, in seconds and nanoseconds.
	Modified [2]int64 `json:"t"`
	Changed  [2]int64 `json:"c"`
	Target   []byte   `json:"l,omitempty"`
	// Inode is set for a regular file with several names.
	Inode uint64 `json:"i,omitempty"`
}

// Pieces are ranges of regular files.
type Pieces []Piece

// Piece is a range that lies within a regular file.
type Piece struct {
	Path   []byte `json:"p"`
	Offset int64  `json:"o,omitempty"`
	Len    int64  `json:"n"`
}
