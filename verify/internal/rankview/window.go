package rankview

import (
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// window maps a box of a Weight to the tensors beneath it.
type window interface {
	read(box tensor.Box, dst tensor.Block) error
	// views returns the stored tensors that the box draws on.
	views(box tensor.Box) []tensor.View
	regions(box tensor.Box) (regions []region.Region, ok bool)
}

type whole struct {
	value  shard.Value
	unwrap func(shard.Value) Weight
}

func (w whole) read(box tensor.Box, dst tensor.Block) error { return w.value.Read(box, dst) }

func (w whole) views(box tensor.Box) []tensor.View { return ViewsIn(w.value, box) }

// ViewsIn returns the stored tensors that a box of v draws on, or all of v's if that cannot be told.
func ViewsIn(v shard.Value, box tensor.Box) []tensor.View {
	var views []tensor.View
	switch v := v.(type) {
	case interface {
		viewsIn(tensor.Box) []tensor.View
	}: // a Weight, or verify's wrapper of one
		return v.viewsIn(box)
	case *shard.Stored:
		for _, chunk := range v.Chunks() {
			if chunk.Box.Overlaps(box) {
				views = append(views, chunk.View)
			}
		}
		return views
	}
	return shard.Views(v)
}

func (w Weight) viewsIn(box tensor.Box) []tensor.View { return w.window.views(box) }

type narrowed struct {
	inner       window
	axis, start int
}

func (n narrowed) source(box tensor.Box) tensor.Box {
	return box.With(n.axis, n.start+box.Start[n.axis], box.Size[n.axis])
}

func (n narrowed) read(box tensor.Box, dst tensor.Block) error {
	return n.inner.read(n.source(box), dst)
}

func (n narrowed) views(box tensor.Box) []tensor.View { return n.inner.views(n.source(box)) }

// selected hides an axis of size one.
type selected struct {
	inner window
	axis  int
}

func (s selected) source(box tensor.Box) tensor.Box {
	return tensor.Box{Start: inserted(box.Start, s.axis, 0), Size: inserted(box.Size, s.axis, 1)}
}

func (s selected) read(box tensor.Box, dst tensor.Block) error {
	box = s.source(box)
	dst.Shape, dst.Strides = box.Size, inserted(dst.Strides, s.axis, dst.Shape.Span(dst.Strides))
	return s.inner.read(box, dst)
}

func (s selected) views(box tensor.Box) []tensor.View { return s.inner.views(s.source(box)) }

type stepped struct {
	inner             window
	axis, start, step int
}

var stepBuffers = sync.Pool{New: func() any { return new([]byte) }}

func (s stepped) source(box tensor.Box) tensor.Box {
	return box.With(s.axis, s.start+box.Start[s.axis]*s.step, max((box.Size[s.axis]-1)*s.step+1, 0))
}

func (s stepped) read(box tensor.Box, dst tensor.Block) error {
	source := s.source(box)
	buffer, size := stepBuffers.Get().(*[]byte), source.Size.Elements()*dst.DType.Size()
	defer stepBuffers.Put(buffer)
	*buffer = slices.Grow((*buffer)[:0], size)
	all := tensor.BlockOf(*buffer, dst.DType, source.Size)
	if err := s.inner.read(source, all); err != nil {
		return err
	}
	all.Shape = box.Size
	all.Strides[s.axis] *= s.step
	return kernels.Copy(dst, all)
}

func (s stepped) views(box tensor.Box) []tensor.View { return s.inner.views(s.source(box)) }

type transposed struct{ inner window }

func (transposed) source(box tensor.Box) tensor.Box {
	return tensor.Box{Start: lastSwapped(box.Start), Size: lastSwapped(box.Size)}
}

func (t transposed) read(box tensor.Box, dst tensor.Block) error {
	dst.Shape, dst.Strides = lastSwapped(dst.Shape), lastSwapped(dst.Strides)
	return t.inner.read(t.source(box), dst)
}

func (t transposed) views(box tensor.Box) []tensor.View { return t.inner.views(t.source(box)) }

type joined struct {
	parts []Weight
	axis  int
}

// each calls visit with the box of each part that lies in box, and with its place in box.
func (j joined) each(box tensor.Box, visit func(part window, source, place tensor.Box)) {
	start := 0
	for _, part := range j.parts {
		extent := tensor.Whole(part.shape).With(j.axis, start, part.shape[j.axis])
		if common, ok := extent.Intersect(box); ok {
			visit(part.window, common.Within(extent), common.Within(box))
		}
		start += part.shape[j.axis]
	}
}

func (j joined) read(box tensor.Box, dst tensor.Block) (err error) {
	j.each(box, func(part window, source, place tensor.Box) {
		if err == nil {
			err = part.read(source, dst.Slice(place))
		}
	})
	return err
}

func (j joined) views(box tensor.Box) (views []tensor.View) {
	j.each(box, func(part window, source, _ tensor.Box) { views = append(views, part.views(source)...) })
	return views
}

func replaced[S ~[]int](values S, axis, value int) S {
	values = slices.Clone(values)
	values[axis] = value
	return values
}

func without[S ~[]int](values S, axis int) S {
	return slices.Delete(slices.Clone(values), axis, axis+1)
}

func inserted[S ~[]int](values S, axis, value int) S {
	return slices.Insert(slices.Clone(values), axis, value)
}

func lastSwapped[S ~[]int](values S) S {
	values = slices.Clone(values)
	slices.Reverse(values[len(values)-2:])
	return values
}
