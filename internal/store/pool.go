package store

import (
	"container/list"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moeckpt/moeckpt/internal/errkind"
)

// A pool keeps at most maxIdle descriptors of files that nobody is using, and serves maxBusy users at
// once. A conversion has two pools open at a time, and must fit a limit of 256 open files on any
// number of cores.
const (
	maxIdle = 32
	maxBusy = 64
)

// Pool lets a program treat thousands of files as open. It opens them on demand, and closes those
// that were used longest ago.
type Pool struct {
	open   func(path string, version Version) (Reader, error)
	busy   chan struct{} // holds a token for each user
	mu     sync.Mutex
	files  map[string]*File
	idle   list.List // of *File, most recently used first
	closed bool

	stopwatch stopwatch
	batches   keptBatches
	// outage is the error of a Stat or List that got no answer.
	outage atomic.Pointer[error]
}

// NewPool returns a pool for reading files of any store.
func NewPool() *Pool {
	return newPool(func(path string, version Version) (Reader, error) {
		return call(path, func(s Store, path string) (Reader, error) { return s.Open(path, version) })
	})
}

func newPool(open func(string, Version) (Reader, error)) *Pool {
	return &Pool{open: open, busy: make(chan struct{}, maxBusy), files: map[string]*File{}}
}

// File is a regular file of a pool.
type File struct {
	pool    *Pool
	path    string
	version Version
	remote  bool
	// Observe, if set before reading starts, sees all that is read.
	Observe func(Runs)

	expected atomic.Pointer[[]*batch]
	opening  sync.Mutex
	handle   Reader
	users    int
	idle     *list.Element
}

// Open returns the pool's File for a path.
func (p *Pool) Open(path string) (*File, error) {
	p.mu.Lock()
	file := p.files[path]
	p.mu.Unlock()
	if file != nil {
		return file, nil
	}
	version, err := recentVersion(path)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.files[path] == nil {
		p.files[path] = &File{pool: p, path: path, version: version, remote: IsRemote(path)}
	}
	return p.files[path], nil
}

// Stat is the package's Stat. Callers take its failure for an absent file, which would change what they
// make of a checkpoint. So once a server has failed to answer, the pool's files cannot be read either.
func (p *Pool) Stat(path string) (fs.FileInfo, error) {
	info, err := Stat(path)
	return info, p.noteOutage(err)
}

// List is to the package's List as Stat is to its Stat.
func (p *Pool) List(path string) ([]fs.DirEntry, error) {
	entries, err := List(path)
	return entries, p.noteOutage(err)
}

func (p *Pool) noteOutage(err error) error {
	if errors.Is(err, ErrUnavailable) {
		p.outage.Store(&err)
	}
	return err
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

// forget closes a file that is not in use, and lets its path stand for another from now on.
func (p *Pool) forget(path string) error {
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
func (f *File) Size() int64 { return f.version.Size }

// Version returns the file's version when it was first opened.
func (f *File) Version() Version { return f.version }

// ReadAt implements io.ReaderAt.
func (f *File) ReadAt(data []byte, offset int64) (n int, err error) {
	if outage := f.pool.outage.Load(); outage != nil {
		return 0, *outage
	}
	if n = len(data); !f.readExpected(data, offset) {
		n, err = f.read(data, offset)
	}
	return n, f.afterRead(OneRun(offset, data), err)
}

// afterRead shows a read to Observe, or returns its error.
func (f *File) afterRead(read Runs, err error) error {
	if errors.Is(err, io.EOF) && read.End() <= f.Size() {
		return errkind.Errorf(ErrChanged, "%s shrank while it was being read", f.path)
	}
	if err == nil && f.Observe != nil {
		f.Observe(read)
	}
	return err
}

func (f *File) read(data []byte, offset int64) (n int, err error) {
	err = f.use(func(handle Reader) error {
		start := time.Now()
		if n, err = handle.ReadAt(data, offset); !f.remote {
			f.pool.stopwatch.note(n, time.Since(start))
		}
		return err
	})
	return n, err
}

// use calls use with a handle that stays open until it returns. use must not use the pool.
func (f *File) use(use func(Reader) error) error {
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

func (f *File) acquire() (Reader, error) {
	p := f.pool
	f.opening.Lock()
	defer f.opening.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, fmt.Errorf("%s: %w", f.path, fs.ErrClosed)
	}
	if f.handle == nil {
		p.mu.Unlock() // On a network file system, other files need not wait for this one.
		handle, err := p.open(f.path, f.version)
		p.mu.Lock()
		if err != nil {
			return nil, err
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
