package shard

import (
	"fmt"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// An MXFP4 group is 32 values in 16 bytes, with one scale.
const (
	mxfp4Group      = 32
	mxfp4GroupBytes = 16
)

// mxfp4Values and mxfp4Bytes are a group as a block of a matrix, and of its codes.
var mxfp4Values, mxfp4Bytes = [2]int{1, mxfp4Group}, [2]int{1, mxfp4GroupBytes}

// DecodeFP8 returns the BF16 matrix that block-scaled FP8 stands for. Blocks at the edges may be short.
func DecodeFP8(codes, scales Value, block [2]int) (Value, error) {
	if len(codes.Shape()) != 2 || codes.DType() != tensor.F8E4M3 || block[0] < 1 || block[1] < 1 {
		return nil, fmt.Errorf("%v of shape %v in blocks of %v is not a block-scaled FP8 matrix", codes.DType(), codes.Shape(), block)
	}
	if want := blocksOver(tensor.Whole(codes.Shape()), block).Size; !scales.Shape().Equal(want) || !scales.DType().IsFloat() {
		return nil, fmt.Errorf("the scales are %v of shape %v, want floats of shape %v for blocks of %v", scales.DType(), scales.Shape(), want, block)
	}
	return &decodedFP8{codes, scales, block}, nil
}

type decodedFP8 struct {
	codes, scales Value
	block         [2]int
}

func (d *decodedFP8) DType() tensor.DType { return tensor.BF16 }
func (d *decodedFP8) Shape() tensor.Shape { return d.codes.Shape() }

func (d *decodedFP8) Read(box tensor.Box, dst tensor.Block) error {
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	return readThrough(d.codes, tensor.F8E4M3, box, func(part tensor.Box, codes tensor.Block) error {
		memory.reset()
		scales, err := readBox(d.scales, d.scales.DType(), blocksOver(part, d.block), memory)
		if err != nil {
			return err
		}
		origin := [2]int{part.Start[0] % d.block[0], part.Start[1] % d.block[1]}
		return kernels.DecodeFP8(dst.Slice(part.Within(box)), codes, scales, d.block, origin)
	})
}

// DecodeMXFP4 returns the BF16 matrix [rows, 32n] for codes of shape [rows, 16n] and scales of shape [rows, n].
func DecodeMXFP4(codes, scales Value) (Value, error) {
	s := scales.Shape()
	if len(s) != 2 || !codes.Shape().Equal(tensor.Shape{s[0], s[1] * mxfp4GroupBytes}) || codes.DType() != tensor.U8 || scales.DType() != tensor.U8 {
		return nil, fmt.Errorf("blocks %v %v and scales %v %v are not an MXFP4 matrix", codes.DType(), codes.Shape(), scales.DType(), s)
	}
	return &decodedMXFP4{codes, scales, tensor.Shape{s[0], s[1] * mxfp4Group}}, nil
}

type decodedMXFP4 struct {
	codes, scales Value
	shape         tensor.Shape
}

func (d *decodedMXFP4) DType() tensor.DType { return tensor.BF16 }
func (d *decodedMXFP4) Shape() tensor.Shape { return d.shape }

func (d *decodedMXFP4) Read(box tensor.Box, dst tensor.Block) error {
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	all := blocksOver(box, mxfp4Values)
	for groups := range tiles(all, bandShape(all.Size, rowMajor(2), windowBytes/mxfp4Group)) {
		memory.reset()
		scales, err := readBox(d.scales, tensor.U8, groups, memory)
		if err != nil {
			return err
		}
		codes, err := readBox(d.codes, tensor.U8, elementsUnder(groups, mxfp4Bytes, d.codes.Shape()), memory)
		if err != nil {
			return err
		}
		err = produce(dst, box, elementsUnder(groups, mxfp4Values, d.shape), memory, func(out tensor.Block) error {
			return kernels.DecodeMXFP4(out, codes, scales)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// EncodeFP8 returns a matrix as FP8 codes, and the F32 scale of each block.
func EncodeFP8(v Value, block [2]int) (codes, scales Value) {
	return &encodedFP8{v, kernels.EncodeFP8, block, false}, &encodedFP8{v, kernels.EncodeFP8, block, true}
}

// EncodeFP8PowerOfTwo is EncodeFP8 with each scale rounded up to a power of two.
func EncodeFP8PowerOfTwo(v Value, block [2]int) (codes, scales Value) {
	return &encodedFP8{v, kernels.EncodeFP8PowerOfTwo, block, false}, &encodedFP8{v, kernels.EncodeFP8PowerOfTwo, block, true}
}

type encodedFP8 struct {
	of     Value
	kernel func(codes, scales, src tensor.Block, block [2]int) error
	block  [2]int
	scales bool // otherwise the codes
}

func (e *encodedFP8) DType() tensor.DType {
	if e.scales {
		return tensor.F32
	}
	return tensor.F8E4M3
}

func (e *encodedFP8) Shape() tensor.Shape {
	if e.scales {
		return blocksOver(tensor.Whole(e.of.Shape()), e.block).Size
	}
	return e.of.Shape()
}

func (e *encodedFP8) Read(box tensor.Box, dst tensor.Block) error {
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	all, order := box, storedOrder(e.of)
	if !e.scales {
		all = blocksOver(box, e.block)
	}
	tile := tensor.Shape{max(1, all.Size[0]), max(1, all.Size[1])}
	tile[order[0]] = 1
	for blocks := range tiles(all, tile) {
		memory.reset()
		part := elementsUnder(blocks, e.block, e.of.Shape())
		values := memory.block(e.of.DType(), part.Size, order)
		if err := e.of.Read(part, values); err != nil {
			return err
		}
		if err := e.encode(dst, box, blocks, values, memory); err != nil {
			return err
		}
	}
	return nil
}

// encode fills the part of dst, which holds box, that follows from the values of some blocks.
func (e *encodedFP8) encode(dst tensor.Block, box, blocks tensor.Box, values tensor.Block, memory *arena) error {
	scales := memory.block(tensor.F32, blocks.Size, rowMajor(2))
	if e.scales {
		if err := e.kernel(tensor.Block{}, scales, values, e.block); err != nil {
			return err
		}
		return kernels.Copy(dst.Slice(blocks.Within(box)), scales)
	}
	codes, part := memory.block(tensor.F8E4M3, values.Shape, rowMajor(2)), elementsUnder(blocks, e.block, e.of.Shape())
	if err := e.kernel(codes, scales, values, e.block); err != nil {
		return err
	}
	return copyOverlap(dst, box, codes, part)
}

// blocksOver returns the box of the blocks that a box of elements touches.
func blocksOver(box tensor.Box, block [2]int) tensor.Box {
	for axis, size := range block {
		first := box.Start[axis] / size
		box = box.With(axis, first, ceilDiv(box.End(axis), size)-first)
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
func readBox(v Value, dtype tensor.DType, box tensor.Box, memory *arena) (tensor.Block, error) {
	if h, ok := v.(held); ok && len(h.parts) == 1 && h.DType() == dtype {
		return h.parts[0].block.Slice(box.Within(h.parts[0].box)), nil
	}
	block := memory.block(dtype, box.Size, rowMajor(len(box.Size)))
	return block, v.Read(box, block)
}

// produce has fill make the box part, and leaves what lies inside box in dst.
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
