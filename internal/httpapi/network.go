package httpapi

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/control"
	"github.com/torpor-sandbox/torpor/internal/db"
	"github.com/torpor-sandbox/torpor/internal/egress"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

func (h *server) setNetwork(w http.ResponseWriter, r *http.Request) error {
	// An empty body must not pass for an empty object, which lifts every rule.
	var req *api.Network
	if err := readJSON(w, r, &req); err != nil {
		return err
	}
	if req == nil {
		return fault.New(fault.BadRequest, "the body must hold the new rules; send {} for none")
	}
	rules, err := h.control.SetNetwork(r.Context(), pathID(r), *req)
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, control.NetworkOf(rules))
}

func (q *query) logLimit() int { return cmp.Or(q.number("limit", 1, 200), 50) }

// time returns a parameter, or the zero time if it is absent.
func (q *query) time(name, expected string) time.Time {
	// A "+" that was not escaped arrives as a space.
	t, err := time.Parse(time.RFC3339, strings.ReplaceAll(q.Get(name), " ", "+"))
	if err != nil && q.Get(name) != "" {
		q.problems = append(q.problems, name+" must be "+expected+" such as 2030-01-31T12:00:00Z")
	}
	return t
}

func (h *server) networkLog(w http.ResponseWriter, r *http.Request) error {
	q := queryOf(r)
	wanted := db.EventQuery{
		Sandbox: pathID(r), Limit: q.logLimit(), Since: q.time("since", "a time"),
		Verdict: q.choice("verdict", egress.Allowed, egress.Blocked, egress.Failed),
	}
	if id, err := strconv.ParseInt(q.Get("before"), 10, 64); err == nil && id > 0 {
		wanted.BeforeID = id
	} else {
		wanted.Before = q.time("before", "a next_cursor, or a time")
	}
	if err := q.err(); err != nil {
		return err
	}
	events, more, err := h.control.NetworkLog(r.Context(), wanted)
	if err != nil {
		return err
	}
	page := api.NetworkLog{Data: each(events, networkEvent), HasMore: more}
	if more {
		page.NextCursor = new(strconv.FormatInt(events[len(events)-1].ID, 10))
	}
	return reply(w, http.StatusOK, page)
}

func networkEvent(e *db.Event) api.NetworkEvent {
	out := api.NetworkEvent{Kind: e.Kind, ID: e.ID, TS: api.Time{Time: e.Time}, Host: e.Host, Method: e.Method, Path: e.Path, Reason: e.Reason}
	if e.Kind == egress.KindRequest {
		out.SecretID, out.Status, out.UpstreamStatus, out.ErrorCode = e.SecretID, e.Status, e.UpstreamStatus, e.ErrorCode
		out.LatencyMs = new(int(e.Latency.Milliseconds()))
		return out
	}
	if e.DstIP.IsValid() {
		out.DstIP = e.DstIP.String()
	}
	out.DstPort, out.Verdict, out.MatchRule = &e.DstPort, api.Verdict(e.Verdict), e.MatchRule
	out.BytesSent, out.BytesRecv = &e.BytesSent, &e.BytesRecv
	return out
}
