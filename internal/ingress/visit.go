package ingress

import (
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/internal/fault"
)

const (
	// secureCookie has a prefix under which browsers let no other host set it.
	secureCookie = "__Host-torpor-preview"
	// plainCookie is for clients that refuse a secure cookie from http://*.localhost.
	plainCookie = "torpor-preview"
	// maxCookieAge is the longest that browsers keep one.
	maxCookieAge = 400 * 24 * time.Hour
	// maxTokens bounds the look-ups that one request can cause.
	maxTokens = 6
)

// A visit is one request to a preview.
type visit struct {
	*http.Request
	target
	secure bool
}

// A pass is the token that let a visit in.
type pass struct {
	token   string
	expires time.Time
}

func (v visit) origin() string {
	if v.secure {
		return "https://" + v.Host
	}
	return "http://" + v.Host
}

// admit tries each token that the request has, since an old link may come with a good cookie.
func (v visit) admit(backend Backend) (p pass, err error) {
	linked, _ := cutToken(v.URL.RawQuery)
	tokens := []string{linked, v.Header.Get(api.HeaderPreviewToken)}
	cookies := v.CookiesNamed(secureCookie)
	if !v.secure {
		cookies = append(cookies, v.CookiesNamed(plainCookie)...)
	}
	foreign := v.foreign()
	for _, cookie := range cookies {
		if !foreign {
			tokens = append(tokens, cookie.Value)
		}
	}
	if tokens = slices.DeleteFunc(slices.Compact(tokens), func(token string) bool { return token == "" }); len(tokens) == 0 {
		tokens = []string{""}
	}
	for _, p.token = range tokens[:min(len(tokens), maxTokens)] {
		if p.expires, err = backend.Preview(v.Context(), v.id, v.port, p.token); fault.CodeOf(err) != fault.Unauthorized {
			return p, err
		}
	}
	if foreign && len(cookies) > 0 {
		err = fault.New(fault.Unauthorized, "a private preview's cookie is not good for requests from other pages; send a token as %s", api.HeaderPreviewToken)
	}
	return pass{}, err
}

// foreign reports whether a page of another origin made the request, other than
// by a link. SameSite cannot tell: to a browser, all previews are one site.
func (v visit) foreign() bool {
	switch v.Header.Get("Sec-Fetch-Site") {
	case "same-origin", "none":
		return false
	case "":
		// WebSockets and old browsers say only this.
		origin := v.Header.Get("Origin")
		return origin != "" && !strings.EqualFold(origin, v.origin())
	}
	return v.Method != http.MethodGet || v.Header.Get("Sec-Fetch-Mode") != "navigate"
}

// followsLink reports whether the request has a token in its URL, and can be redirected.
func (v visit) followsLink() bool {
	token, _ := cutToken(v.URL.RawQuery)
	return token != "" && (v.Method == http.MethodGet || v.Method == http.MethodHead) && v.Header.Get("Upgrade") == ""
}

// leaveLink moves the token from the URL, where pages and their logs would see it, to a cookie.
func (v visit) leaveLink(w http.ResponseWriter, p pass) {
	linked, rest := cutToken(v.URL.RawQuery)
	// Partitioned lets the link work in a frame, and only for the site that framed it.
	cookie := http.Cookie{
		Name: secureCookie, Value: linked, Path: "/", HttpOnly: true, MaxAge: int(maxCookieAge.Seconds()),
		Secure: true, SameSite: http.SameSiteNoneMode, Partitioned: true,
	}
	if !p.expires.IsZero() {
		cookie.MaxAge = int(max(time.Until(p.expires), 0).Seconds()) + 1
	}
	if p.token == linked && cookie.Valid() == nil {
		http.SetCookie(w, &cookie)
		if !v.secure {
			cookie.Name, cookie.Secure, cookie.SameSite, cookie.Partitioned = plainCookie, false, http.SameSiteLaxMode, false
			http.SetCookie(w, &cookie)
		}
	}
	// With the origin in front, a path like //example.com leads nowhere else.
	to := v.origin() + "/" + strings.TrimPrefix(v.URL.EscapedPath(), "/")
	if rest != "" {
		to += "?" + rest
	}
	w.Header().Set("Location", to)
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(http.StatusFound)
}

// cutToken takes the token out of a query, and leaves the rest byte for byte.
func cutToken(query string) (token, rest string) {
	fields := slices.DeleteFunc(strings.Split(query, "&"), func(field string) bool {
		name, value, _ := strings.Cut(field, "=")
		if name, _ = url.QueryUnescape(name); name == api.QueryPreviewToken && token == "" {
			token, _ = url.QueryUnescape(value)
		}
		return name == api.QueryPreviewToken
	})
	return token, strings.Join(fields, "&")
}

// rewrite addresses the request to the guest, which never sees a token.
func (v visit) rewrite(r *httputil.ProxyRequest) {
	r.Out.URL.Scheme, r.Out.URL.Host = "http", v.label()
	_, r.Out.URL.RawQuery = cutToken(v.URL.RawQuery)
	r.SetXForwarded()
	if v.secure {
		r.Out.Header.Set("X-Forwarded-Proto", "https")
	}
	r.Out.Header.Del(api.HeaderPreviewToken)
	r.Out.Header.Del("Cookie")
	cookies := strings.Split(strings.Join(v.Header.Values("Cookie"), "; "), ";")
	if kept := strings.TrimSpace(strings.Join(slices.DeleteFunc(cookies, ourCookie), ";")); kept != "" {
		r.Out.Header.Set("Cookie", kept)
	}
}

func ourCookie(pair string) bool {
	name, _, _ := strings.Cut(pair, "=")
	name = strings.TrimSpace(name)
	return name == secureCookie || name == plainCookie
}

// confine keeps what a reply tells the browser to its own origin.
func confine(resp *http.Response) error {
	var cookies []string
	for _, line := range resp.Header.Values("Set-Cookie") {
		parts := strings.Split(line, ";")
		attributes := slices.DeleteFunc(parts[1:], func(attribute string) bool {
			name, _, _ := strings.Cut(attribute, "=")
			return strings.EqualFold(strings.TrimSpace(name), "Domain")
		})
		// A cookie with no name is sent back as its value alone.
		if !ourCookie(strings.TrimLeft(parts[0], "= \t")) {
			cookies = append(cookies, strings.Join(parts[:1+len(attributes)], ";"))
		}
	}
	resp.Header["Set-Cookie"] = cookies
	// This would clear the cookies of the whole domain.
	resp.Header.Del("Clear-Site-Data")
	// This stops two pages from joining their origins through document.domain.
	resp.Header.Set("Origin-Agent-Cluster", "?1")
	return nil
}
