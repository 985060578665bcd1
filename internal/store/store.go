// Package store is the one way to checkpoints, configs, rule files, recordings and reports. A path's
// scheme picks its Store; a path without one belongs to the local file system.
//
// A new store is a package below this one, which the root package registers, and a test that calls storetest.Run.
// storetest/memory.go is a whole example.
package store

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"

	"github.com/moeckpt/moeckpt/internal/errkind"
)

// A Store is given whole paths, scheme included, and may be called from any goroutine. A failure of the
// storage is an *fs.PathError, which tells a run that trying again may help; a missing path is fs.ErrNotExist.
type Store interface {
	// Stat follows links. In a store without directories, a prefix of a key is one.
	Stat(path string) (fs.FileInfo, error)
	// List returns a directory's entries, sorted by name.
	List(path string) ([]fs.DirEntry, error)
	// Version returns the present version of a regular file, and never a cached one.
	Version(path string) (Version, error)
	// Open opens a version of a file. If another file has taken its place, Open or ReadAt fails with ErrChanged.
	Open(path string, version Version) (Reader, error)
	// ReadFile returns a file's first bytes, up to limit.
	ReadFile(path string, limit int64) ([]byte, error)
	// WriteFile replaces a file once write has succeeded, and otherwise leaves it as it was.
	WriteFile(path string, write func(io.Writer) error) error
	// Sink returns the way to write a checkpoint at dst, and changes nothing yet. With noSync it need make nothing durable.
	Sink(dst string, noSync bool) (Sink, error)
}

// Reader is an open file.
type Reader interface {
	io.ReaderAt
	io.Closer
}

// A Version tells one state of one file from all others, and is the same on every node. Equal
// versions mean equal contents; unequal ones may only mean a chmod.
type Version struct {
	Size     int64
	Modified int64 // in nanoseconds; programs can set it, as cp -p does
	// Tag is what programs cannot set: an inode and its ctime, or a key and its ETag.
	Tag string
}

// The kinds of error that the executor tells apart.
var (
	ErrChanged = errors.New("the source has changed")
	ErrExists  = errkind.Errorf(fs.ErrExist, "the destination exists")
	ErrLocked  = errors.New("locked")
)

var registry sync.Map // of stores, by "scheme://"

// Register makes a store serve the paths that begin with scheme://.
func Register(scheme string, s Store) { registry.Store(scheme+"://", s) }

// For returns the store that serves a path.
func For(path string) (Store, error) {
	scheme, _ := splitScheme(path)
	if scheme == "" {
		return Local{}, nil
	} else if s, ok := registry.Load(scheme); ok {
		return s.(Store), nil
	}
	return nil, fmt.Errorf("%s: moeckpt takes local paths, hf:// and s3://, but no other URL; copy the checkpoint, or mount its storage", path)
}

func call[T any](path string, method func(Store, string) (T, error)) (none T, _ error) {
	s, err := For(path)
	if err != nil {
		return none, err
	}
	return method(s, path)
}

// Stat calls Stat of the path's store.
func Stat(path string) (fs.FileInfo, error) { return call(path, Store.Stat) }

// List calls List of the path's store.
func List(path string) ([]fs.DirEntry, error) { return call(path, Store.List) }

// VersionOf calls Version of the path's store.
func VersionOf(path string) (Version, error) { return call(path, Store.Version) }

// ReadFile calls ReadFile of the path's store.
func ReadFile(path string, limit int64) ([]byte, error) {
	return call(path, func(s Store, path string) ([]byte, error) { return s.ReadFile(path, limit) })
}

// WriteFile calls WriteFile of the path's store.
func WriteFile(path string, write func(io.Writer) error) error {
	s, err := For(path)
	if err != nil {
		return err
	}
	return s.WriteFile(path, write)
}

// Exists reports whether a path names anything, even a broken link.
func Exists(path string) bool {
	_, err := Stat(path)
	return err == nil || isLink(path)
}

// IsDir reports whether a path leads to a directory.
func IsDir(path string) bool {
	info, err := Stat(path)
	return err == nil && info.IsDir()
}

// Names lists a directory; one that cannot be read has no entries.
func Names(dir string) (names []string) {
	entries, _ := List(dir)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// Walk visits what lies below dir, by names relative to it. It follows no link, and enters no
// directory for which visit returns fs.SkipDir.
func Walk(dir string, visit func(name string, entry fs.DirEntry) error) error {
	var walk func(prefix string) error
	walk = func(prefix string) error {
		entries, err := List(Join(dir, prefix))
		for i := 0; i < len(entries) && err == nil; i++ {
			name := prefix + entries[i].Name()
			if err = visit(name, entries[i]); err == nil && entries[i].IsDir() {
				err = walk(name + "/")
			} else if errors.Is(err, fs.SkipDir) {
				err = nil
			}
		}
		return err
	}
	return walk("")
}
