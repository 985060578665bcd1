package rankview

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Regions is shard.Regions for a Weight: each window does to the stored views what its read does to the elements.
func Regions(w Weight, box tensor.Box) (regions []region.Region, ok bool) {
	return w.window.regions(box)
}

func (w whole) regions(box tensor.Box) ([]region.Region, bool) {
	return shard.Regions(w.value, box, func(v shard.Value, box tensor.Box) ([]region.Region, bool) {
		if inner := w.unwrap(v); inner.window != nil {
			return Regions(inner, box)
		}
		return nil, false
	})
}

func shifted(regions []region.Region, axis, by int) []region.Region {
	for i, r := range regions {
		regions[i].Box = r.Box.With(axis, r.Box.Start[axis]+by, r.Box.Size[axis])
	}
	return regions
}

// rearranged changes the box and the view of each region. Codes cannot be rearranged once they have their scales.
func rearranged(inner window, source tensor.Box, change func(box *tensor.Box, view *tensor.View)) ([]region.Region, bool) {
	regions, ok := inner.regions(source)
	for i := range regions {
		if r := &regions[i]; r.Scheme == nil {
			change(&r.Box, &r.Views[0])
			r.Views[0].Shape = r.Box.Size
		} else {
			return nil, false
		}
	}
	return slices.DeleteFunc(regions, func(r region.Region) bool { return r.Box.Size.Elements() == 0 }), ok
}

func (n narrowed) regions(box tensor.Box) ([]region.Region, bool) {
	regions, ok := n.inner.regions(n.source(box))
	return shifted(regions, n.axis, -n.start), ok
}

func (s selected) regions(box tensor.Box) ([]region.Region, bool) {
	return rearranged(s.inner, s.source(box), func(box *tensor.Box, view *tensor.View) {
		box.Start, box.Size, view.Strides = without(box.Start, s.axis), without(box.Size, s.axis), without(view.Strides, s.axis)
	})
}

func (s stepped) regions(box tensor.Box) ([]region.Region, bool) {
	stepsBefore := func(index int) int { return arith.CeilDiv(index-s.start, s.step) }
	return rearranged(s.inner, s.source(box), func(box *tensor.Box, view *tensor.View) {
		first, stride := stepsBefore(box.Start[s.axis]), view.Strides[s.axis]
		view.Offset += int64((s.start + first*s.step - box.Start[s.axis]) * stride * view.DType.Size())
		*box, view.Strides = box.With(s.axis, first, stepsBefore(box.End(s.axis))-first), replaced(view.Strides, s.axis, stride*s.step)
	})
}

func (t transposed) regions(box tensor.Box) ([]region.Region, bool) {
	return rearranged(t.inner, t.source(box), func(box *tensor.Box, view *tensor.View) {
		*box, view.Strides = t.source(*box), lastSwapped(view.Strides)
	})
}

func (j joined) regions(box tensor.Box) (all []region.Region, ok bool) {
	ok = true
	j.each(box, func(part window, source, place tensor.Box) {
		regions, found := part.regions(source)
		all, ok = append(all, shifted(regions, j.axis, box.Start[j.axis]+place.Start[j.axis]-source.Start[j.axis])...), ok && found
	})
	return all, ok
}
