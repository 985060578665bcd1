// Package hubtest is a Hub on loopback, for tests and benchmarks. It serves directories as repositories.
package hubtest

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

// Commit is the one commit of every repository. Its names are main, refs/pr/1 and release/1.
const Commit = "0123456789abcdef0123456789abcdef01234567"

// Server is a Hub, and a second host to which it sends the downloads of all but JSON files.
type Server struct {
	Hub, CDN *httptest.Server
	// Signature is what the CDN demands. Changing it expires all signed URLs.
	Signature atomic.Int64

	repositories sync.Map // of directories, by OWNER/NAME
}

// New starts a server. wrap comes before the handlers of both hosts.
func New(wrap func(http.Handler) http.Handler) *Server {
	s, api, files := new(Server), http.NewServeMux(), http.NewServeMux()
	api.HandleFunc("/api/models/{owner}/{name}/revision/{revision}", s.in(func(w http.ResponseWriter, _ *http.Request, _ string) {
		fmt.Fprintf(w, `{"sha": %q}`, Commit)
	}))
	api.HandleFunc("/api/models/{owner}/{name}/tree/{revision}", s.in(list))
	api.Handle("/", files)
	files.HandleFunc("/{owner}/{name}/resolve/{revision}/{path...}", s.in(s.resolve))
	s.Hub, s.CDN = httptest.NewServer(wrap(api)), httptest.NewServer(wrap(http.HandlerFunc(s.download)))
	return s
}

// Start starts a server for a test, and points the environment at it, with an empty cache and no token.
func Start(t *testing.T, wrap func(http.Handler) http.Handler) *Server {
	s := New(wrap)
	t.Cleanup(s.Close)
	for _, name := range []string{"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"} {
		t.Setenv(name, "")
	}
	t.Setenv("HF_HOME", t.TempDir())
	t.Setenv("HF_ENDPOINT", s.Hub.URL)
	return s
}

// Close stops both hosts.
func (s *Server) Close() {
	s.Hub.Close()
	s.CDN.Close()
}

// Add serves a directory as OWNER/NAME. If the owner is "gated", its files need the token "granted".
func (s *Server) Add(repository, dir string) { s.repositories.Store(repository, dir) }

// ID returns what the listing gives as the hash of a file.
func ID(name string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(name))) }

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("X-Error-Code", code)
	w.WriteHeader(status)
}

func (s *Server) in(serve func(w http.ResponseWriter, r *http.Request, dir string)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch dir, found := s.repositories.Load(r.PathValue("owner") + "/" + r.PathValue("name")); {
		case !found:
			refuse(w, http.StatusUnauthorized, "")
		case !slices.Contains([]string{Commit, "main", "refs/pr/1", "release/1"}, r.PathValue("revision")):
			refuse(w, http.StatusNotFound, "RevisionNotFound")
		default:
			serve(w, r, dir.(string))
		}
	}
}

// list sends a third of the entries a page.
func list(w http.ResponseWriter, r *http.Request, dir string) {
	var entries []map[string]any
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, _ error) error { // The function returns no error.
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil && !entry.IsDir() {
			entries = append(entries, map[string]any{"type": "file", "path": name, "size": info.Size(), "oid": Commit, "lfs": map[string]string{"oid": ID(name)}})
		} else if name != "." {
			entries = append(entries, map[string]any{"type": "directory", "path": name})
		}
		return nil
	})
	first, _ := strconv.Atoi(r.FormValue("cursor"))
	end := min(first+len(entries)/3+1, len(entries))
	if end < len(entries) {
		w.Header().Set("Link", fmt.Sprintf(`<http://%s%s?recursive=true&cursor=%d>; rel="next"`, r.Host, r.URL.Path, end))
	}
	_ = json.NewEncoder(w).Encode(entries[first:end]) // The client reports it.
}

func (s *Server) resolve(w http.ResponseWriter, r *http.Request, dir string) {
	name := r.PathValue("path")
	w.Header().Set("X-Repo-Commit", Commit)
	switch {
	case r.PathValue("owner") == "gated" && r.Header.Get("Authorization") != "Bearer granted":
		refuse(w, http.StatusForbidden, "GatedRepo")
	case !strings.HasSuffix(name, ".json"):
		w.Header().Set("X-Linked-Etag", `"`+ID(name)+`"`)
		signed := url.Values{"file": {filepath.Join(dir, name)}, "signature": {fmt.Sprint("secret", s.Signature.Load(), r.Header.Get("Range"))}}
		http.Redirect(w, r, s.CDN.URL+"/signed?"+signed.Encode(), http.StatusFound)
	case !r.URL.Query().Has("cached"):
		w.Header().Set("Location", r.URL.EscapedPath()+"?cached")
		w.WriteHeader(http.StatusTemporaryRedirect)
	default:
		serveFile(w, r, filepath.Join(dir, name))
	}
}

// download refuses a token, which must never reach it.
func (s *Server) download(w http.ResponseWriter, r *http.Request) {
	signed := r.FormValue("signature")
	if valid := fmt.Sprint("secret", s.Signature.Load()); signed != valid && signed != valid+r.Header.Get("Range") || r.Header.Get("Authorization") != "" {
		w.WriteHeader(http.StatusForbidden)
		return
	}
	serveFile(w, r, r.FormValue("file"))
}

func serveFile(w http.ResponseWriter, r *http.Request, path string) {
	if info, err := os.Stat(path); err == nil {
		w.Header().Set("ETag", fmt.Sprintf(`"%d"`, info.ModTime().UnixNano()))
	}
	http.ServeFile(w, r, path)
}
