package shard

import (
	"cmp"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// One read takes in a gap between two runs if the gap is at most maxGapBytes, and at most maxGapRatio
// times a run.
const (
	maxGapBytes = 4096
	maxGapRatio = 7
)

// leastRunBytes is the shortest run of a lone view that is worth a read of its own.
const leastRunBytes = 64

// A slab plans the reads or writes for some views of a file: one call for each of several runs of
// equal length, which lie end to end in a buffer.
// Views that interleave, such as the gate and up columns of one matrix,
// share a slab, so their bytes pass once.
type slab struct {
	offset  int64
	run     int      // bytes in each call
	repeats []repeat // outermost first
	members []member
}

type repeat struct {
	count int
	pitch int // in bytes
}

// A member is a view as it lies in its slab's buffer.
type member struct {
	index   int // among the views given
	offset  int // in bytes
	strides []int
}

func (s *slab) size() int {
	size := s.run
	for _, r := range s.repeats {
		size *= r.count
	}
	return size
}

// each calls move for each run, with its part of the buffer and its offset in the file.
func (s *slab) each(buffer []byte, move func(data []byte, offset int64) error) error {
	for i := range s.size() / s.run {
		offset, rest := s.offset, i
		for _, r := range slices.Backward(s.repeats) {
			offset += int64(rest % r.count * r.pitch)
			rest /= r.count
		}
		if err := move(buffer[i*s.run:(i+1)*s.run], offset); err != nil {
			return err
		}
	}
	return nil
}

func (m member) block(view tensor.View, buffer []byte) tensor.Block {
	return tensor.Block{Data: buffer[m.offset:], DType: view.DType, Shape: view.Shape, Strides: m.strides}
}

// slabsOf plans the calls for some non-empty views of one file, given by their indices.
// If gapless is set, as it is for writing, the runs hold no other bytes.
func slabsOf(views []tensor.View, indices []int, gapless bool) []slab {
	slices.SortFunc(indices, func(a, b int) int { return cmp.Compare(views[a].Offset, views[b].Offset) })
	var slabs []slab
	for len(indices) > 0 {
		count, end := 1, spanEnd(views[indices[0]])
		for ; count < len(indices) && views[indices[count]].Offset < end; count++ {
			end = max(end, spanEnd(views[indices[count]]))
		}
		// Every other element of a vector is better read with its gaps than one by one.
		if shared, ok := sharedSlab(views, indices[:count], end); ok && (gapless || count > 1 || shared.run >= leastRunBytes) {
			slabs = append(slabs, shared)
		} else {
			for _, index := range indices[:count] {
				slabs = append(slabs, loneSlab(views[index], index, gapless))
			}
		}
		indices = indices[count:]
	}
	return slabs
}

func spanEnd(v tensor.View) int64 { return v.Offset + int64(v.Shape.Span(v.Strides)*v.DType.Size()) }

// sharedSlab finds one slab for views that together fill their span, or the same stretch of each row.
// Views that are written never share an element, so counting bytes shows that there is no gap.
func sharedSlab(views []tensor.View, indices []int, end int64) (slab, bool) {
	first := views[indices[0]]
	s := slab{offset: first.Offset, run: int(end - first.Offset)}
	wanted := 0
	for _, index := range indices {
		view := views[index]
		wanted += int(view.Size())
		s.members = append(s.members, member{index, int(view.Offset - s.offset), view.Strides})
	}
	if wanted >= s.run {
		return s, true
	}
	rows, _ := outerRepeat(first)
	if s.run -= (rows.count - 1) * rows.pitch; s.run*rows.count != wanted || s.run > rows.pitch {
		return slab{}, false
	}
	s.repeats = []repeat{rows}
	for i, index := range indices {
		view := views[index]
		own, axis := outerRepeat(view)
		if own != rows || view.DType != first.DType || s.run%view.DType.Size() != 0 {
			return slab{}, false
		}
		s.members[i].strides = resized(view.Strides, axis, s.run/view.DType.Size())
	}
	return s, true
}

// outerRepeat describes the axis of a view that has the greatest stride.
func outerRepeat(v tensor.View) (repeat, int) {
	for _, axis := range outerFirst(v.Shape, v.Strides) {
		if v.Shape[axis] > 1 {
			return repeat{v.Shape[axis], v.Strides[axis] * v.DType.Size()}, axis
		}
	}
	return repeat{count: 1}, 0
}

func loneSlab(v tensor.View, index int, gapless bool) slab {
	size := v.DType.Size()
	s := slab{offset: v.Offset, run: size}
	strides := slices.Clone(v.Strides)
	for _, axis := range slices.Backward(outerFirst(v.Shape, v.Strides)) {
		pitch := v.Strides[axis] * size
		gap := pitch - s.run
		switch {
		case v.Shape[axis] == 1:
		case s.repeats == nil && (gap == 0 || !gapless && gap <= min(maxGapBytes, maxGapRatio*s.run)):
			s.run += (v.Shape[axis] - 1) * pitch
		default:
			strides[axis] = s.size() / size
			s.repeats = slices.Insert(s.repeats, 0, repeat{v.Shape[axis], pitch})
		}
	}
	s.members = []member{{index: index, strides: strides}}
	return s
}
