package cli

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
)

const (
	defaultDetachKeys = "ctrl-p,ctrl-q"
	// keyPatience is how long the start of the detach keys is held back. Ctrl-P
	// by itself is a shell's previous line.
	keyPatience = time.Second
	// resetModes undoes what a full-screen program would have undone had it ended
	// well: the other screen, hidden cursor, mouse and paste reports, and colours.
	resetModes = "\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?1l\x1b[0m\r\n"
)

// detachKeys is a flag for the keys that leave a terminal. With none, no keys do.
type detachKeys struct {
	text string
	keys []byte
}

func (d *detachKeys) addFlag(cmd *cobra.Command) {
	_ = d.Set(defaultDetachKeys)
	cmd.Flags().Var(d, "detach-keys", "keys that leave a terminal running, or none")
}

func (d *detachKeys) Type() string { return "keys" }

func (d *detachKeys) String() string { return d.text }

func (d *detachKeys) Set(text string) error {
	if *d = (detachKeys{text: text}); text == "none" {
		return nil
	}
	for key := range strings.SplitSeq(text, ",") {
		key = strings.TrimSpace(key)
		switch upper := strings.ToUpper(key); {
		case len(key) == 1:
			d.keys = append(d.keys, key[0])
		case len(upper) == 6 && strings.HasPrefix(upper, "CTRL-") && upper[5] >= '@' && upper[5] <= '_':
			d.keys = append(d.keys, upper[5]-'@')
		default:
			return errors.New("write keys like ctrl-p,ctrl-q or ctrl-], or none")
		}
	}
	return nil
}

// keyScanner finds the detach keys in input, however it is split.
type keyScanner struct{ keys, held []byte }

// scan returns what may be passed on, and whether the keys followed it.
func (k *keyScanner) scan(input []byte) (pass []byte, found bool) {
	if len(k.keys) == 0 {
		return input, false
	}
	input = append(k.flush(), input...)
	if before, _, found := bytes.Cut(input, k.keys); found {
		return before, true
	}
	n := min(len(input), len(k.keys)-1)
	for !bytes.HasSuffix(input, k.keys[:n]) {
		n--
	}
	k.held = bytes.Clone(k.keys[:n])
	return input[:len(input)-n], false
}

func (k *keyScanner) flush() (held []byte) {
	held, k.held = k.held, nil
	return held
}

// terminalSize returns the size of the user's terminal, or a usual one.
func terminalSize() api.TerminalSize {
	for _, f := range []*os.File{os.Stdout, os.Stdin, os.Stderr} {
		if cols, rows, err := term.GetSize(int(f.Fd())); err == nil && cols > 0 && rows > 0 {
			return api.TerminalSize{Cols: cols, Rows: rows}
		}
	}
	return api.TerminalSize{Cols: 80, Rows: 24}
}

// takeTerminal gives the process every key and every change of size, until restore.
// abrupt says that the process had no chance to reset the terminal's modes.
func takeTerminal(stream *client.Stream, detach detachKeys) (restore func(abrupt bool), err error) {
	fd := int(os.Stdin.Fd())
	state, err := term.MakeRaw(fd)
	if err != nil {
		return nil, fmt.Errorf("setting up the terminal: %w", err)
	}
	resized := make(chan os.Signal, 1)
	resized <- syscall.SIGWINCH // The process may have been started on another terminal.
	signal.Notify(resized, syscall.SIGWINCH)
	go func() {
		for range resized {
			_ = stream.Resize(terminalSize())
		}
	}()
	go relayKeys(stream, keyScanner{keys: detach.keys})
	return func(abrupt bool) {
		signal.Stop(resized)
		close(resized)
		if abrupt && isTerminal(os.Stdout) {
			fmt.Print(resetModes)
		}
		_ = term.Restore(fd, state)
	}, nil
}

// relayKeys closes the stream at the detach keys.
func relayKeys(stream *client.Stream, scanner keyScanner) {
	// The queue lets the keys work while the server is away and writes wait.
	typed, queue, sent := make(chan []byte), make(chan []byte, 1024), make(chan struct{})
	go func() {
		defer close(typed)
		for buffer := make([]byte, 4096); ; {
			n, err := os.Stdin.Read(buffer)
			if err != nil {
				return
			}
			typed <- bytes.Clone(buffer[:n])
		}
	}()
	go func() {
		defer close(sent)
		for input := range queue {
			_, _ = stream.Write(input)
		}
	}()
	for found := false; !found; {
		select {
		case input, ok := <-typed:
			if !ok {
				close(queue)
				return // SIGHUP follows.
			}
			input, found = scanner.scan(input)
			queue <- input
		case <-time.After(keyPatience):
			if held := scanner.flush(); len(held) > 0 {
				queue <- held
			}
		}
	}
	close(queue)
	select {
	case <-sent:
	case <-time.After(keyPatience):
	}
	stream.Close()
}
