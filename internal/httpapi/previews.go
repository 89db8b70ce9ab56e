package httpapi

import (
	"net/http"
	"strconv"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/db"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

// PreviewURL returns where the client that sent r finds a port of a sandbox, with
// no slash at its end.
type PreviewURL func(r *http.Request, id string, port int) string

func (h *server) portOf(r *http.Request, p db.Port) api.PreviewPort {
	return api.PreviewPort{Port: p.Port, Access: api.Access(p.Access), TokenVersion: p.Version, URL: h.previewURL(r, pathID(r), p.Port)}
}

func pathPort(r *http.Request) (int, error) {
	port, err := strconv.Atoi(r.PathValue("port"))
	if err != nil {
		return 0, fault.New(fault.BadRequest, "the port must be a whole number, not %.32q", r.PathValue("port"))
	}
	return port, nil
}

func (h *server) listPorts(w http.ResponseWriter, r *http.Request) error {
	s, err := h.control.Get(r.Context(), pathID(r))
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, api.PreviewPorts{
		PreviewAccess: s.PreviewAccess, Ports: each(s.Ports, func(p db.Port) api.PreviewPort { return h.portOf(r, p) }),
	})
}

func (h *server) publish(w http.ResponseWriter, r *http.Request) error {
	var req api.PublishRequest
	if err := readJSON(w, r, &req); err != nil {
		return err
	}
	port, err := h.control.Publish(r.Context(), pathID(r), req)
	if err != nil {
		return err
	}
	return reply(w, http.StatusOK, h.portOf(r, port))
}

func (h *server) unpublish(w http.ResponseWriter, r *http.Request) error {
	port, err := pathPort(r)
	if err != nil {
		return err
	}
	return noContent(w, h.control.Unpublish(r.Context(), pathID(r), port))
}

func (h *server) previewToken(rotate bool) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		var req api.TokenRequest
		if err := readJSON(w, r, &req); err != nil {
			return err
		}
		number, err := pathPort(r)
		if err != nil {
			return err
		}
		g, err := h.control.PreviewToken(r.Context(), pathID(r), number, req, rotate)
		if err != nil {
			return err
		}
		port := h.portOf(r, g.Port)
		return reply(w, http.StatusOK, api.PreviewToken{
			Port: port.Port, Access: port.Access, TokenVersion: port.TokenVersion, URL: port.URL, PreviewAccess: g.Sandbox.PreviewAccess,
			Token: g.Token, ExpiresAt: api.Time{Time: g.Expires}, Header: api.HeaderPreviewToken, QueryParam: api.QueryPreviewToken,
			SignedURL: port.URL + "/?" + api.QueryPreviewToken + "=" + g.Token,
		})
	}
}
