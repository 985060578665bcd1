package shard

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// Decode returns the BF16 matrix that the parts of a scheme stand for.
func Decode(scheme schemes.Scheme, parts ...Value) (Value, error) {
	infos := make([]tensor.Info, len(parts))
	for i, part := range parts {
		infos[i] = tensor.Info{DType: part.DType(), Shape: part.Shape()}
	}
	shape, err := schemes.Matrix(scheme, infos)
	if err != nil {
		return nil, err
	}
	return &decoded{scheme, parts, shape}, nil
}

type decoded struct {
	scheme schemes.Scheme
	parts  []Value
	shape  tensor.Shape
}

func (d *decoded) DType() tensor.DType { return tensor.BF16 }
func (d *decoded) Shape() tensor.Shape { return d.shape }
func (d *decoded) Operands() []Value   { return d.parts }
func (d *decoded) order() []int        { return storedOrder(d.parts[0]) }

func (d *decoded) Read(box tensor.Box, dst tensor.Block) error {
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	parts, blocks := d.scheme.Parts(), make([]tensor.Block, len(d.parts))
	tile := parts[0].Tile
	all := blocksOver(box, tile)
	for band := range tiles(all, bandShape(all.Size, d.order(), windowBytes/(tile[0]*tile[1]))) {
		memory.reset()
		weights := elementsUnder(band, tile, d.shape)
		for i, part := range parts {
			var err error
			if blocks[i], err = readBox(d.parts[i], part.Box(weights, d.shape), memory); err != nil {
				return err
			}
		}
		err := produce(dst, box, weights, memory, func(out tensor.Block) error { return d.scheme.Decode(out, blocks, [2]int(weights.Start)) })
		if err != nil {
			return &schemes.DecodeError{Parts: Views(d), Err: err}
		}
	}
	return nil
}

func (d *decoded) packedIn() (operands []*Stored) {
	if !schemes.Packed(d.scheme) {
		return nil
	}
	for _, part := range d.parts {
		stored, ok := part.(*Stored)
		if !ok {
			return nil
		}
		operands = append(operands, stored)
	}
	return operands
}

func (d *decoded) from(box tensor.Box, hold func(*Stored, tensor.Box) Value) Value {
	parts, held := d.scheme.Parts(), slices.Clone(d.parts)
	weights := elementsUnder(blocksOver(box, parts[0].Tile), parts[0].Tile, d.shape)
	for i, stored := range d.packedIn() {
		held[i] = hold(stored, parts[i].Box(weights, d.shape))
	}
	return &decoded{d.scheme, held, d.shape}
}

// blocksOver returns the box of the blocks that a box of elements touches.
func blocksOver(box tensor.Box, block [2]int) tensor.Box {
	for axis, size := range block {
		first := box.Start[axis] / size
		box = box.With(axis, first, arith.CeilDiv(box.End(axis), size)-first)
	}
	return box
}

// elementsUnder returns the box of the elements in a box of blocks.
func elementsUnder(blocks tensor.Box, block [2]int, shape tensor.Shape) tensor.Box {
	for axis, size := range block {
		start := blocks.Start[axis] * size
		blocks = blocks.With(axis, start, min(blocks.End(axis)*size, shape[axis])-start)
	}
	return blocks
}

// readBox returns a block that is only to be read: it may be part of one that is already in memory.
func readBox(v Value, box tensor.Box, memory *arena) (tensor.Block, error) {
	if h, ok := v.(held); ok && len(h.parts) == 1 {
		return h.parts[0].block.Slice(box.Within(h.parts[0].box)), nil
	}
	block := memory.block(v.DType(), box.Size, storedOrder(v))
	return block, v.Read(box, block)
}

// produce calls fill for a part of a value, and keeps in dst, which holds box, what lies inside that.
func produce(dst tensor.Block, box, part tensor.Box, memory *arena, fill func(tensor.Block) error) error {
	if within := part.Within(box); within.Inside(box.Size) {
		return fill(dst.Slice(within))
	}
	whole := memory.block(dst.DType, part.Size, rowMajor(2))
	if err := fill(whole); err != nil {
		return err
	}
	return copyOverlap(dst, box, whole, part)
}

// copyOverlap copies what two blocks, each holding a box of one tensor, have in common.
func copyOverlap(dst tensor.Block, dstBox tensor.Box, src tensor.Block, srcBox tensor.Box) error {
	common, ok := dstBox.Intersect(srcBox)
	if !ok {
		return nil
	}
	return kernels.Copy(dst.Slice(common.Within(dstBox)), src.Slice(common.Within(srcBox)))
}
