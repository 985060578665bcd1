package shard

import (
	"cmp"
	"iter"
	"slices"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/tensor"
)

// windowBytes is how much is moved at a time: little enough to stay in cache from read to write.
const windowBytes = 512 << 10

// outerFirst lists the axes from the greatest stride to the least. Axes of size 1 have no say in
// the memory order, so they come first.
func outerFirst(shape tensor.Shape, strides []int) []int {
	order := make([]int, len(shape))
	for axis := range order {
		order[axis] = axis
	}
	slices.SortStableFunc(order, func(a, b int) int {
		if shape[a] <= 1 || shape[b] <= 1 {
			return cmp.Compare(min(shape[a], 2), min(shape[b], 2))
		}
		return cmp.Compare(strides[b], strides[a])
	})
	return order
}

// packedStrides returns the strides of a block with no gaps whose axes lie in the given order.
func packedStrides(shape tensor.Shape, order []int) []int {
	strides, step := make([]int, len(shape)), 1
	for _, axis := range slices.Backward(order) {
		strides[axis] = step
		step *= shape[axis]
	}
	return strides
}

// packedAlike reports whether two sets of strides describe one and the same gapless memory order.
func packedAlike(shape tensor.Shape, a, b []int) bool {
	packed := packedStrides(shape, outerFirst(shape, a))
	for axis, size := range shape {
		if size > 1 && (a[axis] != packed[axis] || b[axis] != packed[axis]) {
			return false
		}
	}
	return true
}

// bandShape returns the tile of at most limit elements that takes the inner axes whole.
func bandShape(shape tensor.Shape, order []int, limit int) tensor.Shape {
	tile := make(tensor.Shape, len(shape))
	for _, axis := range slices.Backward(order) {
		tile[axis] = evenly(shape[axis], limit)
		limit /= tile[axis]
	}
	return tile
}

// evenly returns the size, at most limit and at least 1, that cuts an axis into the fewest equal parts.
func evenly(size, limit int) int {
	if size <= 1 || limit <= 1 {
		return 1
	}
	const vector = 16 // kernels do best on multiples of this
	part := arith.CeilDiv(size, arith.CeilDiv(size, limit))
	if rounded := arith.RoundUp(part, vector); rounded <= min(limit, size) {
		return rounded
	}
	return part
}

func countTiles(shape, tile tensor.Shape) int {
	count := 1
	for axis, size := range shape {
		count *= arith.CeilDiv(size, tile[axis])
	}
	return count
}

// tileAt returns the tile of a box with the given number, counting in row-major order.
func tileAt(box tensor.Box, tile tensor.Shape, number int) tensor.Box {
	at := tensor.Box{Start: make([]int, len(tile)), Size: make(tensor.Shape, len(tile))}
	for axis, step := range slices.Backward(tile) {
		count := arith.CeilDiv(box.Size[axis], step)
		at.Start[axis] = box.Start[axis] + number%count*step
		at.Size[axis] = min(step, box.End(axis)-at.Start[axis])
		number /= count
	}
	return at
}

func tiles(box tensor.Box, tile tensor.Shape) iter.Seq[tensor.Box] {
	return func(yield func(tensor.Box) bool) {
		for number := range countTiles(box.Size, tile) {
			if !yield(tileAt(box, tile, number)) {
				return
			}
		}
	}
}

// hull returns the least box that contains both.
func hull(a, b tensor.Box) tensor.Box {
	for axis := range a.Start {
		if start, end := min(a.Start[axis], b.Start[axis]), max(a.End(axis), b.End(axis)); end-start != a.Size[axis] {
			a = a.With(axis, start, end-start)
		}
	}
	return a
}
