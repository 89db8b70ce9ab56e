package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/archive"
)

// sandboxHome is where relative paths in a sandbox start.
const sandboxHome = "/home/user"

func cpCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "cp SOURCE... TARGET", SuggestFor: []string{"copy", "upload", "download"},
		Short: "Copy files and directories to and from a sandbox",
		Long: `Copy files and directories to and from a sandbox, with modes and symbolic links.

A path in a sandbox is SANDBOX:PATH, and a relative one starts at ` + sandboxHome + `.
If TARGET is a directory, SOURCE goes inside it; DIR/. copies only what DIR holds.
"-" is standard input or output: a file's bytes, or for a directory a tar.`,
		Example: `  torpor cp ./project dev:
  torpor cp dev:project/out.log .
  torpor cp dev:/etc/os-release -
  git archive HEAD | torpor cp - dev:src/`,
		Args: takes("SOURCE", "TARGET..."), ValidArgsFunction: completePlace,
		RunE: func(cmd *cobra.Command, args []string) error {
			places, err := openPlaces(cmd, args)
			if err != nil {
				return err
			}
			sources, target := places[:len(places)-1], places[len(places)-1]
			ctx := cmd.Context()
			if target.sandbox == nil && target.path != "-" {
				var stop func()
				ctx, stop = interruptible(cmd) // To remove a half-written file.
				defer stop()
			}
			if len(sources) > 1 && !target.isDir(ctx) && (target.sandbox == nil || !target.slash) {
				return fmt.Errorf("%s must be a directory, to take several sources", target.typed)
			}
			copied := []copyResult{}
			for _, source := range sources {
				result, err := copyOne(ctx, cmd, source, target)
				if ctx.Err() != nil {
					return context.Cause(ctx)
				} else if err != nil {
					return err
				}
				copied = append(copied, result)
			}
			if target.path == "-" {
				return nil
			}
			return Print(cmd, copied, func() {})
		},
	}
	cmd.Flags().BoolP("recursive", "r", false, "accepted, and not needed")
	return cmd
}

// A place is one of cp's arguments.
type place struct {
	typed string
	// ref names a sandbox, and sandbox is that one. For this machine they are zero.
	ref     string
	sandbox *client.Sandbox
	// path is "-" for a standard stream. In a sandbox it is clean and absolute.
	path string
	// slash is set if the user wrote it as a directory.
	slash bool
	// name is its name inside a target directory, or "" if it has none of its own.
	name string
}

func parsePlace(typed string) (place, error) {
	p := place{typed: typed, path: typed}
	if ref, rest, found := strings.Cut(typed, ":"); found && !strings.Contains(ref, "/") {
		if ref == "" {
			return p, fmt.Errorf("%q has no sandbox before its colon", typed)
		}
		if rest == "~" || strings.HasPrefix(rest, "~/") {
			rest = sandboxHome + rest[1:]
		}
		p.ref, p.path = ref, rest
	} else if typed == "" {
		return p, errors.New("a path is empty")
	}
	p.slash = strings.HasSuffix(p.path, "/") || strings.HasSuffix(p.path, "/.")
	if name := path.Base(p.path); name != "." && name != ".." && name != "/" && typed != "-" {
		p.name = name
	}
	if p.ref != "" {
		if !path.IsAbs(p.path) {
			p.path = sandboxHome + "/" + p.path
		}
		p.path = path.Clean(p.path)
	}
	return p, nil
}

func openPlaces(cmd *cobra.Command, args []string) (places []place, err error) {
	for _, arg := range args {
		p, err := parsePlace(arg)
		if err != nil {
			return nil, usageError(cmd, "%v", err)
		}
		places = append(places, p)
	}
	for _, p := range places[:len(places)-1] {
		if p.ref == "" && places[len(places)-1].ref == "" {
			return nil, usageError(cmd, "SOURCE or TARGET must be in a sandbox, written SANDBOX:PATH")
		}
	}
	for i, p := range places {
		if p.ref != "" {
			if places[i].sandbox, err = enter(cmd, p.ref); err != nil {
				return nil, err
			}
		}
	}
	return places, nil
}

// isDir follows a symbolic link. What cannot be looked at fails when it is written.
func (p place) isDir(ctx context.Context) bool {
	if p.sandbox != nil {
		_, _, err := p.sandbox.ListDir(ctx, p.path, client.Page{Limit: 1})
		return err == nil
	}
	info, err := os.Stat(p.path)
	return p.path != "-" && err == nil && info.IsDir()
}

// open streams a file, or a directory's contents as a tar. A Mode of zero is unknown.
func (p place) open(ctx context.Context, stdin io.Reader) (*client.Download, error) {
	if p.sandbox != nil {
		return p.sandbox.OpenTar(ctx, p.path)
	}
	if p.path == "-" {
		return &client.Download{ReadCloser: io.NopCloser(stdin)}, nil
	}
	f, err := os.Open(p.path)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	switch {
	case err != nil:
		return nil, errors.Join(err, f.Close())
	case info.Mode().IsRegular():
		return &client.Download{ReadCloser: f, Size: info.Size(), Mode: info.Mode().Perm()}, nil
	case !info.IsDir():
		return &client.Download{ReadCloser: f}, nil
	}
	r, w := io.Pipe()
	go func() { w.CloseWithError(archive.WriteTar(w, p.path)) }()
	return &client.Download{ReadCloser: r, Mode: info.Mode().Perm(), Archive: true}, f.Close()
}

// copyResult is what --json prints for each source.
type copyResult struct {
	Source string `json:"source"`
	// Path is where the copy is.
	Path  string `json:"path"`
	Bytes int64  `json:"bytes"`
}

func copyOne(ctx context.Context, cmd *cobra.Command, source, target place) (copyResult, error) {
	content, err := source.open(ctx, cmd.InOrStdin())
	if err != nil {
		return copyResult{}, err
	}
	defer content.Close()
	if target.path == "-" && isTerminal(cmd.OutOrStdout()) {
		if content.Archive {
			return copyResult{}, fmt.Errorf("%s is a directory, which comes as a tar; redirect the output or name a target", source.typed)
		}
		// Progress would be drawn over it.
		_, err := io.Copy(cmd.OutOrStdout(), content)
		return copyResult{}, err
	}
	into := target.isDir(ctx) || (target.slash && !content.Archive)
	if into && source.path == "-" {
		content.Archive = true
	}
	to, derived := target.path, into && source.name != ""
	if derived {
		to = strings.TrimSuffix(to, "/") + "/" + source.name
	}
	p := startProgress(cmd, "Copying "+source.typed)
	defer p.stop()
	p.total.Store(content.Size)
	r := p.reader(content)
	switch {
	case target.path == "-":
		_, err = io.Copy(cmd.OutOrStdout(), r)
	case target.sandbox != nil && content.Archive:
		err = uploadDir(ctx, target.sandbox, to, r, content.Mode)
	case target.sandbox != nil:
		_, err = target.sandbox.WriteFile(ctx, to, r, content.Mode)
	default:
		err = saveLocally(to, r, content, !derived)
	}
	if err != nil {
		err = fmt.Errorf("copying %s to %s: %w", source.typed, target.typed, localCause(err))
		if into && source.path == "-" {
			err = fmt.Errorf("%w\nA directory takes a tar from standard input; for other input, name the file to write", err)
		}
	}
	return copyResult{Source: source.typed, Path: to, Bytes: p.done.Load()}, err
}

// localCause drops the request from around the failure to read its body.
func localCause(err error) error {
	if cause, ok := errors.AsType[*fs.PathError](err); ok && cause.Op == "open" {
		return cause
	}
	return err
}

// completePlace offers sandboxes once their start is typed, and else local files.
func completePlace(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	if strings.Contains(typed, ":") {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	if files, _ := filepath.Glob(typed + "*"); typed == "" || len(files) > 0 || !plainWord(typed) {
		return nil, cobra.ShellCompDirectiveDefault
	}
	words, directive := completeAll(sandboxChoices)(cmd, nil, typed)
	for i, word := range words {
		words[i] = strings.Replace(word, "\t", ":\t", 1)
	}
	return words, directive | cobra.ShellCompDirectiveNoSpace
}
