package lora

import (
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// expertColumns is the B of count experts from first on, as [count, rows, r] or, if swapped, [count, r, rows].
type expertColumns struct {
	shard.Value
	first, count, experts int
	swapped               bool
}

func (c *expertColumns) Operands() []shard.Value { return []shard.Value{c.Value} }

func (c *expertColumns) Shape() tensor.Shape {
	rows, rank := c.Value.Shape()[0], c.Value.Shape()[1]/c.experts
	if c.swapped {
		return tensor.Shape{c.count, rank, rows}
	}
	return tensor.Shape{c.count, rows, rank}
}

var bands = sync.Pool{New: func() any { return new([]byte) }}

// Read takes only the whole value. It reads whole rows, since a read for each run of columns would be far slower.
func (c *expertColumns) Read(_ tensor.Box, dst tensor.Block) error {
	const bandBytes = 512 << 10
	all, size := tensor.Whole(c.Value.Shape()), c.DType().Size()
	width, height := all.Size[1], max(1, bandBytes/size/all.Size[1])
	if c.swapped {
		dst.Shape, dst.Strides = tensor.Shape{c.count, dst.Shape[2], dst.Shape[1]}, []int{dst.Strides[0], dst.Strides[2], dst.Strides[1]}
	}
	buffer := bands.Get().(*[]byte)
	defer bands.Put(buffer)
	*buffer = slices.Grow((*buffer)[:0], height*width*size)[:height*width*size]
	for top := 0; top < all.Size[0]; top += height {
		band := all.With(0, top, min(height, all.Size[0]-top))
		if err := c.Value.Read(band, tensor.BlockOf(*buffer, c.DType(), band.Size)); err != nil {
			return err
		}
		to := dst.Slice(tensor.Whole(dst.Shape).With(1, top, band.Size[0]))
		if err := kernels.Copy(to, tensor.Block{Data: (*buffer)[c.first*size:], DType: c.DType(), Shape: to.Shape, Strides: []int{1, width, c.experts}}); err != nil {
			return err
		}
	}
	return nil
}
