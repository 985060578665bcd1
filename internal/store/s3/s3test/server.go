// Package s3test is an S3 server on loopback and in memory, for tests and benchmarks. It checks
// conditions, Content-MD5 and the sizes of parts, but no signature.
package s3test

import (
	"crypto/md5"
	"encoding/base64"
	"encoding/xml"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// Bucket is the only bucket. Access to one called "denied" is denied.
const Bucket = "s3://bucket"

// Server is an S3 server.
type Server struct {
	*httptest.Server
	// LeastPart is the least size of all parts but the last, and Page the most entries of a listing.
	LeastPart, Page int

	mu      sync.Mutex
	objects map[string]*object
	uploads map[string]*upload
	serial  int
	ahead   time.Duration
}

type object struct {
	pieces   pieces
	etag     string
	metadata http.Header
	modified time.Time
}

// New starts a server with S3's limits. wrap comes before its handler.
func New(wrap func(http.Handler) http.Handler) *Server {
	s := &Server{LeastPart: 5 << 20, Page: 1000, objects: map[string]*object{}, uploads: map[string]*upload{}}
	s.Server = httptest.NewServer(wrap(s))
	return s
}

// Start starts a server for a test, and points the environment at it.
func Start(t *testing.T, wrap func(http.Handler) http.Handler) *Server {
	s := New(wrap)
	t.Cleanup(s.Close)
	for name, value := range Environment(s.URL) {
		t.Setenv(name, value)
	}
	return s
}

// Environment returns the settings that keep the SDK to one server, with dummy credentials.
func Environment(endpoint string) map[string]string {
	return map[string]string{
		"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint, "AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true",
		"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "testtest", "AWS_SESSION_TOKEN": "", "AWS_ACCESS_KEY": "", "AWS_SECRET_KEY": "",
		"AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull, "AWS_PROFILE": "", "AWS_DEFAULT_PROFILE": "",
		"AWS_WEB_IDENTITY_TOKEN_FILE": "", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "", "AWS_CONTAINER_CREDENTIALS_FULL_URI": "",
		"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false", "AWS_DEFAULTS_MODE": "legacy", "AWS_S3_FORCE_PATH_STYLE": "true",
	}
}

func (s *Server) locked() (unlock func()) {
	s.mu.Lock()
	return s.mu.Unlock
}

// Advance moves the server's clock.
func (s *Server) Advance(by time.Duration) {
	defer s.locked()()
	s.ahead += by
}

// Uploads counts the uploads that are neither completed nor aborted.
func (s *Server) Uploads() int {
	defer s.locked()()
	return len(s.uploads)
}

// Put adds an object at no cost. Its ETag is no MD5, as that of an upload in parts is not.
func (s *Server) Put(key string, data []byte) {
	defer s.locked()()
	s.serial++
	s.objects[key] = &object{pieces: pieces{data}, etag: fmt.Sprintf(`"%032x-1"`, s.serial), modified: time.Now()}
}

// Remove removes the objects and the uploads whose keys have a prefix.
func (s *Server) Remove(prefix string) {
	defer s.locked()()
	maps.DeleteFunc(s.objects, func(key string, _ *object) bool { return strings.HasPrefix(key, prefix) })
	maps.DeleteFunc(s.uploads, func(_ string, u *upload) bool { return strings.HasPrefix(u.key, prefix) })
}

// A refusal is an answer of S3's that is an error.
type refusal struct {
	XMLName xml.Name `xml:"Error"`
	Code    string
	status  int
}

func refuse(status int, code string) refusal { return refusal{Code: code, status: status} }

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body := make([]byte, max(r.ContentLength, 0))
	_, err := io.ReadFull(r.Body, body)
	sum := md5.Sum(body)
	sent := &object{pieces: pieces{body}, etag: fmt.Sprintf(`"%x"`, sum), metadata: http.Header{}}
	for name, values := range r.Header {
		if strings.HasPrefix(name, "X-Amz-Meta-") {
			sent.metadata[name] = values
		}
	}
	var answer any
	switch bucket, key, _ := strings.Cut(r.URL.Path[1:], "/"); {
	case bucket == "denied":
		answer = refuse(http.StatusForbidden, "AccessDenied")
	case "s3://"+bucket != Bucket:
		answer = refuse(http.StatusNotFound, "NoSuchBucket")
	case err != nil || r.Header.Get("Content-MD5") != "" && r.Header.Get("Content-MD5") != base64.StdEncoding.EncodeToString(sum[:]):
		answer = refuse(http.StatusBadRequest, "BadDigest")
	default:
		answer = s.serve(w.Header(), r, key, sent)
	}
	switch a := answer.(type) {
	case nil:
	case *object:
		maps.Copy(w.Header(), a.metadata)
		w.Header().Set("ETag", a.etag)
		w.Header().Set("Content-Type", "binary/octet-stream")
		http.ServeContent(w, r, "", a.modified, io.NewSectionReader(a.pieces, 0, a.pieces.size()))
	default:
		if refused, ok := a.(refusal); ok {
			w.WriteHeader(refused.status)
		}
		_ = xml.NewEncoder(w).Encode(a) // The client reports it.
	}
}

// serve returns an object to send, a document, or nil.
func (s *Server) serve(header http.Header, r *http.Request, key string, sent *object) any {
	defer s.locked()()
	sent.modified = time.Now().Add(s.ahead).UTC()
	header.Set("Date", sent.modified.Format(http.TimeFormat))
	switch query := r.URL.Query(); {
	case key == "":
		return s.list(query)
	case query.Has("uploads") || query.Has("uploadId"):
		return s.serveUpload(header, r, key, sent)
	case r.Method == http.MethodPut:
		header.Set("ETag", sent.etag)
		return s.put(r, key, sent)
	case r.Method == http.MethodDelete:
		delete(s.objects, key)
		return nil
	case s.objects[key] == nil:
		return refuse(http.StatusNotFound, "NoSuchKey")
	}
	return s.objects[key]
}

func (s *Server) put(r *http.Request, key string, o *object) any {
	switch old, match := s.objects[key], r.Header.Get("If-Match"); {
	case match != "" && old == nil:
		return refuse(http.StatusNotFound, "NoSuchKey")
	case match != "" && match != old.etag, r.Header.Get("If-None-Match") == "*" && old != nil:
		return refuse(http.StatusPreconditionFailed, "PreconditionFailed")
	}
	s.objects[key] = o
	return nil
}

type listed struct {
	Key          string `xml:",omitempty"`
	PartNumber   int    `xml:",omitempty"`
	Size         int64
	ETag         string
	LastModified time.Time
}

type listing struct {
	XMLName               xml.Name `xml:"ListBucketResult"`
	IsTruncated           bool
	NextContinuationToken string `xml:",omitempty"`
	Contents              []listed
	CommonPrefixes        []struct{ Prefix string }
}

func (s *Server) list(query url.Values) (page listing) {
	prefix, after, room := query.Get("prefix"), query.Get("continuation-token"), s.Page
	if most, err := strconv.Atoi(query.Get("max-keys")); err == nil {
		room = min(room, most)
	}
	for _, key := range slices.Sorted(maps.Keys(s.objects)) {
		rest, inside := strings.CutPrefix(key, prefix)
		folder, _, deeper := strings.Cut(rest, "/")
		if deeper = deeper && query.Get("delimiter") == "/"; deeper {
			key = prefix + folder + "/"
		}
		if !inside || key <= after {
			continue
		} else if room == 0 {
			page.IsTruncated, page.NextContinuationToken = true, after
			break
		}
		if room, after = room-1, key; deeper {
			page.CommonPrefixes = append(page.CommonPrefixes, struct{ Prefix string }{key})
		} else {
			page.Contents = append(page.Contents, listed{key, 0, s.objects[key].pieces.size(), s.objects[key].etag, s.objects[key].modified})
		}
	}
	return page
}
