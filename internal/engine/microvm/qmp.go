package microvm

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// qmp is one conversation with QEMU. Unlike the clients in libraries, it bounds
// what it reads and ends with its context: a guest may have taken QEMU over.
type qmp struct {
	conn    *net.UnixConn
	replies *json.Decoder
}

func (m *machine) withQMP(ctx context.Context, talk func(*qmp) error) error {
	conn, err := m.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	q := &qmp{conn: conn, replies: json.NewDecoder(io.LimitReader(conn, maxReplies))}
	if err := q.run("qmp_capabilities", nil, nil, nil); err != nil {
		return err
	}
	return talk(q)
}

// run sends a command, with file if that is not nil, and decodes its result.
func (q *qmp) run(command string, args object, file *os.File, result any) error {
	id := newName()
	request := object{"execute": command, "id": id}
	if args != nil {
		request["arguments"] = args
	}
	text, err := json.Marshal(request)
	if err != nil {
		return err
	}
	var rights []byte
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	if _, _, err := q.conn.WriteMsgUnix(text, rights, nil); err != nil {
		return fmt.Errorf("%s: %w", command, err)
	}
	for {
		var reply struct {
			ID     any
			Return json.RawMessage
			Error  *struct{ Desc string }
		}
		switch err := q.replies.Decode(&reply); {
		case err != nil:
			return fmt.Errorf("%s: %w", command, err)
		case reply.ID != id:
			// It is the greeting, an event, or the answer to a server that was killed.
		case reply.Error != nil:
			return fmt.Errorf("%s: %w", command, monitorError(reply.Error.Desc))
		case result == nil:
			return nil
		default:
			return json.Unmarshal(reply.Return, result)
		}
	}
}
