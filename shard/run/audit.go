package run

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sort"
	"sync"

	"github.com/moeckpt/moeckpt/internal/files"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

const auditWindow = 512 << 10

// An audit checks the source's zip CRCs against the data as it passes. A storage that was read
// exactly once needs no other read. Of one with padding, only the padding is read afterwards.
// One that was read in any other way, or that seems wrong, is read again from end to end.
type audit struct {
	storages []*audited // in the order in which the plan first uses them
	byFile   map[*files.File][]*audited
}

type audited struct {
	tensor.Storage
	view tensor.View // one that lies in it, to name it by
	used []extent    // by the plan

	mu              sync.Mutex
	terms           uint32
	seen            int64
	touched, passed bool
}

type extent struct{ start, end int64 }

func newAudit(sources []tensor.View) *audit {
	a := &audit{byFile: map[*files.File][]*audited{}}
	type place struct {
		file   *files.File
		offset int64
	}
	known := map[place]*audited{}
	for _, view := range sources {
		file, ok := view.File.(*files.File)
		if !ok || view.Storage == nil || view.Size() == 0 {
			continue
		}
		s := known[place{file, view.Storage.Offset}]
		if s == nil {
			s = &audited{Storage: *view.Storage, view: view}
			known[place{file, s.Offset}] = s
			a.storages, a.byFile[file] = append(a.storages, s), append(a.byFile[file], s)
		}
		s.used = append(s.used, extent{view.Offset, view.Offset + int64(view.Shape.Span(view.Strides)*view.DType.Size())})
	}
	return a
}

// watch observes all reads of the source until stop is called.
func (a *audit) watch() (stop func()) {
	for file, storages := range a.byFile {
		slices.SortFunc(storages, func(a, b *audited) int { return cmp.Compare(a.Offset, b.Offset) })
		file.Observe = func(offset int64, data []byte) {
			i := sort.Search(len(storages), func(i int) bool { return storages[i].Offset > offset }) - 1
			if i >= 0 && offset+int64(len(data)) <= storages[i].Offset+storages[i].Size {
				storages[i].add(offset, data)
			}
		}
	}
	return func() {
		for file := range a.byFile {
			file.Observe = nil
		}
	}
}

func (s *audited) add(offset int64, data []byte) {
	t := term(data, s.Offset+s.Size-offset-int64(len(data)))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.terms, s.seen, s.touched = s.terms^t, s.seen+int64(len(data)), true
	s.passed = s.passed || s.seen == s.Size && checksum(s.terms, s.Size) == s.CRC32
}

// pending lists the storages from which data was taken and that have not passed yet.
func (a *audit) pending() []int {
	var pending []int
	for i, s := range a.storages {
		s.mu.Lock()
		if s.touched && !s.passed {
			pending = append(pending, i)
		}
		s.mu.Unlock()
	}
	return pending
}

// inherit takes over what an earlier run left pending.
func (a *audit) inherit(pending []int) {
	for _, i := range pending {
		if i >= 0 && i < len(a.storages) {
			a.storages[i].touched = true
		}
	}
}

// finish settles every pending storage. Call it when watching has stopped.
func (a *audit) finish(ctx context.Context, workers int) error {
	return forEach(ctx, workers, a.pending(), func(i int) error { return a.storages[i].settle(ctx) })
}

func (s *audited) settle(ctx context.Context) error {
	unused, missing := s.unused(), s.Size-s.seen
	for _, gap := range unused {
		missing -= gap.end - gap.start
	}
	for i := 0; missing == 0 && i < len(unused); i++ {
		if err := readExtent(ctx, s.view.File, unused[i], s.add); err != nil {
			return err
		}
	}
	if s.passed {
		return nil
	}
	crc, err := checksumOf(ctx, s.view.File, extent{s.Offset, s.Offset + s.Size})
	if err == nil && crc != s.CRC32 {
		err = fmt.Errorf("%v: the data has CRC-32 %08x, but the file records %08x; it was damaged after it was saved, so copy it again", s.view, crc, s.CRC32)
	}
	s.passed = err == nil
	return err
}

// unused returns the parts of the storage in which the plan has no interest.
func (s *audited) unused() []extent {
	slices.SortFunc(s.used, func(a, b extent) int { return cmp.Compare(a.start, b.start) })
	var gaps []extent
	at := s.Offset
	for _, used := range append(s.used, extent{s.Offset + s.Size, s.Offset + s.Size}) {
		if used.start > at {
			gaps = append(gaps, extent{at, used.start})
		}
		at = max(at, used.end)
	}
	return gaps
}

func checksumOf(ctx context.Context, file tensor.File, e extent) (crc uint32, err error) {
	err = readExtent(ctx, file, e, func(_ int64, data []byte) { crc = kernels.UpdateCRC32(crc, data) })
	return crc, err
}

func readExtent(ctx context.Context, file tensor.File, e extent, use func(offset int64, data []byte)) error {
	buffer := make([]byte, min(auditWindow, e.end-e.start))
	for at := e.start; at < e.end; at += auditWindow {
		if err := ctx.Err(); err != nil {
			return err
		}
		data := buffer[:min(auditWindow, e.end-at)]
		if _, err := file.ReadAt(data, at); err != nil {
			return err
		}
		use(at, data)
	}
	return nil
}
