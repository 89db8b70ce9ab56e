// Package envfile reads dotenv files. They hold secrets, so an error gives the
// number of a line and nothing that is on it.
package envfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// MaxSize bounds a file. A sandbox's whole environment may be half of it.
const MaxSize = 1 << 20

// Read returns the variables in the file at path, which may be a pipe.
func Read(path string) (map[string]string, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, MaxSize+1))
	if err != nil {
		return nil, err
	}
	vars, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return vars, nil
}

// Parse returns the variables in a file's content. Nothing is expanded, and the
// last of two with one name wins.
func Parse(data []byte) (map[string]string, error) {
	if len(data) > MaxSize {
		return nil, fmt.Errorf("an env file may have %d MiB; put large values in files of their own", MaxSize>>20)
	}
	whole, err := decode(data)
	if err != nil {
		return nil, err
	}
	whole = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n").Replace(whole)
	vars := map[string]string{}
	for text := whole; ; {
		if text = strings.TrimLeftFunc(text, blank); text == "" {
			return vars, nil
		}
		if text[0] == '#' {
			_, text, _ = strings.Cut(text, "\n")
			continue
		}
		name, value, rest, err := assignment(text)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", 1+strings.Count(whole[:len(whole)-len(text)], "\n"), err)
		}
		vars[name], text = value, rest
	}
}

// decode undoes UTF-16, which is what Windows PowerShell's ">" writes.
func decode(data []byte) (string, error) {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	default:
		return string(data), nil
	}
	if len(data)%2 != 0 {
		return "", errors.New("the file starts as UTF-16 and does not end so; save it as UTF-8")
	}
	units := make([]uint16, len(data)/2)
	for i := range units {
		units[i] = order.Uint16(data[2*i:])
	}
	return string(utf16.Decode(units)), nil
}

// blank takes in byte order marks, which files that were joined have in their
// middle, and the zero-width space that comes with text from web pages.
func blank(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == '\u200b' }

func blankInLine(r rune) bool { return r != '\n' && blank(r) }

var validName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_.-]*$`)

// assignment reads the NAME=value at the start of text.
func assignment(text string) (name, value, rest string, err error) {
	line, _, _ := strings.Cut(text, "\n")
	name, _, found := strings.Cut(line, "=")
	switch {
	case strings.ContainsRune(line, 0):
		return "", "", "", errNotText
	case !found:
		return "", "", "", errors.New("expected NAME=value; a value of several lines needs quotes around it")
	}
	text = text[len(name)+1:]
	words := strings.FieldsFunc(name, blank)
	if len(words) == 2 && words[0] == "export" {
		words = words[1:]
	}
	if len(words) != 1 || !validName.MatchString(words[0]) {
		return "", "", "", errors.New(`the name before "=" must be letters, digits, "_", "." or "-", and start with a letter or "_"`)
	}
	switch start := strings.TrimLeftFunc(text, blankInLine); {
	case strings.HasPrefix(start, `"`), strings.HasPrefix(start, "'"):
		value, rest, err = quoted(start)
	case strings.HasPrefix(start, "“"), strings.HasPrefix(start, "‘"):
		err = errors.New(`the value starts with a curly quote; use " or ' around it`)
	default:
		value, rest = bare(text)
	}
	if err == nil && (!utf8.ValidString(value) || strings.ContainsRune(value, 0)) {
		err = errNotText
	}
	return words[0], value, rest, err
}

var errNotText = errors.New("this is not UTF-8 text; save the file as UTF-8")

// bare reads a value without quotes. A "#" starts a comment only after a space,
// so that a password or a URL may hold one.
func bare(text string) (value, rest string) {
	value, rest, _ = strings.Cut(text, "\n")
	afterBlank := false
	for i, r := range value {
		if r == '#' && afterBlank {
			value = value[:i]
			break
		}
		afterBlank = blank(r)
	}
	return strings.TrimFunc(value, blank), rest
}

var escapes = map[byte]byte{'n': '\n', 'r': '\r', 't': '\t', '"': '"', '\\': '\\', '$': '$'}

// quoted reads a value from its opening quote. Only double quotes have escapes.
func quoted(text string) (value, rest string, err error) {
	var b strings.Builder
	for i := 1; i < len(text); i++ {
		c := text[i]
		if c == text[0] {
			tail, rest, _ := strings.Cut(text[i+1:], "\n")
			if tail = strings.TrimFunc(tail, blank); tail != "" && tail[0] != '#' {
				return "", "", errors.New(`text follows the value's closing quote; close the quote, or write a quote within as \" between double quotes`)
			}
			return b.String(), rest, nil
		}
		if c == '\\' && text[0] == '"' && i+1 < len(text) {
			if meant, ok := escapes[text[i+1]]; ok {
				c = meant
				i++
			}
		}
		b.WriteByte(c)
	}
	return "", "", errors.New("the value's quote is never closed")
}
