package tensor

import (
	"fmt"
	"slices"
	"strings"
)

// Limits on a shape that comes from a file. They keep all size arithmetic inside an int.
const (
	maxRank     = 16
	maxElements = 1 << 48
)

// Shape lists a tensor's size along each axis. A scalar has none.
type Shape []int

// Check refuses a shape whose arithmetic could overflow. Parsers call it on all that they read.
func (s Shape) Check() error {
	if len(s) > maxRank {
		return fmt.Errorf("shape has %d axes; the limit is %d", len(s), maxRank)
	}
	product := 1
	for _, n := range s {
		if n < 0 {
			return fmt.Errorf("shape %v has a negative size", s)
		}
		if n > maxElements/product {
			return fmt.Errorf("shape %v has more than 2^48 elements", s)
		}
		product *= max(n, 1)
	}
	return nil
}

// Elements returns the product of the sizes.
func (s Shape) Elements() int {
	product := 1
	for _, n := range s {
		product *= n
	}
	return product
}

// Equal reports whether two shapes are the same.
func (s Shape) Equal(other Shape) bool { return slices.Equal(s, other) }

// Strides returns the strides of a contiguous row-major tensor of this shape.
func (s Shape) Strides() []int {
	strides := make([]int, len(s))
	step := 1
	for axis := len(s) - 1; axis >= 0; axis-- {
		strides[axis] = step
		step *= s[axis]
	}
	return strides
}

// Span returns the elements from the first to the last of a strided tensor, gaps included.
func (s Shape) Span(strides []int) int {
	span := 1
	for axis, n := range s {
		if n == 0 {
			return 0
		}
		span += (n - 1) * strides[axis]
	}
	return span
}

func (s Shape) rowMajor(strides []int) bool {
	step := 1
	for axis := len(s) - 1; axis >= 0; axis-- {
		if s[axis] > 1 && strides[axis] != step {
			return s.Elements() == 0
		}
		step *= s[axis]
	}
	return true
}

// Box is a rectangular part of a tensor. Its slices are shared freely, so never change them in place.
type Box struct {
	Start []int
	Size  Shape
}

// Whole returns the box that covers a shape.
func Whole(shape Shape) Box { return Box{make([]int, len(shape)), shape} }

// End returns the first index past the box on an axis.
func (b Box) End(axis int) int { return b.Start[axis] + b.Size[axis] }

// With returns the box with its range on one axis replaced.
func (b Box) With(axis, start, size int) Box {
	rank := len(b.Start)
	both := append(append(make([]int, 0, 2*rank), b.Start...), b.Size...)
	both[axis], both[rank+axis] = start, size
	return Box{both[:rank:rank], both[rank:]}
}

// Equal reports whether two boxes are the same.
func (b Box) Equal(other Box) bool {
	return slices.Equal(b.Start, other.Start) && b.Size.Equal(other.Size)
}

// Inside reports whether the box has the rank of shape and lies within it.
func (b Box) Inside(shape Shape) bool {
	if len(b.Start) != len(shape) || len(b.Size) != len(shape) {
		return false
	}
	for axis, n := range shape {
		if b.Start[axis] < 0 || b.Size[axis] < 0 || b.Size[axis] > n || b.Start[axis] > n-b.Size[axis] {
			return false
		}
	}
	return true
}

// Overlaps reports whether two boxes of one rank share an element.
func (b Box) Overlaps(other Box) bool {
	for axis := range b.Start {
		if max(b.Start[axis], other.Start[axis]) >= min(b.End(axis), other.End(axis)) {
			return false
		}
	}
	return true
}

// Intersect returns the part that two boxes share, and whether there is one.
func (b Box) Intersect(other Box) (Box, bool) {
	if !b.Overlaps(other) {
		return Box{}, false
	}
	rank := len(b.Start)
	both := make([]int, 2*rank)
	for axis := range rank {
		both[axis] = max(b.Start[axis], other.Start[axis])
		both[rank+axis] = min(b.End(axis), other.End(axis)) - both[axis]
	}
	return Box{both[:rank:rank], both[rank:]}, true
}

// Within returns the box in the coordinates of outer, which contains it.
func (b Box) Within(outer Box) Box {
	start := make([]int, len(b.Start))
	for axis := range start {
		start[axis] = b.Start[axis] - outer.Start[axis]
	}
	return Box{start, b.Size}
}

// String writes the box as a NumPy index, such as [0:4, 16:32].
func (b Box) String() string {
	ranges := make([]string, len(b.Start))
	for axis := range ranges {
		ranges[axis] = fmt.Sprintf("%d:%d", b.Start[axis], b.End(axis))
	}
	return "[" + strings.Join(ranges, ", ") + "]"
}

func (b Box) offset(strides []int) int {
	offset := 0
	for axis, start := range b.Start {
		offset += start * strides[axis]
	}
	return offset
}
