package s3

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/moeckpt/moeckpt/internal/store"
)

// recordVersion covers the sink's own records: uploads, locks and the publication.
const recordVersion = 1

// A sink keeps its staging below the destination, in .moeckpt.partial:
//
//	data/NAME      a small file, or a held one, until it is copied to its final key
//	uploads/NAME   the record of a large file's upload, which shows nothing until it is completed
//	publish.json   how far publishing has come
//	*.lock         leases
type sink struct {
	*Store
	dst string

	mu      sync.Mutex
	state   store.State // as last seen
	uploads map[string]*upload
	buffers map[string][]byte // of the files that come by WriteAt
	leases  map[*lease]bool
	// failure stops all changes, after a method that cannot return an error has had to guess its answer.
	failure error
}

// Sink implements store.Store.
func (s *Store) Sink(dst string, _ bool) (store.Sink, error) {
	return &sink{Store: s, dst: store.Clean(dst), uploads: map[string]*upload{}, buffers: map[string][]byte{}, leases: map[*lease]bool{}}, nil
}

func (s *sink) locked() (unlock func()) {
	s.mu.Lock()
	return s.mu.Unlock
}

func (s *sink) Staging() string           { return s.dst + "/" + store.InsideStaging }
func (s *sink) record(name string) string { return s.Staging() + "/" + name }
func (s *sink) staged(name string) string { return s.record(store.DataDir + "/" + name) }
func (s *sink) final(name string) string  { return s.dst + "/" + name }

func (s *sink) fail(err error) {
	defer s.locked()()
	if s.failure == nil {
		s.failure = err
	}
}

// usable fails if the sink may change nothing more.
func (s *sink) usable() error {
	s.mu.Lock()
	leases := slices.Collect(maps.Keys(s.leases))
	s.mu.Unlock()
	for _, l := range leases {
		if err := l.renewAfter(leaseTime / 2); err != nil {
			return err
		}
	}
	defer s.locked()()
	return s.failure
}

func (s *sink) State() store.State {
	s.cache.forget()
	entries, err := s.List(s.Staging())
	s.fail(unlessMissing(err))
	defer s.locked()()
	if unlessMissing(err) == nil {
		s.state = stateOf(entries)
	}
	return s.state
}

func stateOf(staging []fs.DirEntry) store.State {
	has := func(name string) bool {
		return slices.ContainsFunc(staging, func(e fs.DirEntry) bool { return e.Name() == name })
	}
	switch {
	case !has(store.RunRecord):
		return store.Idle
	case !has(publicationRecord):
		return store.Writing
	}
	return store.Publishing
}

func (s *sink) Check(int64) error { return s.usable() }

func (s *sink) Save(record string, data []byte) error {
	if err := s.usable(); err != nil {
		return err
	} else if data == nil {
		return s.remove(s.record(record))
	}
	_, err := s.put(s.record(record), data, sdk.PutObjectInput{})
	if err == nil && record == store.RunRecord {
		defer s.locked()()
		s.state = max(s.state, store.Writing)
	}
	return err
}

// header begins each of the sink's records.
type header struct {
	Version int `json:"format_version"`
}

var currentHeader = header{recordVersion}

func (s *sink) saveJSON(record string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return s.Save(record, data)
}

// load returns a record, or nil if there is none.
func load[T any](s *sink, record string) (*T, error) {
	data, err := s.ReadFile(s.record(record), maxRecord)
	if err != nil {
		return nil, unlessMissing(err)
	}
	return decode[T](s.record(record), data)
}

const maxRecord = 64 << 10

var errDamaged = errors.New("damaged or from a newer release")

func decode[T any](path string, data []byte) (*T, error) {
	head, value := header{}, new(T)
	if errors.Join(json.Unmarshal(data, &head), json.Unmarshal(data, value)) != nil || head != currentHeader {
		return nil, fmt.Errorf("%s is %w; start again with --overwrite in place of --resume", path, errDamaged)
	}
	return value, nil
}

func (s *sink) Reset() error {
	records, err := s.filesBelow(s.Staging())
	maps.DeleteFunc(records, func(name string, _ int64) bool {
		return strings.HasSuffix(name, ".lock") && !strings.Contains(name, "/")
	})
	if err = errors.Join(err, s.usable()); err != nil || len(records) == 0 {
		return err
	}
	var paths []string
	for name := range records {
		paths = append(paths, s.record(name))
	}
	s.mu.Lock()
	clear(s.uploads)
	s.mu.Unlock()
	// If this is interrupted, no run's record may be left to describe files that are gone, and the
	// publication's must outlast the uploads' records, or the next Reset would withdraw a finished output.
	return store.InOrder(
		func() error { return s.withdraw(records) },
		func() error { return s.remove(s.record(store.RunRecord)) },
		func() error {
			return s.remove(slices.DeleteFunc(paths, func(path string) bool { return path == s.record(publicationRecord) })...)
		},
		func() error { return s.remove(s.record(publicationRecord)) },
	)
}

func (s *sink) Close() error {
	entries, err := s.List(s.Staging())
	if err != nil || stateOf(entries) != store.Idle || s.usable() != nil {
		return nil // There is no staging, or none to remove, or the run has reported the error.
	}
	unlock, err := store.LockSetup(context.Background(), s)
	if err != nil {
		return err
	}
	defer unlock()
	if s.State() != store.Idle || store.Busy(s) {
		return nil
	}
	return s.Reset()
}
