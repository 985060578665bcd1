package shard

import (
	"math"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/tensor"
)

// CompareRounded is Compare for a value that may be a rounded copy of want. If got was made by Decode,
// an element differs only where it lies further from want than its own rounding step allows. If it is of
// another float type, want is rounded to that. It also returns the error over all the elements.
func CompareRounded(want, got Value, box tensor.Box) (d Difference, rounded schemes.Error, err error) {
	quantised, ok := got.(*decoded)
	if !ok {
		d, err = Compare(Rounded(want, got), got, box)
		return d, rounded, err
	}
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	parts := quantised.scheme.Parts()
	tile := parts[1].TileOf(quantised.shape)
	for band := range tiles(box, tileShape(box.Size, storedOrder(want), storedOrder(got), tensor.F32.Size(), windowBytes/2, compareBandBytes/2)) {
		memory.reset()
		x, y := memory.block(tensor.F32, band.Size, rowMajor(2)), memory.block(tensor.F32, band.Size, rowMajor(2))
		if err := want.Read(band, x); err != nil {
			return d, rounded, err
		}
		if err := got.Read(band, y); err != nil {
			return d, rounded, err
		}
		blocks := make([]tensor.Block, len(parts))
		for i := 1; i < len(parts); i++ {
			if blocks[i], err = readBox(quantised.parts[i], parts[i].Box(band, quantised.shape), memory); err != nil {
				return d, rounded, err
			}
		}
		rounded.Add(quantised.scheme.Formula().Judge(x, y, blocks, [2]int(band.Start), tile, d.addGap))
	}
	return d, rounded, nil
}

// Rounded casts want to got's type if that is a narrower float, and otherwise returns it unchanged.
// A quantised got does not count as one, since its rounding depends on its scales.
func Rounded(want, got Value) Value {
	if _, quantised := got.(*decoded); quantised || !want.DType().IsFloat() || got.DType().Size() == 1 || got.DType().Holds(want.DType()) {
		return want
	}
	return Cast(want, got.DType())
}

func (d *Difference) addGap(row, col int, gap float32) {
	if d.Count++; d.Count == 1 {
		d.First = []int{row, col}
	}
	if !vector.Finite(gap) {
		gap = float32(math.Inf(1))
	}
	d.MaxAbs = max(d.MaxAbs, float64(gap))
}
