package backend

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/minio/minio-go/v7/pkg/s3utils"
)

const (
	maxLocation = 4096
	// maxPrefix leaves room for the store's own keys in S3's 1,024 bytes.
	maxPrefix = 512
	forms     = "use a directory, file:///directory or s3://bucket/prefix"
)

// location is either a directory or the rest.
type location struct {
	dir string

	bucket       string
	prefix       string // empty, or ends in a slash
	endpoint     *url.URL
	region       string // empty asks the server
	addressing   string // "path", "virtual", or empty to go by the endpoint
	instanceRole bool
}

// Open returns the backend at a location without touching it. A bucket that
// is slow to answer is asked for probeKey, a small object that need not exist,
// to tell a long transfer from an outage.
func Open(where, probeKey string) (Backend, error) { return OpenWith(where, probeKey, nil) }

// OpenWith is Open with env, unless it is empty, in place of the environment.
func OpenWith(where, probeKey string, env map[string]string) (Backend, error) {
	getenv := os.Getenv
	if len(env) > 0 {
		getenv = func(name string) string { return env[name] }
	}
	loc, err := parseLocation(where, getenv)
	if err != nil {
		return nil, fmt.Errorf("store location: %w", err)
	}
	if loc.dir == "" {
		return openBucket(loc, probeKey, getenv)
	}
	dir, err := filepath.Abs(loc.dir)
	return directory(dir), err
}

// Resolve returns a directory's absolute path or a bucket's URL.
func Resolve(where string) (resolved string, isDir bool, err error) {
	loc, err := parseLocation(where, os.Getenv)
	if err != nil {
		return "", false, fmt.Errorf("store location: %w", err)
	}
	if loc.dir == "" {
		return strings.TrimSpace(strings.TrimPrefix(where, "\ufeff")), false, nil
	}
	dir, err := filepath.Abs(loc.dir)
	return dir, true, err
}

// parseLocation never quotes a whole URL, which may hold a secret by mistake.
func parseLocation(s string, getenv func(string) string) (location, error) {
	s = strings.TrimSpace(strings.TrimPrefix(s, "\ufeff"))
	lower := strings.ToLower(s)
	switch {
	case s == "":
		return location{}, errors.New("it is empty; " + forms)
	case len(s) > maxLocation:
		return location{}, fmt.Errorf("it is longer than %d bytes", maxLocation)
	case !strings.Contains(s, "://") && !strings.HasPrefix(lower, "s3:") && !strings.HasPrefix(lower, "file:"):
		return location{dir: s}, nil
	}
	u, err := url.Parse(s)
	switch {
	case err != nil || u.Opaque != "" || u.Fragment != "":
		return location{}, errors.New("it is not a valid URL; " + forms)
	case u.User != nil:
		return location{}, errors.New("it must not hold credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	case u.Scheme == "s3":
		return parseBucket(u, getenv)
	case u.Scheme != "file":
		return location{}, fmt.Errorf("the scheme %q is unknown; %s", u.Scheme, forms)
	case u.Host != "" && u.Host != "localhost" || u.Path == "" || u.RawQuery != "":
		return location{}, errors.New("a file URL takes an absolute path alone, as in file:///var/lib/store")
	}
	return location{dir: u.Path}, nil
}

func parseBucket(u *url.URL, getenv func(string) string) (location, error) {
	loc := location{bucket: u.Host}
	if err := s3utils.CheckValidBucketName(loc.bucket); err != nil || u.Port() != "" {
		return loc, fmt.Errorf("%q is not a bucket name; name a server with s3://bucket?endpoint=https://host:port", loc.bucket)
	}
	if prefix := strings.Trim(u.Path, "/"); prefix != "" {
		if !fs.ValidPath(prefix) || prefix == "." || len(prefix) > maxPrefix {
			return loc, fmt.Errorf("the prefix must be at most %d bytes of UTF-8 with no empty, . or .. part", maxPrefix)
		}
		loc.prefix = prefix + "/"
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return loc, errors.New("its parameters are malformed; write ?name=value&name=value")
	}
	for name, values := range query {
		switch value := values[0]; {
		case len(values) > 1:
			return loc, fmt.Errorf("the parameter %q is given twice", name)
		case name == "endpoint" || name == "region":
		case name == "addressing" && (value == "path" || value == "virtual"):
			loc.addressing = value
		case name == "credentials" && value == "instance":
			loc.instanceRole = true
		default:
			return loc, fmt.Errorf("the parameter %q is unknown or has a wrong value; use endpoint=URL, region=NAME, addressing=path|virtual or credentials=instance", name)
		}
	}
	loc.region = strings.TrimSpace(cmp.Or(query.Get("region"), getenv("AWS_REGION"), getenv("AWS_DEFAULT_REGION")))
	endpoint := cmp.Or(query.Get("endpoint"), getenv("AWS_ENDPOINT_URL_S3"), getenv("AWS_ENDPOINT_URL"), "https://s3.amazonaws.com")
	e, err := url.Parse(strings.TrimSpace(endpoint))
	if err != nil || e.Scheme != "http" && e.Scheme != "https" || e.Hostname() == "" ||
		e.User != nil || strings.Trim(e.Path, "/") != "" || e.RawQuery != "" {
		return loc, errors.New("the endpoint must be http://host[:port] or https://host[:port]")
	}
	loc.endpoint = e
	return loc, nil
}
