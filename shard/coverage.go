package shard

import (
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// findUncovered returns the index of an element that lies in none of the boxes, if there is one.
// The boxes may overlap. With totalElements it proves a tiling: no gap, and no element to spare.
func findUncovered(shape tensor.Shape, boxes []tensor.Box) ([]int, bool) {
	if shape.Elements() == 0 || len(boxes) > 0 && boxes[0].Size.Equal(shape) {
		return nil, false
	}
	index := make([]int, len(shape))
	return index, !sweep(shape, slices.Clone(boxes), 0, index)
}

// sweep cuts an axis wherever a box ends, and asks whether the boxes that span each stretch cover
// the remaining axes. It leaves the place of a gap in index.
func sweep(shape tensor.Shape, boxes []tensor.Box, axis int, index []int) bool {
	if axis == len(shape) {
		return len(boxes) > 0
	}
	slices.SortFunc(boxes, func(a, b tensor.Box) int { return a.Start[axis] - b.Start[axis] })
	var active []tensor.Box
	for at := 0; at < shape[axis]; {
		for len(boxes) > 0 && boxes[0].Start[axis] <= at {
			active, boxes = append(active, boxes[0]), boxes[1:]
		}
		active = slices.DeleteFunc(active, func(b tensor.Box) bool { return b.End(axis) <= at })
		index[axis] = at
		if !sweep(shape, active, axis+1, index) {
			return false
		}
		at = shape[axis]
		for _, b := range active {
			at = min(at, b.End(axis))
		}
	}
	return true
}

func totalElements(boxes []tensor.Box) int {
	total := 0
	for _, b := range boxes {
		total = min(total+b.Size.Elements(), math.MaxInt/2)
	}
	return total
}
