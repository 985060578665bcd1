package storetest

import (
	"io/fs"
	"maps"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
)

// Faults fails one call of what it wraps or, as when a process dies, all from that one on.
type Faults struct {
	// At counts calls from 1. With 0 none fails.
	At  int
	Die bool
	// OnCall, if set, runs before each call.
	OnCall func(call int)

	mu       sync.Mutex
	calls    int
	unsynced map[string][][2]int64 // offsets and sizes, by local path
}

// Calls returns how many calls were made.
func (f *Faults) Calls() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.calls
}

// Reached reports whether a call has failed.
func (f *Faults) Reached() bool { return f.At > 0 && f.Calls() >= f.At }

func (f *Faults) call(path string, do func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.calls++; f.OnCall != nil {
		f.OnCall(f.calls)
	}
	if f.calls == f.At || f.Die && f.At > 0 && f.calls > f.At {
		return &fs.PathError{Op: "injected", Path: path, Err: syscall.EIO}
	}
	return do()
}

// Wrap returns a store whose reads of ranges, and whose sinks' changes, fail in turn.
func (f *Faults) Wrap(s store.Store) store.Store { return faultyStore{s, f} }

type faultyStore struct {
	store.Store
	*Faults
}

func (s faultyStore) Open(path string, version store.Version) (store.Reader, error) {
	reader, err := s.Store.Open(path, version)
	return faultyReader{reader, s.Faults, path}, err
}

func (s faultyStore) Sink(dst string, noSync bool) (store.Sink, error) {
	sink, err := s.Store.Sink(dst, noSync)
	return faultySink{sink, s.Faults}, err
}

type faultyReader struct {
	store.Reader
	*Faults
	path string
}

func (r faultyReader) ReadAt(data []byte, offset int64) (n int, err error) {
	err = r.call(r.path, func() (err error) {
		n, err = r.Reader.ReadAt(data, offset)
		return err
	})
	return n, err
}

type faultySink struct {
	store.Sink
	*Faults
}

func (s faultySink) Reset() error { return s.call(s.Staging(), s.Sink.Reset) }

func (s faultySink) Save(record string, data []byte) error {
	return s.call(record, func() error { return s.Sink.Save(record, data) })
}

func (s faultySink) Create(name string, size int64) error {
	return s.call(name, func() error { return s.Sink.Create(name, size) })
}

func (s faultySink) WriteAt(name string, data []byte, offset int64) error {
	return s.call(name, func() error { return s.Sink.WriteAt(name, data, offset) })
}

func (s faultySink) Finish(name string) error {
	return s.call(name, func() error { return s.Sink.Finish(name) })
}

// Publish fails at its verification, the one point within it that every sink has.
func (s faultySink) Publish(p store.Publication) error {
	verify := p.Verify
	p.Verify = func(dir string) error {
		return store.InOrder(func() error { return s.call(dir, func() error { return nil }) }, func() error { return verify(dir) })
	}
	return s.Sink.Publish(p)
}

// Local returns the local store with the faults below its sink, so that each step of staging and
// publishing fails in turn. It only pretends to sync: see Crash.
func (f *Faults) Local() store.Store {
	f.unsynced = map[string][][2]int64{}
	return store.Local{WrapDisk: func(d store.Disk) store.Disk { return faultyDisk{d, f} }}
}

// Crash puts zeros where Local has data that was not synced.
func (f *Faults) Crash() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for path, writes := range f.unsynced {
		if file, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
			for _, write := range writes {
				must.Get(file.WriteAt(make([]byte, write[1]), write[0]))
			}
			file.Close()
		}
	}
}

type faultyDisk struct {
	disk store.Disk
	*Faults
}

func (faultyDisk) WriteBack(string, int64, int64, bool) error { return nil }

func (d faultyDisk) MkdirAll(path string) error {
	return d.call(path, func() error { return d.disk.MkdirAll(path) })
}

func (d faultyDisk) RemoveAll(path string) error {
	return d.call(path, func() error { return d.disk.RemoveAll(path) })
}

func (d faultyDisk) RemoveEmpty(path string) error {
	return d.call(path, func() error { return d.disk.RemoveEmpty(path) })
}

func (d faultyDisk) Create(path string, size int64) error {
	return d.call(path, func() error { return d.disk.Create(path, size) })
}

func (d faultyDisk) WriteAt(path string, data []byte, offset int64) error {
	time.Sleep(10 * time.Microsecond) // lets checkpoints fall between jobs
	return d.call(path, func() error {
		d.unsynced[path] = append(d.unsynced[path], [2]int64{offset, int64(len(data))})
		return d.disk.WriteAt(path, data, offset)
	})
}

func (d faultyDisk) Sync(path string) error {
	return d.call(path, func() error { delete(d.unsynced, path); return nil })
}

func (d faultyDisk) Rename(from, to string) error {
	return d.call(from, func() error {
		for path, writes := range maps.Clone(d.unsynced) {
			if path == from || strings.HasPrefix(path, from+"/") {
				delete(d.unsynced, path)
				d.unsynced[to+path[len(from):]] = writes
			}
		}
		return d.disk.Rename(from, to)
	})
}
