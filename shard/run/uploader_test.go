package run

import (
	"errors"
	"io/fs"
	"math"
	"slices"
	"sync"
	"testing"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
)

const testPartSize = 100

// partStore is an object store whose sinks take files in parts, and fail once they have taken so many.
type partStore struct {
	store.Store
	*partState
}

type partState struct {
	mu         sync.Mutex
	files      map[string][][]byte
	sent, most int
}

type partSink struct {
	store.Sink
	*partState
}

func newPartStore() (s *partStore, dst string) {
	memory, bucket := storetest.NewMemory()
	return &partStore{memory, &partState{files: map[string][][]byte{}, most: math.MaxInt}}, bucket + "/out"
}

func (s *partStore) Sink(dst string, noSync bool) (store.Sink, error) {
	return partSink{must.Get(s.Store.Sink(dst, noSync)), s.partState}, nil
}

func (partSink) PartSize(int64) int64 { return testPartSize }

func (s partSink) Begin(name string, size int64, _ bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.files[name] = make([][]byte, (size+testPartSize-1)/testPartSize)
	return nil
}

func (s partSink) Parts(name string, _ int64) (stored []bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, part := range s.files[name] {
		stored = append(stored, part != nil)
	}
	return stored, nil
}

func (s partSink) PutPart(name string, index int, data []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sent >= s.most {
		return &fs.PathError{Op: "injected", Path: name, Err: fs.ErrClosed}
	}
	s.sent, s.files[name][index] = s.sent+1, slices.Clone(data)
	return nil
}

func (s partSink) Finish(name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if data := slices.Concat(s.files[name]...); data != nil {
		must.Do(errors.Join(s.Create(name, int64(len(data))), s.WriteAt(name, data, 0)))
	}
	return s.Sink.Finish(name)
}

func TestUploadsResumeAfterEachPart(t *testing.T) {
	plan := newPlan(t, 1)
	want := undisturbed(t, plan)
	// Room for all files, for two at a time, and for less than one job's parts.
	for _, memory := range []int64{0, 10 * testPartSize, 1} {
		s, dst := newPartStore()
		o := options(s)
		o.Memory = memory
		must.Get(Run(t.Context(), plan, dst, o))
		checkFinished(t, dst, want)
		for all, most := s.sent, 0; most < all; most += 3 {
			s, dst = newPartStore()
			o.store, s.most = s, most
			_, err := Run(t.Context(), plan, dst, o)
			must.Fail(t, err, "injected")
			s.most = math.MaxInt
			must.Get(Run(t.Context(), plan, dst, resuming(o)))
			if checkFinished(t, dst, want); s.sent != all {
				t.Fatalf("stopped after %d of %d parts, the two runs sent %d", most, all, s.sent)
			}
		}
	}
}

func TestAFrameThatUploadsCannotKnowInTimeIsRefused(t *testing.T) {
	plan := newPlan(t, 1)
	// The first tensor is followed by the CRC of the last.
	frame := plan.Files[1].Image.Frame
	plan.Files[1].Image.Frame = func(crcs []uint32) []formats.Patch {
		crcs = slices.Clone(crcs)
		slices.Reverse(crcs)
		return frame(crcs)
	}
	s, dst := newPartStore()
	o := options(s)
	o.Memory = 1
	_, err := Run(t.Context(), plan, dst, o)
	must.Fail(t, err, "the parts that were uploaded have CRC-32")
}
