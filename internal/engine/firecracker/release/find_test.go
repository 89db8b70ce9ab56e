package release

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// program returns an x86-64 executable that prints a line, and has the given
// program headers besides the one that loads it.
func program(line string, more ...elf.ProgType) []byte {
	const address, headerSize, progSize = 0x400000, 64, 56
	text := line + "\n\n"
	code := append([]byte{
		0x48, 0x8d, 0x35, 18, 0, 0, 0, // lea rsi, [text]
		0xb2, byte(len(text)), // mov dl, len
		0xb0, 1, 0x89, 0xc7, 0x0f, 0x05, // write(1, ...)
		0x31, 0xff, 0x31, 0xc0, 0xb0, 60, 0x0f, 0x05, // exit(0)
		0x90, 0x90,
	}, text...)
	start := uint64(headerSize + progSize*(1+len(more)))
	size := start + uint64(len(code))
	progs := []elf.Prog64{{Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R | elf.PF_X), Vaddr: address, Filesz: size, Memsz: size, Align: 4096}}
	for _, kind := range more {
		progs = append(progs, elf.Prog64{Type: uint32(kind)})
	}
	out, _ := binary.Append(nil, binary.LittleEndian, elf.Header64{
		Ident: [16]byte{0x7f, 'E', 'L', 'F', 2, 1, 1}, Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: 1,
		Entry: address + start, Phoff: headerSize, Ehsize: headerSize, Phentsize: progSize, Phnum: uint16(len(progs)),
	})
	out, _ = binary.Append(out, binary.LittleEndian, progs)
	return append(out, code...)
}

// pair is the content of a firecracker and a jailer. Nil is absent.
type pair [2][]byte

func pairOf(version string) pair {
	return pair{program("Firecracker " + version), program("Jailer " + version)}
}

func (p pair) write(t *testing.T, dir string) {
	t.Helper()
	for i, name := range []string{"firecracker", "jailer"} {
		if p[i] == nil {
			continue
		}
		if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, name), p[i], 0o755)); err != nil {
			t.Fatal(err)
		}
	}
}

func TestFind(t *testing.T) {
	good := pairOf(Pinned)
	for name, c := range map[string]struct {
		onPath, installed pair
		// want is "PATH", "cache" or part of the error.
		want string
	}{
		"none":             {want: "not installed"},
		"on PATH":          {onPath: good, want: "PATH"},
		"installed":        {installed: good, want: "cache"},
		"both":             {onPath: good, installed: good, want: "PATH"},
		"newer":            {onPath: pairOf("v1.100.0"), want: "PATH"},
		"a later preview":  {onPath: pairOf("v1.17.0-dev"), want: "PATH"},
		"its own preview":  {onPath: pairOf("v1.16.1-dev"), want: "needs v1.16.1 or later"},
		"older":            {onPath: pairOf("v1.9.1"), want: "is v1.9.1, and Torpor needs v1.16.1"},
		"older, then cure": {onPath: pairOf("v1.16.0"), installed: good, want: "cache"},
		"mismatched":       {onPath: pair{good[0], pairOf("v1.17.0")[1]}, want: "must be of one release"},
		"no jailer":        {onPath: pair{good[0], nil}, want: "its jailer is not"},
		"half installed":   {installed: pair{good[0], nil}, want: "jailer: no such file"},
		"dynamic":          {onPath: pair{program("Firecracker "+Pinned, elf.PT_INTERP), good[1]}, want: "dynamically linked"},
		"a script":         {onPath: pair{[]byte("#!/bin/sh\n"), good[1]}, want: "not a Linux executable"},
		"swapped":          {onPath: pair{good[1], good[0]}, want: "is not Firecracker"},
	} {
		t.Run(name, func(t *testing.T) {
			bin, cache := t.TempDir(), t.TempDir()
			t.Setenv("PATH", bin)
			c.onPath.write(t, bin)
			c.installed.write(t, Dir(cache))
			firecracker, jailer, err := Find(cache)
			if dir, found := map[string]string{"PATH": bin, "cache": Dir(cache)}[c.want]; found {
				if err != nil || firecracker != dir+"/firecracker" || jailer != dir+"/jailer" {
					t.Fatalf("got %q, %q, %v; want those in %s", firecracker, jailer, err, dir)
				}
			} else if err == nil || !strings.Contains(err.Error(), c.want) || !strings.HasSuffix(err.Error(), InstallCommand) {
				t.Fatalf("got %v; want %q and the cure", err, c.want)
			}
			if errors.Is(err, ErrNotInstalled) != (name == "none") {
				t.Errorf("ErrNotInstalled is for no Firecracker at all; got %v", err)
			}
		})
	}
}
