package agentrpc

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/torpor-sandbox/torpor/internal/fault"
)

type callerFunc func(context.Context, *Request) (*Response, error)

func (f callerFunc) Send(ctx context.Context, req *Request) (*Response, error) { return f(ctx, req) }

// cutConn breaks after left bytes, counting both directions.
type cutConn struct {
	net.Conn
	left int
}

func (c *cutConn) pass(move func([]byte) (int, error), p []byte) (int, error) {
	n, err := move(p[:min(len(p), c.left)])
	if c.left -= n; c.left == 0 {
		err = io.ErrClosedPipe
		c.Close()
	}
	return n, err
}

func (c *cutConn) Read(p []byte) (int, error)  { return c.pass(c.Conn.Read, p) }
func (c *cutConn) Write(p []byte) (int, error) { return c.pass(c.Conn.Write, p) }

func TestOnceOnlyRequestsSurviveCutConnections(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var mu sync.Mutex
		var got, want []byte
		server := NewServer()
		Input.HandleData(server, func(_ InputArgs, data []byte) (InputResult, []byte, error) {
			mu.Lock()
			defer mu.Unlock()
			got = append(got, data...)
			return InputResult{Written: len(got)}, nil, nil
		})
		var served sync.WaitGroup
		cuts := rapid.SliceOfN(rapid.IntRange(1, 400), 0, 40).Draw(t, "cuts")
		client := NewClient(func(context.Context) (net.Conn, error) {
			near, far := net.Pipe()
			served.Go(func() { server.ServeConn(far) })
			if len(cuts) > 0 {
				near, cuts = &cutConn{near, cuts[0]}, cuts[1:]
			}
			return near, nil
		})
		persistent := callerFunc(func(ctx context.Context, req *Request) (*Response, error) {
			for {
				if resp, err := client.Send(ctx, req); err == nil {
					return resp, nil
				}
			}
		})
		for _, data := range rapid.SliceOfN(rapid.SliceOfN(rapid.Byte(), 1, 30), 1, 20).Draw(t, "writes") {
			want = append(want, data...)
			if result, _, err := Input.Exchange(t.Context(), persistent, InputArgs{}, data); err != nil || result.Written != len(want) {
				t.Fatalf("answered %+v, %v after %d bytes", result, err, len(want))
			}
		}
		client.Close()
		if served.Wait(); !bytes.Equal(got, want) {
			t.Fatalf("the agent took %x, want %x", got, want)
		}
	})
}

func FuzzReadFrame(f *testing.F) {
	var whole bytes.Buffer
	_ = writeFrame(&whole, request{Op: "put", Args: json.RawMessage("{}")}, []byte("data"))
	for _, seed := range []string{whole.String(), whole.String()[:20], "\xff\xff\xff\xff\x00\x00\x00\x02{}", "\x00\x00\x00\x02\xff\xff\xff\xff{}"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		var first, second request
		r := bytes.NewReader(input)
		data, err := readFrame(r, &first)
		if err != nil {
			return
		}
		var again bytes.Buffer
		if err := writeFrame(&again, first, data); err != nil {
			t.Fatal(err)
		}
		back, err := readFrame(&again, &second)
		if err != nil || second.Op != first.Op || !bytes.Equal(back, data) || !bytes.HasSuffix(input[:len(input)-r.Len()], data) {
			t.Fatalf("%+v with %x came back as %+v with %x, %v", first, data, second, back, err)
		}
	})
}

// place is a Listener that counts.
type place struct {
	t      *testing.T
	offset int64
}

func (p *place) Output(stream Stream, data []byte) error {
	if stream != Stdout && stream != Stderr {
		p.t.Errorf("output on stream %d", stream)
	}
	return p.Skipped(int64(len(data)))
}

func (p *place) Skipped(n int64) error {
	if p.offset += n; n <= 0 || p.offset < 0 {
		p.t.Errorf("moved by %d to %d", n, p.offset)
	}
	return nil
}

// Each line of the script is one of a hostile agent's answers.
func FuzzFollow(f *testing.F) {
	const good = `{"result":{"offset":0,"segments":[{"s":1,"n":1},{"s":2,"n":3}]}}`
	for _, seed := range []string{
		good + "\n" + good, strings.Replace(good, "0", "9223372036854775807", 1), strings.Replace(good, "0", "-9", 1),
		`{"result":{"segments":[{"s":3,"n":4}]}}`, `{"result":{"segments":[{"s":1,"n":-1},{"s":1,"n":5}]}}`,
		`{"result":{"offset":7}}`, `{"error":{"code":"unauthorized","message":"x"}}`, `{"error":{"code":"unavailable"}}`,
	} {
		f.Add(seed, []byte("data"), uint8(2))
	}
	f.Fuzz(func(t *testing.T, script string, data []byte, start uint8) {
		answers, at := strings.SplitN(script, "\n", 4), &place{t, int64(start)}
		agent := callerFunc(func(_ context.Context, req *Request) (*Response, error) {
			var args OutputArgs
			if err := json.Unmarshal(req.header.Args, &args); err != nil || args.Offset != at.offset {
				t.Errorf("asked for %d with the listener at %d, %v", args.Offset, at.offset, err)
			}
			if len(answers) == 0 {
				return nil, io.EOF
			}
			resp, answer := &Response{data: data}, answers[0]
			answers = answers[1:]
			return resp, json.Unmarshal([]byte(answer), &resp.header)
		})
		_, err := Follow(t.Context(), agent, OutputArgs{Offset: at.offset}, at)
		if code := fault.CodeOf(err); code == fault.Unauthorized || code == fault.Forbidden || code == fault.Unavailable {
			t.Errorf("the agent chose the code %s, on which clients replay", code)
		}
	})
}

func TestAnAnswerHasALimitOnItsValues(t *testing.T) {
	list := func(result []byte) error {
		_, err := List.Call(t.Context(), callerFunc(func(context.Context, *Request) (*Response, error) {
			return &Response{header: reply{Result: result}}, nil
		}), ListArgs{})
		return err
	}
	full, _ := json.Marshal(ListResult{Entries: slices.Repeat([]FileInfo{{Name: `",,,,,,,,\`, Target: ",,,,,,,,"}}, MaxList)})
	if err := list(full); err != nil {
		t.Errorf("a full listing: %v", err)
	}
	if list([]byte(`{"entries":[`+strings.Repeat("{},", 1<<20)+`{}]}`)) == nil {
		t.Error("a million empty entries were decoded")
	}
}
