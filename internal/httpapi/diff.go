package httpapi

import (
	"net/http"

	"github.com/torpor-sandbox/torpor/internal/control"
	"github.com/torpor-sandbox/torpor/internal/treediff"
)

func (h *server) diff(w http.ResponseWriter, r *http.Request) error {
	q := queryOf(r)
	req := control.DiffRequest{
		From: canonicalID(q.Get("from")), To: canonicalID(q.Get("to")), Paths: q.Values["path"], Excludes: q.Values["exclude"],
		Patch: q.flag("patch"), Limit: q.number("limit", 1, treediff.MaxChanges),
	}
	if err := q.err(); err != nil {
		return err
	}
	result, err := h.transfers.Diff(r.Context(), req)
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, result)
}
