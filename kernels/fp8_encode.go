package kernels

import (
	"cmp"
	"fmt"
	"math"

	"github.com/moeckpt/moeckpt/tensor"
)

// EncodeFP8 quantises src as DeepSeek does. Each tile of block[0] by block[1] values, partial at
// the edges, gets the F32 scale max|value| / 448, or 1 if that is zero; each F8_E4M3 code is
// value / scale, rounded to nearest even. NaN and infinity are errors.
//
// If codes.Data is nil, only the scales are written.
func EncodeFP8(codes, scales, src tensor.Block, block [2]int) error {
	from, srcErr := matrixOf("source", src, anyFloat)
	grid, gridErr := newScaleGrid(scales, from, block, [2]int{})
	if err := cmp.Or(srcErr, gridErr); err != nil {
		return err
	}
	if scales.DType != tensor.F32 {
		return fmt.Errorf("FP8 scales: dtype %v, want F32", scales.DType)
	}
	var to matrix
	if codes.Data != nil {
		var err error
		if to, err = matrixOf("FP8 codes", codes, tensor.F8E4M3); err != nil {
			return err
		}
		if !codes.Shape.Equal(src.Shape) {
			return fmt.Errorf("cannot encode shape %s as FP8 codes of shape %s", list(src.Shape), list(codes.Shape))
		}
	}
	var scratch encoder
	for t := range from.tiles(block[0], block[1]) {
		scale, err := scratch.scale(from.part(t))
		if err == nil && codes.Data != nil {
			err = scratch.encode(to.part(t), from.part(t), scale)
		}
		if err != nil {
			return err
		}
		as[float32](grid.cell(t.row, t.col))[0] = scale
	}
	return nil
}

// encoder is the scratch space of EncodeFP8, small enough for the first-level cache.
type encoder struct {
	values [2048]float32
	codes  [2048]byte
}

// load returns a matrix that fits the scratch space as row-major float32.
func (e *encoder) load(src matrix) ([]float32, error) {
	values := e.values[:src.rows*src.cols]
	return values, copyMatrix(packed(as[byte](values), tensor.F32, src.rows, src.cols), src)
}

// scale returns the scale for one tile.
func (e *encoder) scale(src matrix) (float32, error) {
	var largest uint32
	for t := range src.strips(len(e.values)) {
		values, err := e.load(src.part(t))
		if err != nil {
			return 0, err
		}
		largest = max(largest, largestMagnitude(values))
	}
	amax := math.Float32frombits(largest)
	if !finite(amax) {
		return 0, fmt.Errorf("a value of magnitude %v cannot be quantised to FP8", amax)
	}
	return cmp.Or(amax/maxE4M3, 1), nil
}

// encode writes the codes of one tile.
func (e *encoder) encode(codes, src matrix, scale float32) error {
	for t := range src.strips(len(e.values)) {
		values, err := e.load(src.part(t))
		if err != nil {
			return err
		}
		quantise(e.codes[:], values, scale)
		move(codes.part(t), packed(e.codes[:], codes.dtype, t.rows, t.cols))
	}
	return nil
}

// largestMagnitude compares bits, by which NaN is larger than infinity.
func largestMagnitude(values []float32) uint32 {
	done, largest := largestVector(values)
	for _, bits := range as[uint32](values[done:]) {
		largest = max(largest, bits&^f32Sign)
	}
	return largest
}

func quantise(codes []byte, values []float32, scale float32) {
	for i := quantiseVector(codes, values, scale); i < len(values); i++ {
		codes[i] = toE4M3(values[i] / scale)
	}
}
