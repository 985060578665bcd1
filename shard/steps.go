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
		if want.DType().IsFloat() && got.DType().Size() > 1 && !got.DType().Holds(want.DType()) {
			want = Cast(want, got.DType())
		}
		d, err = Compare(want, got, box)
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
		grid, scales := quantised.scheme.Steps(blocks)
		for r := range band.Size[0] {
			row, wants, gots := band.Start[0]+r, vector.As[float32](x.Data)[r*band.Size[1]:][:band.Size[1]], vector.As[float32](y.Data)[r*band.Size[1]:][:band.Size[1]]
			d.addBeyondSteps(wants, gots, [2]int{row, band.Start[1]}, grid, scales[(row/tile[0]-band.Start[0]/tile[0])*blocks[1].Shape[1]:], tile)
			gap, norm := vector.Distance(wants, gots)
			rounded.Add(schemes.Error{Gap: gap, Norm: norm})
		}
	}
	return d, rounded, nil
}

// addBeyondSteps judges a run of a row that begins at an index. Each scale serves a tile. Where the run
// holds all of a tile, a scale that is too large for it excuses no more than an honest one.
func (d *Difference) addBeyondSteps(want, got []float32, at [2]int, grid schemes.Grid, scales []float32, tile [2]int) {
	group := tile[1]
	abs := func(v float32) float32 { return math.Float32frombits(math.Float32bits(v) &^ (1 << 31)) }
	for start, g := 0, 0; start < len(want); g++ {
		end, scale := min(len(want), start+group-(at[1]+start)%group), abs(scales[g])
		if tile[0] == 1 && end-start == group {
			var largest [1]float32
			vector.Largest(largest[:], want[start:end], group)
			scale = min(scale, grid.Coarsest(largest[0]))
		}
		for i := start; i < end; i++ {
			gap := abs(want[i] - got[i])
			if gap == 0 || gap <= scale*grid.Allowance(abs(want[i])/scale) {
				continue
			}
			if d.Count++; d.Count == 1 {
				d.First = []int{at[0], at[1] + i}
			}
			if !vector.Finite(gap) {
				gap = float32(math.Inf(1))
			}
			d.MaxAbs = max(d.MaxAbs, float64(gap))
		}
		start = end
	}
}
