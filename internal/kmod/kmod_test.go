package kmod

import (
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

func index(t testing.TB, dep, alias, softdep string) *Index {
	x, err := Open(fstest.MapFS{
		"modules.dep": {Data: []byte(dep)}, "modules.alias": {Data: []byte(alias)},
		"modules.softdep": {Data: []byte(softdep)}, "modules.builtin": {Data: []byte("kernel/fs/ext4/ext4.ko\n")},
	})
	if err != nil {
		t.Fatal(err)
	}
	return x
}

const (
	dep     = "k/nft-nat.ko.xz: k/nf_tables.ko.xz k/crc.ko.xz\r\nk/nf_tables.ko.xz: k/crc.ko.xz\nk/crc.ko.xz:\nk/fast.ko:\nk/fuse.ko:\n"
	alias   = "# Aliases\nalias nft-expr-nat nft_nat\nalias crypto-crc* fast\nalias fs-fuse fuse\n"
	softdep = "softdep crc pre: crypto-crc32c absent post: fuse\n"
)

func TestFiles(t *testing.T) {
	x := index(t, dep, alias, softdep)
	for names, want := range map[string]string{
		"nft-expr-nat":      "k/fast.ko k/crc.ko.xz k/nf_tables.ko.xz k/nft-nat.ko.xz",
		"nf_tables nft_nat": "k/fast.ko k/crc.ko.xz k/nf_tables.ko.xz k/nft-nat.ko.xz",
		"fs-fuse ext4":      "k/fuse.ko",
	} {
		if got, err := x.Files(strings.Fields(names)...); err != nil || strings.Join(got, " ") != want {
			t.Errorf("%s: got %v, %v; want %s", names, got, err, want)
		}
	}
	if _, err := x.Files("absent"); err == nil || !strings.Contains(err.Error(), "no module absent") {
		t.Errorf("an unknown module gave %v", err)
	}
}

func FuzzFiles(f *testing.F) {
	f.Add(dep, alias, softdep, "nft-expr-nat")
	f.Add("a.ko: b.ko\nb.ko: a.ko\n", "alias [ a\n", "softdep a pre: a\n", "a")
	f.Fuzz(func(t *testing.T, dep, alias, softdep, name string) {
		files, _ := index(t, dep, alias, softdep).Files(name)
		if n := len(files); len(slices.Compact(slices.Sorted(slices.Values(files)))) != n {
			t.Errorf("a file is loaded twice: %q", files)
		}
	})
}
