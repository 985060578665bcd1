// Package files resolves paths as the system does, knows files by their identity, and lets a
// program treat thousands of them as open while it holds few descriptors.
package files

import (
	"container/list"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/internal/errkind"
)

// A pool keeps at most maxIdle descriptors of files that nobody is using, and serves maxBusy users at
// once. A conversion has two pools open at a time, and must fit a limit of 256 open files on any
// number of cores.
const (
	maxIdle = 32
	maxBusy = 64
)

// Pool opens files on demand and closes those that were used longest ago.
type Pool struct {
	flag   int
	busy   chan struct{} // holds a token for each user
	mu     sync.Mutex
	files  map[string]*File
	idle   list.List // of *File, most recently used first
	closed bool
}

// NewPool returns a pool that opens files with the given os.O_* flags.
func NewPool(flag int) *Pool {
	return &Pool{flag: flag, busy: make(chan struct{}, maxBusy), files: map[string]*File{}}
}

// File is a regular file of a pool.
type File struct {
	pool *Pool
	path string
	info fs.FileInfo
	// Observe, if set before reading starts, sees all that is read.
	Observe func(offset int64, data []byte)

	handle *os.File
	users  int
	idle   *list.Element
}

// Open returns the pool's File for a path.
func (p *Pool) Open(path string) (*File, error) {
	p.mu.Lock()
	file := p.files[path]
	p.mu.Unlock()
	if file != nil {
		return file, nil
	}
	info, err := stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.files[path] == nil {
		p.files[path] = &File{pool: p, path: path, info: info}
	}
	return p.files[path], nil
}

// Files returns all the files that were opened, sorted by path.
func (p *Pool) Files() (files []*File) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, path := range slices.Sorted(maps.Keys(p.files)) {
		files = append(files, p.files[path])
	}
	return files
}

// Forget lets a path that is not in use stand for another file from now on.
func (p *Pool) Forget(path string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	file := p.files[path]
	delete(p.files, path)
	if file == nil || file.idle == nil {
		return nil
	}
	p.idle.Remove(file.idle)
	return file.handle.Close()
}

// Close closes all descriptors. The pool's files cannot be used afterwards.
func (p *Pool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	return p.trim()
}

func (p *Pool) trim() error {
	var err error
	for p.idle.Len() > maxIdle || p.closed && p.idle.Len() > 0 {
		file := p.idle.Remove(p.idle.Back()).(*File)
		err = errors.Join(err, file.handle.Close())
		file.handle, file.idle = nil, nil
	}
	return err
}

// Name returns the file's path.
func (f *File) Name() string { return f.path }

// Size returns the file's size when it was first opened.
func (f *File) Size() int64 { return f.info.Size() }

// Version returns the file's version when it was first opened.
func (f *File) Version() Version { return versionOf(f.info) }

// ReadAt implements io.ReaderAt.
func (f *File) ReadAt(data []byte, offset int64) (n int, err error) {
	err = f.Use(func(handle *os.File) error {
		n, err = handle.ReadAt(data, offset)
		return err
	})
	if errors.Is(err, io.EOF) && offset+int64(len(data)) <= f.Size() {
		return n, errkind.Errorf(ErrChanged, "%s shrank while it was being read", f.path)
	}
	if err == nil && f.Observe != nil {
		f.Observe(offset, data)
	}
	return n, err
}

// Use calls use with a descriptor that stays open until it returns. use must not use the pool.
func (f *File) Use(use func(*os.File) error) error {
	f.pool.busy <- struct{}{}
	defer func() { <-f.pool.busy }()
	handle, err := f.acquire()
	if err != nil {
		return err
	}
	err = use(handle)
	if closeErr := f.release(); err == nil {
		err = closeErr
	}
	return err
}

func (f *File) acquire() (*os.File, error) {
	p := f.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, fmt.Errorf("%s: %w", f.path, fs.ErrClosed)
	}
	if f.handle == nil {
		handle, err := os.OpenFile(f.path, p.flag, 0)
		if err != nil {
			return nil, err
		}
		if info, err := handle.Stat(); err != nil || !os.SameFile(info, f.info) {
			handle.Close()
			return nil, errkind.Errorf(ErrChanged, "%s was replaced while it was in use", f.path)
		}
		f.handle = handle
	} else if f.idle != nil {
		p.idle.Remove(f.idle)
		f.idle = nil
	}
	f.users++
	return f.handle, nil
}

func (f *File) release() error {
	p := f.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if f.users--; f.users > 0 {
		return nil
	}
	f.idle = p.idle.PushFront(f)
	return p.trim()
}
