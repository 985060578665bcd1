package store

import (
	"errors"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"time"
)

// ErrUnavailable is the kind of a request that still failed after all retries.
var ErrUnavailable = errors.New("the server is unavailable")

// Remote is a Store across a network. Each call is a request, and a file's tag follows from its contents.
type Remote interface {
	Store
	// Pin returns a path for what a path holds now, such as that of a branch's commit.
	Pin(path string) (string, error)
	// RecentVersion is Version, except that it may answer from a listing of a few seconds ago.
	RecentVersion(path string) (Version, error)
}

func remoteFor(path string) (Remote, bool) {
	s, _ := For(path)
	remote, ok := s.(Remote)
	return remote, ok
}

// IsRemote reports whether a path belongs to a Remote store.
func IsRemote(path string) bool {
	_, ok := remoteFor(path)
	return ok
}

// Pin calls Pin of the path's store. A path that is not remote stands for itself.
func Pin(path string) (string, error) {
	if remote, ok := remoteFor(path); ok {
		return remote.Pin(path)
	}
	return path, nil
}

func recentVersion(path string) (Version, error) {
	if remote, ok := remoteFor(path); ok {
		return remote.RecentVersion(path)
	}
	return VersionOf(path)
}

// Absent is the opposite of Exists, for a caller that must not take a failed request for an empty place.
func Absent(path string) (bool, error) {
	if !IsRemote(path) {
		return !Exists(path), nil
	}
	_, err := Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return true, nil
	}
	return false, err
}

// Missing returns the error for a path that names nothing.
func Missing(path string) error { return &fs.PathError{Op: "open", Path: path, Err: fs.ErrNotExist} }

// Entry describes an object, or a prefix of keys that stands for a directory.
type Entry struct {
	Path  string
	Bytes int64
	Dir   bool
}

// Name implements fs.FileInfo.
func (e Entry) Name() string { return path.Base(e.Path) }

// Size implements fs.FileInfo.
func (e Entry) Size() int64 { return e.Bytes }

// IsDir implements fs.FileInfo.
func (e Entry) IsDir() bool { return e.Dir }

// ModTime implements fs.FileInfo.
func (Entry) ModTime() time.Time { return time.Time{} }

// Sys implements fs.FileInfo.
func (Entry) Sys() any { return nil }

// Mode implements fs.FileInfo.
func (e Entry) Mode() fs.FileMode {
	if e.Dir {
		return fs.ModeDir | 0o555
	}
	return 0o444
}

// A Tree holds files by their names, and the directories that those imply. Its root is ".".
type Tree map[string]map[string]Entry

// Add adds a file.
func (t Tree) Add(name string, size int64) {
	for entry := (Entry{Path: name, Bytes: size}); entry.Path != "."; entry = (Entry{Path: path.Dir(entry.Path), Dir: true}) {
		parent := path.Dir(entry.Path)
		if t[parent] == nil {
			t[parent] = map[string]Entry{}
		}
		t[parent][entry.Name()] = entry
	}
}

// Stat describes a name. Errors speak of it as shown.
func (t Tree) Stat(name, shown string) (fs.FileInfo, error) {
	if name == "." {
		return Entry{Path: shown, Dir: true}, nil
	} else if entry, found := t[path.Dir(name)][path.Base(name)]; found {
		return entry, nil
	}
	return nil, Missing(shown)
}

// List returns a directory's entries, sorted by name.
func (t Tree) List(name, shown string) ([]fs.DirEntry, error) {
	if t[name] == nil && name != "." {
		return nil, Missing(shown)
	}
	return Sorted(slices.Collect(maps.Values(t[name]))), nil
}

// Sorted returns entries as Store.List does.
func Sorted(entries []Entry) (sorted []fs.DirEntry) {
	for _, entry := range entries {
		sorted = append(sorted, fs.FileInfoToDirEntry(entry))
	}
	slices.SortFunc(sorted, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return sorted
}
