package run

import (
	"context"
	"slices"
	"sort"
	"sync"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	// maxStretch keeps the list of a stretch's gaps short, even under a transpose's small reads.
	maxStretch = 16 << 20
	readWindow = 512 << 10
)

type extent struct{ start, end int64 }

func (e extent) size() int64 { return e.end - e.start }

// A stretch is a range of a file whose CRC is summed from reads that come in any order and may overlap.
type stretch struct {
	extent
	mu     sync.Mutex
	unread []extent // in order
	terms  uint32
	summed int64
}

// stretches are adjacent, and in order.
type stretches []stretch

// cutFile returns stretches that tile a file, and end at each of the given offsets among others.
func cutFile(size int64, cuts []int64) stretches {
	for at := int64(0); at < size; at += maxStretch {
		cuts = append(cuts, at)
	}
	cuts = append(cuts, size)
	slices.Sort(cuts)
	cuts = slices.Compact(cuts)
	all, unread := make(stretches, len(cuts)-1), make([]extent, len(cuts)-1)
	for i := range all {
		unread[i] = extent{cuts[i], cuts[i+1]}
		all[i].extent, all[i].unread = unread[i], unread[i:i+1:i+1]
	}
	return all
}

// add sums those bytes of a read that were not read before.
func (all stretches) add(read store.Runs) {
	for i := sort.Search(len(all), func(i int) bool { return all[i].end > read.Offset }); i < len(all) && all[i].start < read.End(); i++ {
		all[i].add(read)
	}
}

func (s *stretch) add(read store.Runs) {
	var terms uint32
	var summed, end int64
	for _, e := range s.take(read, make([]extent, 0, store.RunsAtOnce)) {
		run := (e.start - read.Offset) / read.Pitch
		data := read.Slice(run, run+1).Data[e.start-read.Start(run):][:e.size()]
		terms, summed, end = shift(terms, e.end-end)^term(data, 0), summed+e.size(), e.end
	}
	terms = shift(terms, s.end-end)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.terms, s.summed = s.terms^terms, s.summed+summed
}

// take marks runs as read, and appends to fresh the parts of them that were not, in order.
func (s *stretch) take(read store.Runs, fresh []extent) []extent {
	s.mu.Lock()
	defer s.mu.Unlock()
	first := sort.Search(len(s.unread), func(i int) bool { return s.unread[i].end > read.Offset })
	end, rest, count, last := first, make([]extent, 0, 4*store.RunsAtOnce), read.Count(), read.End()
	for ; end < len(s.unread) && s.unread[end].start < last; end++ {
		gap := s.unread[end]
		for run := max(0, (gap.start-read.Offset)/read.Pitch); run < count && read.Start(run) < gap.end; run++ {
			taken := extent{max(gap.start, read.Start(run)), min(gap.end, read.Start(run)+read.Length)}
			if gap.start < taken.start {
				rest = append(rest, extent{gap.start, taken.start})
			}
			if taken.size() > 0 {
				fresh, gap.start = append(fresh, taken), taken.end
			}
		}
		if gap.size() > 0 {
			rest = append(rest, gap)
		}
	}
	if s.unread = slices.Replace(s.unread, first, end, rest...); len(s.unread) == 0 {
		s.unread = nil
	}
	return fresh
}

func (s *stretch) sum() (terms uint32, summed int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.terms, s.summed
}

// checksum returns the CRC-32 of the stretches, which is right once summed is all of their bytes.
func (all stretches) checksum() (crc uint32, summed int64) {
	var size int64
	for i := range all {
		terms, n := all[i].sum()
		crc, summed, size = shift(crc, all[i].size())^terms, summed+n, size+all[i].size()
	}
	return checksum(crc, size), summed
}

// readRest reads and sums all that is unread.
func (all stretches) readRest(ctx context.Context, file tensor.File) error {
	var gaps []extent
	for i := range all {
		all[i].mu.Lock()
		gaps = append(gaps, all[i].unread...)
		all[i].mu.Unlock()
	}
	return readExtents(ctx, file, gaps, func(offset int64, data []byte) { all.add(store.OneRun(offset, data)) })
}

func checksumOf(ctx context.Context, file tensor.File, e extent) (crc uint32, err error) {
	err = readExtents(ctx, file, []extent{e}, func(_ int64, data []byte) { crc = kernels.UpdateCRC32(crc, data) })
	return crc, err
}

func readExtents(ctx context.Context, file tensor.File, extents []extent, use func(offset int64, data []byte)) error {
	var buffer []byte
	window := int64(readWindow)
	if store.IsSlow(file) {
		window = store.RequestBytes / 2
	}
	if len(extents) > 1 {
		var expected []store.Range
		for _, e := range extents {
			expected = append(expected, store.Range{Start: e.start, End: e.end})
		}
		store.Expect(file, expected)
	}
	for _, e := range extents {
		for at := e.start; at < e.end; at += window {
			if err := ctx.Err(); err != nil {
				return err
			}
			size := int(min(window, e.end-at))
			buffer = slices.Grow(buffer[:0], size)[:size]
			if _, err := file.ReadAt(buffer, at); err != nil {
				return err
			}
			use(at, buffer)
		}
	}
	return nil
}
