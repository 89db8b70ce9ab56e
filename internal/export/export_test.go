package export

import (
	"bytes"
	"crypto/ed25519"
	"encoding/binary"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/torpor-sandbox/torpor/internal/fault"
)

var testKey = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))

const diskPart = SandboxPrefix + "disk.img"

type fataler interface{ Fatal(...any) }

func must(t fataler, err error) {
	if err != nil {
		t.Fatal(err)
	}
}

// build writes an export of one file, whose part is what fill writes.
func build(t fataler, disk Part, fill func(io.Writer) error) []byte {
	var out bytes.Buffer
	w, err := NewWriter(&out, testKey, Manifest{Settings: Settings{Name: "sample"}, Parts: []Part{disk, {Name: ChangesPart, Size: 100}}})
	must(t, err)
	must(t, w.Write(diskPart, fill))
	must(t, w.Write(ChangesPart, func(w io.Writer) error {
		_, err := io.WriteString(w, "the changes")
		return err
	}))
	must(t, w.Close())
	return out.Bytes()
}

func exportOf(t fataler, disk []byte) []byte {
	size := int64(len(disk))
	return build(t, Part{diskPart, size, size}, func(w io.Writer) error { return WriteRuns(w, bytes.NewReader(disk), 0, size) })
}

type memoryFile []byte

func (f memoryFile) WriteAt(p []byte, at int64) (int, error) { return copy(f[at:][:len(p)], p), nil }

// load reads every part that is small enough to hold.
func load(file []byte) (map[string][]byte, error) {
	r, err := NewReader(bytes.NewReader(file))
	if err != nil {
		return nil, err
	}
	parts := map[string][]byte{}
	return parts, r.Each(func(p Part) Consumer {
		if p.Size > 8<<20 {
			return nil
		}
		return func(content io.Reader) (err error) {
			if p.Name == ChangesPart {
				parts[p.Name], err = io.ReadAll(content)
				return err
			}
			parts[p.Name] = make([]byte, p.Size)
			return ReadRuns(memoryFile(parts[p.Name]), p, content)
		}
	})
}

func sampleDisk() []byte { return slices.Concat([]byte("head"), make([]byte, 3*block), []byte("tail")) }

func TestRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var disk []byte
		for range rapid.IntRange(0, 5).Draw(t, "stretches") {
			n := rapid.SampledFrom([]int{1, block - 1, block, 3*block + 1, maxChunk + 1}).Draw(t, "length")
			disk = append(disk, bytes.Repeat([]byte{rapid.ByteMax(1).Draw(t, "value")}, n)...)
		}
		parts, err := load(exportOf(t, disk))
		if must(t, err); !bytes.Equal(parts[diskPart], disk) || string(parts[ChangesPart]) != "the changes" {
			t.Fatal("the parts came back changed")
		}
	})
}

// The fixture was written by the first release, and must always be read.
func TestReadsVersion1(t *testing.T) {
	file, err := os.ReadFile("testdata/v1.torpor")
	must(t, err)
	parts, err := load(file)
	if must(t, err); !bytes.Equal(parts[diskPart], sampleDisk()) {
		t.Fatal("the disk came back changed")
	}
}

func TestEveryByteCounts(t *testing.T) {
	file := exportOf(t, sampleDisk())
	named := map[string]bool{}
	check := func(what string, at int, file []byte) {
		_, err := load(file)
		if fault.CodeOf(err) != fault.BadRequest {
			t.Fatalf("%s at byte %d: %v", what, at, err)
		}
		if _, rest, ok := strings.Cut(err.Error(), `part "`); ok {
			named[rest[:strings.IndexByte(rest, '"')]] = true
		} else if !strings.Contains(err.Error(), "format version") {
			t.Fatalf("%s at byte %d names no part: %v", what, at, err)
		}
	}
	for at := range file {
		check("cut", at, file[:at])
		flipped := bytes.Clone(file)
		flipped[at] ^= 1 << (at % 8)
		check("flipped", at, flipped)
	}
	check("extended", len(file), append(file, 0))
	if len(named) != 5 {
		t.Fatalf("the parts named are %v", named)
	}
}

func TestSoundHashesNeedTheSignature(t *testing.T) {
	honest, forged := exportOf(t, []byte("honest")), exportOf(t, []byte("forged"))
	copy(forged[len(forged)-ed25519.SignatureSize:], honest[len(honest)-ed25519.SignatureSize:])
	if _, err := load(forged); err == nil || !strings.Contains(err.Error(), "changed after it was signed") {
		t.Fatal(err)
	}
}

func TestRunsAreBounded(t *testing.T) {
	run := func(offset uint64, n int) []byte {
		return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, offset), uint32(n)), make([]byte, n)...)
	}
	for name, runs := range map[string][]byte{
		"past the end":       run(4*block, 1),
		"negative":           run(1<<63, 1),
		"backwards":          slices.Concat(run(10, 1), run(5, 1)),
		"a byte for a block": slices.Concat(run(0, 1), run(block, 1)),
		"cut":                run(0, 10)[:15],
	} {
		file := build(t, Part{diskPart, 4 * block, block}, func(w io.Writer) error {
			_, err := w.Write(runs)
			return err
		})
		if _, err := load(file); fault.CodeOf(err) != fault.BadRequest || !strings.Contains(err.Error(), diskPart) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestManifestNamesStayPlain(t *testing.T) {
	changes := Part{Name: ChangesPart}
	for _, m := range []Manifest{
		{Parts: []Part{changes, {Name: "build/../../x"}}},
		{Parts: []Part{changes, {Name: "/x"}}},
		{Parts: []Part{changes, changes}},
		{Parts: []Part{changes}, Machine: &Machine{Image: "../x"}},
		{Parts: []Part{changes}, Machine: &Machine{Image: strings.Repeat("0", 64), Build: ".."}},
		{},
	} {
		if m.Signer = FormatKey(testKey.Public().(ed25519.PublicKey)); m.check() == nil {
			t.Errorf("%+v was accepted", m)
		}
	}
}

func TestAbortGivesItsReason(t *testing.T) {
	var out bytes.Buffer
	w, err := NewWriter(&out, testKey, Manifest{Parts: []Part{{Name: ChangesPart}}})
	must(t, err)
	w.Abort("the disk is full")
	if _, err := load(out.Bytes()); err == nil || !strings.Contains(err.Error(), "the disk is full") {
		t.Fatal(err)
	}
}

func TestParseTrusted(t *testing.T) {
	key := FormatKey(testKey.Public().(ed25519.PublicKey))
	keys, bad := ParseTrusted("\ufeff" + key + "\r\n\r\n# " + key + "\n \t" + key + "  the lab\n" + key[:30] + "\n" + key + "#old")
	if !slices.Equal(keys, []string{key, key, key}) || !slices.Equal(bad, []int{5}) {
		t.Fatalf("keys %q, bad lines %v", keys, bad)
	}
}

func FuzzReader(f *testing.F) {
	f.Add(exportOf(f, sampleDisk()))
	f.Add(exportOf(f, nil))
	f.Fuzz(func(t *testing.T, file []byte) {
		if _, err := load(file); err != nil && fault.CodeOf(err) != fault.BadRequest {
			t.Fatal(err)
		}
	})
}

// FuzzParts reaches what lies behind the hashes, as any signer can.
func FuzzParts(f *testing.F) {
	var runs bytes.Buffer
	must(f, WriteRuns(&runs, bytes.NewReader(sampleDisk()), 0, 10))
	f.Add([]byte(`{"parts":[{"name":"changes","size":1},{"name":"image","size":9000,"data":10}]}`), runs.Bytes())
	f.Fuzz(func(t *testing.T, manifest, runs []byte) {
		var out bytes.Buffer
		w, err := NewWriter(io.Discard, testKey, Manifest{Parts: []Part{{Name: ChangesPart}}})
		must(t, err)
		w.w, w.signed = &out, w.signed[:len(Magic)+2]
		out.Write(w.signed)
		signer := `{"signer":"` + FormatKey(testKey.Public().(ed25519.PublicKey)) + `",`
		for _, content := range [][]byte{append([]byte(signer), bytes.TrimPrefix(manifest, []byte("{"))...), nil, runs} {
			w.left = []Part{{}}
			must(t, w.Write("", func(w io.Writer) error {
				_, err := w.Write(content)
				return err
			}))
		}
		must(t, w.Close())
		if _, err := load(out.Bytes()); err != nil && fault.CodeOf(err) != fault.BadRequest {
			t.Fatal(err)
		}
	})
}
