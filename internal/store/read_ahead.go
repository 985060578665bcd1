package store

import (
	"cmp"
	"context"
	"io"
	"slices"
	"sort"
	"sync"

	"github.com/moeckpt/moeckpt/internal/workers"
)

const (
	// smallRange is the size up to which a range is fetched with its neighbours.
	smallRange = 256 << 10
	// A batch is fetched in at most InFlight requests, each of which may take in gaps of batchGap.
	batchBytes = 1 << 20
	batchGap   = 4 << 10
	// keptBytes bounds the batches that a pool holds.
	keptBytes = 48 << 20
)

// Range is a run of a file's bytes.
type Range struct{ Start, End int64 }

// A batch is a run of a file's expected ranges, which are all fetched when one of them is read.
type batch struct {
	ranges []Range // in order, and apart
	bytes  int64
	mu     sync.Mutex
	data   [][]byte // nil unless it is kept
}

// Expect announces the ranges of a file that will be read next, in any order. If the file is slow, the
// small ones among them are then fetched in batches, and not by a request each.
func Expect(file io.ReaderAt, ranges []Range) {
	if !IsSlow(file) {
		return
	}
	f := file.(*File)
	ranges = slices.DeleteFunc(slices.Clone(ranges), func(r Range) bool { return r.End-r.Start > smallRange })
	slices.SortFunc(ranges, func(a, b Range) int { return cmp.Compare(a.Start, b.Start) })
	var batches []*batch
	b, last := new(batch), &Range{End: -batchGap - 1}
	for _, r := range ranges {
		if r = (Range{max(r.Start, 0), min(r.End, f.Size())}); r.End <= max(r.Start, last.End) {
			continue
		}
		full := b.bytes >= batchBytes
		if r.Start-last.End <= batchGap && !full {
			b.bytes, last.End = b.bytes+r.End-last.End, r.End
			continue
		}
		if batches == nil || full || len(b.ranges) == InFlight {
			b = new(batch)
			batches = append(batches, b)
		}
		b.ranges, b.bytes = append(b.ranges, r), b.bytes+r.End-r.Start
		last = &b.ranges[len(b.ranges)-1]
	}
	f.expected.Store(&batches)
}

// readExpected serves a read that lies within an expected range. It leaves any error to a plain read to report.
func (f *File) readExpected(data []byte, offset int64) (served bool) {
	expected, end := f.expected.Load(), offset+int64(len(data))
	if expected == nil {
		return false
	}
	at := sort.Search(len(*expected), func(i int) bool { return (*expected)[i].ranges[0].Start > offset }) - 1
	if at < 0 {
		return false
	}
	b := (*expected)[at]
	i := slices.IndexFunc(b.ranges, func(r Range) bool { return r.Start <= offset && end <= r.End })
	if i < 0 {
		return false
	}
	held, fresh := b.fetch(f)
	if fresh {
		f.pool.batches.keep(b)
	}
	if held != nil {
		copy(data, held[i][offset-b.ranges[i].Start:])
	}
	return held != nil
}

func (b *batch) fetch(f *File) (held [][]byte, fresh bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.data != nil {
		return b.data, false
	}
	held = make([][]byte, len(b.ranges))
	err := workers.Each(context.Background(), InFlight, len(held), func(i int) error {
		held[i] = make([]byte, b.ranges[i].End-b.ranges[i].Start)
		_, err := f.read(held[i], b.ranges[i].Start)
		return err
	})
	if err == nil {
		b.data = held
	}
	return b.data, err == nil
}

// keptBatches holds the batches that were fetched last.
type keptBatches struct {
	mu    sync.Mutex
	queue []*batch
	bytes int64
}

func (k *keptBatches) keep(b *batch) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for k.queue, k.bytes = append(k.queue, b), k.bytes+b.bytes; k.bytes > keptBytes; k.queue = k.queue[1:] {
		oldest := k.queue[0]
		oldest.mu.Lock()
		oldest.data, k.bytes = nil, k.bytes-oldest.bytes
		oldest.mu.Unlock()
	}
}
