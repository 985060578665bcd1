package storetest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing/fstest"

	"github.com/moeckpt/moeckpt/internal/store"
)

// Memory is an object store in memory. Like S3, it has keys but no directories, no positional write
// and no rename, and an upload takes numbered parts in any order and shows nothing until it is completed.
type Memory struct {
	mu      sync.Mutex
	objects fstest.MapFS              // by key; Sys is the ETag
	uploads map[string]map[int][]byte // by final key
	puts    int
}

var buckets atomic.Int64

// NewMemory registers an empty Memory under a scheme of its own, and returns the path of a bucket in it.
func NewMemory() (m *Memory, bucket string) {
	m, scheme := &Memory{objects: fstest.MapFS{}, uploads: map[string]map[int][]byte{}}, fmt.Sprint("mem", buckets.Add(1))
	store.Register(scheme, m)
	return m, scheme + "://bucket"
}

func keyOf(path string) string {
	_, key, _ := strings.Cut(store.Clean(path), "://")
	return key
}

func (m *Memory) locked() (unlock func()) {
	m.mu.Lock()
	return m.mu.Unlock
}

func (m *Memory) put(key string, data []byte) {
	m.puts++
	m.objects[key] = &fstest.MapFile{Data: data, Sys: fmt.Sprint(m.puts)}
}

// visible adds a view of each output that is being published, under its staging's DataDir. Its
// marker waits there, and the rest lies at its final keys.
func (m *Memory) visible() fstest.MapFS {
	all := maps.Clone(m.objects)
	for key, record := range m.objects {
		if dst, found := strings.CutSuffix(key, "/"+store.InsideStaging+"/"+completedRecord); found {
			for name := range strings.SplitSeq(string(record.Data), "\n") {
				if object := m.objects[dst+"/"+name]; object != nil {
					all[store.Join(dst, store.InsideStaging, store.DataDir, name)] = object
				}
			}
		}
	}
	return all
}

// Stat implements store.Store.
func (m *Memory) Stat(path string) (fs.FileInfo, error) {
	defer m.locked()()
	return m.visible().Stat(keyOf(path))
}

// List implements store.Store.
func (m *Memory) List(path string) ([]fs.DirEntry, error) {
	defer m.locked()()
	return m.visible().ReadDir(keyOf(path))
}

func (m *Memory) get(path string) (*fstest.MapFile, store.Version, error) {
	defer m.locked()()
	object := m.visible()[keyOf(path)]
	if object == nil {
		return nil, store.Version{}, &fs.PathError{Op: "get", Path: path, Err: fs.ErrNotExist}
	}
	return object, store.Version{Size: int64(len(object.Data)), Tag: object.Sys.(string)}, nil
}

// Version implements store.Store.
func (m *Memory) Version(path string) (store.Version, error) {
	_, version, err := m.get(path)
	return version, err
}

// Open implements store.Store.
func (m *Memory) Open(path string, version store.Version) (store.Reader, error) {
	return ranges{m, path, version}, nil
}

// ranges makes a conditional request for each read.
type ranges struct {
	*Memory
	path    string
	version store.Version
}

func (ranges) Close() error { return nil }

func (r ranges) ReadAt(data []byte, offset int64) (int, error) {
	object, version, err := r.get(r.path)
	if err != nil {
		return 0, err
	} else if version != r.version {
		return 0, fmt.Errorf("%s: %w", r.path, store.ErrChanged)
	}
	return bytes.NewReader(object.Data).ReadAt(data, offset)
}

// ReadFile implements store.Store.
func (m *Memory) ReadFile(path string, limit int64) ([]byte, error) {
	object, version, err := m.get(path)
	if err != nil {
		return nil, err
	}
	return slices.Clone(object.Data[:min(limit, version.Size)]), nil
}

// WriteFile implements store.Store.
func (m *Memory) WriteFile(path string, write func(io.Writer) error) error {
	var body bytes.Buffer
	if err := write(&body); err != nil {
		return err
	}
	defer m.locked()()
	m.put(keyOf(path), body.Bytes())
	return nil
}

// Sink implements store.Store.
func (m *Memory) Sink(dst string, _ bool) (store.Sink, error) {
	return &uploader{Memory: m, dst: dst, buffers: map[string][]byte{}}, nil
}

// An uploader gathers each file in its own process, and uploads it in parts when it is finished.
type uploader struct {
	*Memory
	dst     string
	buffers map[string][]byte
}

// completedRecord lists the files whose uploads Publish completes.
const completedRecord = "completed"

func (u *uploader) Staging() string           { return store.Join(u.dst, store.InsideStaging) }
func (u *uploader) final(name string) string  { return keyOf(u.dst) + "/" + name }
func (u *uploader) record(name string) string { return u.final(store.InsideStaging + "/" + name) }

func (*uploader) Check(int64) error                          { return nil }
func (*uploader) Sync(string) error                          { return nil }
func (*uploader) WriteBack(string, int64, int64, bool) error { return nil }

func (u *uploader) State() store.State {
	defer u.locked()()
	switch {
	case u.objects[u.record(store.RunRecord)] == nil:
		return store.Idle
	case u.objects[u.record(completedRecord)] == nil:
		return store.Writing
	}
	return store.Publishing
}

// Lock puts an object on condition that there is none.
func (u *uploader) Lock(name string) (unlock func(), err error) {
	defer u.locked()()
	if u.objects[u.record(name)] != nil {
		return nil, store.ErrLocked
	}
	u.put(u.record(name), nil)
	return func() { _ = u.Save(name, nil) }, nil
}

func (u *uploader) Save(record string, data []byte) error {
	defer u.locked()()
	if delete(u.objects, u.record(record)); data != nil {
		u.put(u.record(record), slices.Clone(data))
	}
	return nil
}

func (u *uploader) Reset() error {
	defer u.locked()()
	if completed := u.objects[u.record(completedRecord)]; completed != nil {
		for name := range strings.SplitSeq(string(completed.Data), "\n") {
			delete(u.objects, u.final(name))
		}
	}
	maps.DeleteFunc(u.objects, func(key string, _ *fstest.MapFile) bool {
		return strings.HasPrefix(key, u.record("")) && !strings.HasSuffix(key, ".lock")
	})
	maps.DeleteFunc(u.uploads, func(key string, _ map[int][]byte) bool { return strings.HasPrefix(key, u.final("")) })
	return nil
}

func (u *uploader) Create(name string, size int64) error {
	defer u.locked()()
	delete(u.uploads, u.final(name))
	u.buffers[name] = make([]byte, size)
	return nil
}

// WriteAt ignores a file that an earlier process finished, since that has the same bytes.
func (u *uploader) WriteAt(name string, data []byte, offset int64) error {
	defer u.locked()()
	if buffer, open := u.buffers[name]; open {
		copy(buffer[offset:], data)
	}
	return nil
}

func (u *uploader) Finish(name string) error {
	const partSize = 4096
	defer u.locked()()
	if buffer, open := u.buffers[name]; open {
		u.uploads[u.final(name)] = maps.Collect(slices.Backward(slices.Collect(slices.Chunk(buffer, partSize))))
		delete(u.buffers, name)
	}
	return nil
}

func (u *uploader) Has(name string, _ int64) bool {
	defer u.locked()()
	return u.uploads[u.final(name)] != nil
}

func (u *uploader) Publish(p store.Publication) error {
	if u.State() != store.Publishing {
		if _, err := p.CheckOld(""); err != nil {
			return err
		}
		u.complete(p.Marker)
	}
	if err := p.Verify(store.Join(u.Staging(), store.DataDir)); err != nil {
		return err
	}
	defer u.locked()()
	if marker := u.objects[u.record(store.DataDir+"/"+p.Marker)]; marker != nil {
		u.put(u.final(p.Marker), marker.Data)
	}
	delete(u.objects, u.record(completedRecord))
	delete(u.objects, u.record(store.RunRecord))
	return nil
}

// complete deletes the old output and completes the uploads, all but the marker's to their final keys.
func (u *uploader) complete(marker string) {
	defer u.locked()()
	maps.DeleteFunc(u.objects, func(key string, _ *fstest.MapFile) bool {
		return strings.HasPrefix(key, u.final("")) && !strings.HasPrefix(key, u.record(""))
	})
	var names []string
	for key, parts := range u.uploads {
		if name, ours := strings.CutPrefix(key, u.final("")); ours {
			var data []byte
			for number := range len(parts) {
				data = append(data, parts[number]...)
			}
			if delete(u.uploads, key); name == marker {
				key = u.record(store.DataDir + "/" + marker)
			}
			u.put(key, data)
			names = append(names, name)
		}
	}
	u.put(u.record(completedRecord), []byte(strings.Join(names, "\n")))
}

func (u *uploader) Close() error {
	unlock, err := store.LockSetup(context.Background(), u)
	if err != nil {
		return err
	}
	defer unlock()
	if u.State() != store.Idle || store.Busy(u) {
		return nil
	}
	return u.Reset()
}
