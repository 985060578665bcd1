// Package hub is the read-only store of the Hugging Face Hub: hf://OWNER/NAME[@REVISION][/PATH].
package hub

import (
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"regexp"
	"sync"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/hfenv"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
)

// Store is a store.Remote. It reads its settings from the environment, when it is used.
type Store struct {
	Retrier web.Retrier
	// snapshots holds the listing of each commit that was used, by endpoint, repository and commit.
	snapshots sync.Map
}

var (
	// As in huggingface_hub, a revision holds a slash only as %2F, or in the refs that the Hub makes.
	pathPattern   = regexp.MustCompile(`^hf://(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.+))?$`)
	commitPattern = regexp.MustCompile(`^[0-9a-f]{40}$`)
)

// A location is a parsed path.
type location struct {
	repository, revision string
	name                 string // "." for the root
}

func parse(path string) (location, error) {
	if match := pathPattern.FindStringSubmatch(store.Clean(path)); match != nil {
		if revision, err := url.PathUnescape(cmp.Or(match[2], "main")); err == nil && fs.ValidPath(revision) && revision != "." {
			return location{match[1], revision, cmp.Or(match[3], ".")}, nil
		}
	}
	return location{}, errkind.Errorf(fs.ErrNotExist, "%s names no repository; want hf://OWNER/NAME or hf://OWNER/NAME@REVISION", path)
}

// Pin implements store.Remote. Under HF_HUB_OFFLINE it returns the snapshot in the local cache.
func (s *Store) Pin(path string) (string, error) {
	at, err := parse(path)
	if err != nil {
		return "", err
	} else if hfenv.IsSet("HF_HUB_OFFLINE") {
		return cachedSnapshot(path, at)
	}
	snapshot, name, err := s.snapshotOf(path)
	if err != nil {
		return "", err
	}
	return store.Join("hf://"+at.repository+"@"+snapshot.commit, name), nil
}

// Stat implements store.Store.
func (s *Store) Stat(path string) (fs.FileInfo, error) {
	snapshot, name, err := s.snapshotOf(path)
	if err != nil {
		return nil, err
	}
	return snapshot.tree.Stat(name, path)
}

// List implements store.Store.
func (s *Store) List(path string) ([]fs.DirEntry, error) {
	snapshot, name, err := s.snapshotOf(path)
	if err != nil {
		return nil, err
	}
	return snapshot.tree.List(name, path)
}

func (s *Store) fileAt(path string) (*file, error) {
	snapshot, name, err := s.snapshotOf(path)
	switch {
	case err != nil:
		return nil, err
	case snapshot.tree[name] != nil:
		return nil, fmt.Errorf("%s is not a regular file", path)
	case snapshot.files[name] == nil:
		return nil, store.Missing(path)
	}
	return snapshot.files[name], nil
}

// Version implements store.Store. A commit never changes, so its listing is asked for once.
func (s *Store) Version(path string) (store.Version, error) {
	f, err := s.fileAt(path)
	if err != nil {
		return store.Version{}, err
	}
	return f.version(), nil
}

// RecentVersion implements store.Remote.
func (s *Store) RecentVersion(path string) (store.Version, error) { return s.Version(path) }

// Open implements store.Store. It prefers the local cache.
func (s *Store) Open(path string, version store.Version) (store.Reader, error) {
	f, err := s.fileAt(path)
	if err != nil {
		return nil, err
	} else if f.version() != version {
		return nil, web.Changed(path)
	}
	return s.open(path, f)
}

func (s *Store) open(path string, f *file) (store.Reader, error) {
	if cached := f.cached(); cached != "" {
		return os.Open(cached)
	}
	c, err := newClient(path)
	return &web.File{Path: path, Size: f.size, Retrier: &s.Retrier, Get: func(byteRange string) (web.Answer, error) { return f.get(c, byteRange) }}, err
}

// ReadFile implements store.Store.
func (s *Store) ReadFile(path string, limit int64) ([]byte, error) {
	f, err := s.fileAt(path)
	if err != nil {
		return nil, err
	}
	reader, err := s.open(path, f)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	data := make([]byte, min(limit, f.size))
	_, err = reader.ReadAt(data, 0)
	return data, err
}

// WriteFile implements store.Store.
func (*Store) WriteFile(path string, _ func(io.Writer) error) error { return errReadOnly(path) }

// Sink implements store.Store.
func (*Store) Sink(dst string, _ bool) (store.Sink, error) { return nil, errReadOnly(dst) }

func errReadOnly(path string) error {
	return fmt.Errorf("%s: moeckpt only reads from the Hub; write to a directory, and send that with hf upload", path)
}
