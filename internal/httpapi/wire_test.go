package httpapi

import (
	"bytes"
	"encoding/json"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

func FuzzDecodeJSON(f *testing.F) {
	for _, seed := range []string{
		"", "\ufeff{}\r\n", "null", "[]", "{}{}", "{}]", `{"name":"a","metadata":{"k":"v"}}`, `{"timeout_seconds":"1"}`,
		`{"timeout_seconds":1e99}`, `{"command":"ls","terminal":{"cols":[]}}`, `{"name":`, `{"\ud800":1}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, v := range []any{new(api.CreateRequest), new(api.PatchRequest), new(api.ExecRequest)} {
			err := decodeJSON(data, v)
			bare := bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\ufeff")))
			if err == nil && len(bare) > 0 && !json.Valid(bare) {
				t.Fatalf("%q was taken as a %T", data, v)
			}
			if code := fault.CodeOf(err); err != nil && ((code != fault.BadRequest && code != fault.TooLarge) || len(err.Error()) > 1200) {
				t.Fatalf("%q was refused as %q: %v", data, code, err)
			}
		}
	})
}
