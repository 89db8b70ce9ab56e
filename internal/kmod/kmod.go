// Package kmod finds and loads a kernel's modules, by the indexes that depmod
// writes. A guest's template need not have a modprobe of its own.
package kmod

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Index describes one kernel's modules.
type Index struct {
	// files lists, for each module, its own file and then those that it needs.
	files   map[string][]string
	builtin map[string]bool
	// before lists the modules or aliases that a module wants loaded first.
	before  map[string][]string
	aliases string
}

// Open reads the indexes at the top of a directory such as /lib/modules/VERSION.
func Open(dir fs.FS) (*Index, error) {
	read := func(name string) string { text, _ := fs.ReadFile(dir, name); return string(text) }
	dep, err := fs.ReadFile(dir, "modules.dep")
	if err != nil {
		return nil, fmt.Errorf("%w; run depmod for that kernel", err)
	}
	x := &Index{files: map[string][]string{}, builtin: map[string]bool{}, before: map[string][]string{}, aliases: read("modules.alias")}
	for line := range strings.Lines(string(dep)) {
		if files := strings.Fields(strings.Replace(line, ":", " ", 1)); len(files) > 0 {
			x.files[nameOf(files[0])] = files
		}
	}
	for file := range strings.FieldsSeq(read("modules.builtin")) {
		x.builtin[nameOf(file)] = true
	}
	for line := range strings.Lines(read("modules.softdep")) {
		line, _, _ = strings.Cut(line, " post:")
		if words := strings.Fields(line); len(words) > 3 && words[2] == "pre:" {
			x.before[nameOf(words[1])] = append(x.before[nameOf(words[1])], words[3:]...)
		}
	}
	return x, nil
}

func nameOf(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

// Files returns the files to load, in order, for modules given by name or alias.
// What is built into the kernel needs none.
func (x *Index) Files(names ...string) ([]string, error) {
	var order []string
	seen := map[string]bool{}
	var visit func(module string)
	visit = func(module string) {
		files := x.files[module]
		if seen[module] || len(files) == 0 {
			return
		}
		seen[module] = true
		for _, file := range slices.Backward(files[1:]) {
			visit(nameOf(file))
		}
		for _, wanted := range x.before[module] {
			for _, other := range x.resolve(wanted) {
				visit(other)
			}
		}
		order = append(order, files[0])
	}
	for _, name := range names {
		modules := x.resolve(name)
		if len(modules) == 0 {
			return nil, fmt.Errorf("the kernel has no module %s", name)
		}
		for _, module := range modules {
			visit(module)
		}
	}
	return order, nil
}

func (x *Index) resolve(name string) (modules []string) {
	name = strings.ReplaceAll(name, "-", "_")
	if x.files[name] != nil || x.builtin[name] {
		return []string{name}
	}
	for line := range strings.Lines(x.aliases) {
		if words := strings.Fields(line); len(words) == 3 && words[0] == "alias" {
			if ok, _ := path.Match(strings.ReplaceAll(words[1], "-", "_"), name); ok {
				modules = append(modules, nameOf(words[2]))
			}
		}
	}
	return modules
}

// Load puts one module's file into the running kernel, unless it is there already.
func Load(file string) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	flags := 0
	if !strings.HasSuffix(file, ".ko") {
		flags = unix.MODULE_INIT_COMPRESSED_FILE
	}
	// A driver for hardware that this machine lacks has nothing to do.
	if err := unix.FinitModule(int(f.Fd()), "", flags); err != nil && !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("loading %s: %w", path.Base(file), err)
	}
	return nil
}

// Probe loads a module by name or alias, after all that it needs.
func (x *Index) Probe(dir, name string) error {
	files, err := x.Files(name)
	for _, file := range files {
		// The kernel would decompress the file before it found the module there.
		if _, missing := os.Stat("/sys/module/" + nameOf(file) + "/initstate"); missing != nil && err == nil {
			err = Load(path.Join(dir, file))
		}
	}
	return err
}
