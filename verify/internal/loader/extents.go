package loader

import (
	"cmp"
	"slices"
	"sort"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// extent is a run of a file's bytes that is read as one.
type extent struct {
	file       tensor.File
	start, end int64
	// name is that of a tensor in it, for messages.
	name string
	// last is the last piece that needs it.
	last int

	// load, once it has one, holds it from offset on.
	load   *load
	offset int
	// samples are copied out as it is read.
	samples []sample
}

type sample struct {
	start int64
	data  []byte
}

// extentOf returns the bytes from a view's first element to its last.
func extentOf(view tensor.View) *extent {
	return &extent{file: view.File, start: view.Offset, end: view.Offset + int64(view.Shape.Span(view.Strides)*view.DType.Size()), name: view.Name}
}

func (e *extent) size() int64 { return e.end - e.start }

// holds reports whether all of a view lies in the extent, with its elements aligned as a GPU needs them.
func (e *extent) holds(view tensor.View) bool {
	own := extentOf(view)
	return e.start <= own.start && own.end <= e.end && (own.start-e.start)%int64(view.DType.Size()) == 0
}

// read fills dst with the bytes from start on.
func (e *extent) read(dst []byte, start int64) error {
	block := tensor.BlockOf(dst, tensor.U8, tensor.Shape{len(dst)})
	view := tensor.View{Info: tensor.Info{Name: e.name, DType: block.DType, Shape: block.Shape}, File: e.file, Offset: start, Strides: block.Strides}
	err := shard.StoredView(view).Read(tensor.Whole(block.Shape), block)
	for _, s := range e.samples {
		if from := max(start, s.start); from < min(start+int64(len(dst)), s.start+int64(len(s.data))) {
			copy(s.data[from-s.start:], dst[from-start:])
		}
	}
	return err
}

// extents holds those of each file in order, without overlaps.
type extents map[tensor.File][]*extent

// merged joins extents that overlap, such as those of matrices whose rows interleave.
func merged(all []*extent) extents {
	slices.SortFunc(all, func(a, b *extent) int { return cmp.Compare(a.start, b.start) })
	files := extents{}
	for _, e := range all {
		if own := files[e.file]; len(own) > 0 && e.start < own[len(own)-1].end {
			before := own[len(own)-1]
			before.end, before.last = max(before.end, e.end), max(before.last, e.last)
		} else {
			files[e.file] = append(own, e)
		}
	}
	return files
}

// first returns the first extent that ends after the start of a view, or nil.
func (files extents) first(view tensor.View) *extent {
	own := files[view.File]
	if i := sort.Search(len(own), func(i int) bool { return own[i].end > view.Offset }); i < len(own) {
		return own[i]
	}
	return nil
}

// holding returns the extent that holds all of a view, or nil.
func (files extents) holding(view tensor.View) *extent {
	if e := files.first(view); e != nil && e.holds(view) {
		return e
	}
	return nil
}

// touches reports whether a view overlaps bytes that will be loaded for a piece. Only its first extent counts.
func (files extents) touches(view tensor.View) bool {
	e := files.first(view)
	return e != nil && e.load != nil && e.start < extentOf(view).end
}

// sample returns a buffer that will receive the first stored bytes of a view, from one run of it.
func (files extents) sample(view tensor.View) []byte {
	size := int64(sampleBytes)
	for axis := range view.Shape {
		if view.Shape[axis] > 1 {
			line := extentOf(view.Slice(tensor.Whole(view.Shape).With(1-axis, 0, 1)))
			size = min(size, line.size())
		}
	}
	e := files.holding(view)
	e.samples = append(e.samples, sample{view.Offset, make([]byte, size)})
	return e.samples[len(e.samples)-1].data
}

// extentAlignment suits the widest loads of a GPU.
const extentAlignment = 16

// loadSize returns the size of a load of some extents.
func loadSize(all []*extent) (size int64) {
	for _, e := range all {
		size += arith.RoundUp(e.size(), extentAlignment)
	}
	return size
}

// loadOf lays extents end to end in a load, or returns nil for none.
func loadOf(all []*extent) *load {
	if len(all) == 0 {
		return nil
	}
	l := &load{Weights: kernels.Weights{DType: tensor.U8, Count: 1, In: 1}, ready: make(chan struct{})}
	for i, e := range all {
		e.load, e.offset, l.slow = l, l.Out, l.slow || store.IsSlow(e.file)
		l.Out += int(loadSize(all[i : i+1]))
	}
	l.read = func(_, first, n int, dst []byte) error {
		for _, e := range all {
			from, to := max(first, e.offset), min(first+n, e.offset+int(e.size()))
			if from >= to {
				continue
			}
			if err := e.read(dst[from-first:to-first], e.start+int64(from-e.offset)); err != nil {
				return err
			}
		}
		return nil
	}
	return l
}

// operandOf returns a region as the device will hold it, given the extent of each view, which has a load.
func operandOf(r region.Region, extents []*extent) region.Operand {
	o := region.Operand{Rows: r.Box.Size[0], Cols: r.Box.Size[1], Form: r.Form, Parts: make([]region.Part, len(r.Views))}
	for i, view := range r.Views {
		e := extents[i]
		o.Parts[i] = region.Part{
			Bytes: &e.load.Weights, Offset: e.offset + int(view.Offset-e.start), DType: view.DType, Shape: [2]int(view.Shape), Strides: [2]int(view.Strides),
		}
	}
	return o
}
