package shard

import (
	"bytes"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// Difference says how two values differ. The zero value means that they do not.
type Difference struct {
	// Count is the number of elements that differ.
	Count int
	// First is the index of one of the first of them.
	First []int
	// MaxAbs is the greatest absolute difference between floats; infinite if one side is NaN.
	MaxAbs float64
}

// Compare compares one box of two values bit for bit, or by value if they are floats of different types.
func Compare(a, b Value, box tensor.Box) (Difference, error) {
	dtype := a.DType()
	switch {
	case dtype.Holds(b.DType()):
	case b.DType().Holds(dtype):
		dtype = b.DType()
	case dtype.IsFloat() && b.DType().IsFloat():
		dtype = tensor.F32
	default:
		return Difference{}, fmt.Errorf("%v cannot be compared with %v", dtype, b.DType())
	}
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	order := storedOrder(a)
	tile := tileShape(box.Size, order, storedOrder(b), dtype.Size(), windowBytes/2, compareBandBytes)

	var d Difference
	for part := range tiles(box, tile) {
		memory.reset()
		x, y := memory.block(dtype, part.Size, order), memory.block(dtype, part.Size, order)
		if err := a.Read(part, x); err != nil {
			return d, err
		}
		if err := b.Read(part, y); err != nil {
			return d, err
		}
		if !bytes.Equal(x.Data, y.Data) {
			d.add(part, x, y)
		}
	}
	return d, nil
}

// compareBandBytes bounds each side's buffer when one side is stored transposed.
const compareBandBytes = 8 << 20

// add counts the differences between two packed blocks of one order.
func (d *Difference) add(box tensor.Box, x, y tensor.Block) {
	size, count := x.DType.Size(), box.Size.Elements()
	var xs, ys []float32
	if x.DType.IsFloat() && x.DType != tensor.F64 {
		xs = kernels.Floats(tensor.BlockOf(x.Data, x.DType, tensor.Shape{count}))
		ys = kernels.Floats(tensor.BlockOf(y.Data, y.DType, tensor.Shape{count}))
	}
	for i := range count {
		if bytes.Equal(x.Data[i*size:(i+1)*size], y.Data[i*size:(i+1)*size]) {
			continue
		}
		if d.Count++; d.Count == 1 {
			d.First = slices.Clone(box.Start)
			for axis := range d.First {
				d.First[axis] += i / x.Strides[axis] % box.Size[axis]
			}
		}
		if xs != nil {
			gap := math.Abs(float64(xs[i]) - float64(ys[i]))
			if math.IsNaN(gap) {
				gap = math.Inf(1)
			}
			d.MaxAbs = max(d.MaxAbs, gap)
		}
	}
}
