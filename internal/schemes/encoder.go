package schemes

import (
	"cmp"
	"fmt"
	"math"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// encoder divides each tile by a scale that depends on its greatest magnitude, and packs the quotients.
type encoder struct {
	// A size of 0 in tile is the whole axis.
	tile  [2]int
	scale func(largest float32) float32
	// divisor, if set, turns the stored scales into divisors. It also gets them as they were before rounding.
	divisor func(stored, wanted []float32)
	vector.Division
	code vector.Code
	// decodesOtherwise says that Decode does not multiply a code by exactly its divisor.
	decodesOtherwise bool
}

func errNotFinite(magnitude float32) error {
	return fmt.Errorf("a value of magnitude %v cannot be quantised", magnitude)
}

// encode does the work of Scheme.Encode.
func (e encoder) encode(codes, scales, src tensor.Block) (rounded *Error, err error) {
	w := workspaces.Get().(*workspace)
	defer workspaces.Put(w)
	tile := Part{Tile: e.tile}.TileOf(src.Shape)
	if rounded = e.inOnePass(w, codes, scales, src, tile); rounded != nil {
		return rounded, nil
	}
	return nil, e.inSteps(w, codes, scales, src, tile)
}

// inOnePass is the short cut for BF16 weights. It returns nil if it cannot be taken, and leaves errors to inSteps.
func (e encoder) inOnePass(w *workspace, codes, scales, src tensor.Block, tile [2]int) *Error {
	joinRows(math.MaxInt, tile, &codes, &scales, &src)
	weights, cols := asBF16Run(src), src.Shape[1]
	if weights == nil || e.decodesOtherwise || !codes.Contiguous() {
		return nil
	}
	var total Error
	largest, divisors := resize(&w.scales, scales.Shape[1]), resize(&w.divisors, scales.Shape[1])
	for top := 0; top < src.Shape[0]; top += tile[0] {
		rows := vector.Rows{Weights: weights[top*cols : min(top+tile[0], src.Shape[0])*cols], Cols: cols, Group: tile[1]}
		if !rows.Largest(largest) || e.choose(largest, divisors, rowOf(scales, top/tile[0]), scales.DType) != nil {
			return nil
		}
		gap, norm, ok := rows.Quantise(codes.Data[top*len(rowOf(codes, 0)):], e.code, divisors, e.Division)
		if !ok {
			return nil
		}
		total.Add(Error{gap, norm})
	}
	return &total
}

// inSteps takes a row at a time through float32, and defines the result.
func (e encoder) inSteps(w *workspace, codes, scales, src tensor.Block, tile [2]int) error {
	const firstLevelCache = 4096 // values
	joinRows(firstLevelCache, tile, &codes, &scales, &src)
	values, wanted, divisors := resize(&w.values, src.Shape[1]), resize(&w.scales, scales.Shape[1]), resize(&w.divisors, scales.Shape[1])
	for top := 0; top < src.Shape[0]; top += tile[0] {
		end := min(top+tile[0], src.Shape[0])
		clear(wanted)
		for row := end - 1; row >= top; row-- { // ends with the first row in values
			if err := widen(values, rowOf(src, row), src.DType); err != nil {
				return err
			}
			vector.Largest(wanted, values, tile[1])
		}
		if err := e.choose(wanted, divisors, rowOf(scales, top/tile[0]), scales.DType); err != nil {
			return err
		}
		for row := top; row < end; row++ {
			if row > top {
				_ = widen(values, rowOf(src, row), src.DType) // It has just succeeded.
			}
			e.Divide(values, divisors, tile[1])
			e.code.Pack(rowOf(codes, row), values)
		}
	}
	return nil
}

// joinRows takes short rows as one of at most longest values, where their tiles allow it. That spares calls.
func joinRows(longest int, tile [2]int, codes, scales, src *tensor.Block) {
	if tile[0] != 1 || src.Shape[1]%tile[1] != 0 || !codes.Contiguous() || !scales.Contiguous() || !src.Contiguous() {
		return
	}
	rows := max(1, min(src.Shape[0], longest/max(1, src.Shape[1])))
	for src.Shape[0]%rows != 0 {
		rows--
	}
	for _, b := range []*tensor.Block{codes, scales, src} {
		*b = tensor.BlockOf(b.Data, b.DType, tensor.Shape{b.Shape[0] / rows, b.Shape[1] * rows})
	}
}

// choose stores the scales of a row of tiles and gives their divisors. It spoils largest.
func (e encoder) choose(largest, divisors []float32, stored []byte, dtype tensor.DType) error {
	wanted := largest
	for i, magnitude := range largest {
		if !vector.Finite(magnitude) {
			return errNotFinite(magnitude)
		}
		wanted[i] = e.scale(magnitude)
	}
	copy(divisors, wanted)
	if err := storeScales(stored, dtype, divisors); err != nil {
		return err
	}
	if e.divisor != nil {
		e.divisor(divisors, wanted)
	}
	for i, divisor := range divisors {
		if divisor == 0 { // A scale that underflowed gives zeros whatever the codes.
			divisors[i] = 1
		}
	}
	return nil
}

// storeScales writes scales in a type, and leaves them as they will be read. Those stored as bytes are powers of two.
func storeScales(dst []byte, dtype tensor.DType, scales []float32) error {
	switch dtype {
	case tensor.U8, tensor.F8E8M0:
		for i, scale := range scales {
			dst[i] = byte(math.Float32bits(scale) >> 23)
		}
	case tensor.F8E4M3:
		vector.CodeE4M3.Pack(dst, scales)
		for i := range scales {
			scales[i] = vector.E4M3[dst[i]]
		}
	default:
		shape := tensor.Shape{len(scales)}
		return cmp.Or(kernels.Copy(tensor.BlockOf(dst, dtype, shape), kernels.FloatBlock(scales, shape)), widen(scales, dst, dtype))
	}
	return nil
}
