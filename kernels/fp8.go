package kernels

import (
	"cmp"
	"fmt"
	"math"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/tensor"
)

// DecodeFP8 writes bf16(float32(code) * scale) for each F8_E4M3 code to dst, in dst's dtype.
//
// scales holds one float for each tile of block[0] by block[1] codes; tiles at the edges may be
// partial. The first code lies at origin within the tile of the first scale. A finite product
// that would become infinite is an error.
func DecodeFP8(dst, codes, scales tensor.Block, block, origin [2]int) error {
	to, dstErr := decodedMatrix(dst)
	from, codesErr := matrixOf("FP8 codes", codes, tensor.F8E4M3)
	grid, gridErr := newScaleGrid(scales, from, block, origin)
	if err := cmp.Or(dstErr, codesErr, gridErr); err != nil {
		return err
	}
	if !dst.Shape.Equal(codes.Shape) {
		return fmt.Errorf("cannot decode FP8 codes of shape %s to shape %s", list(codes.Shape), list(dst.Shape))
	}
	if from.rows > 1 && from.pitch < from.step {
		to, from, grid = to.transposed(), from.transposed(), grid.transposed()
	}
	if to.dtype == tensor.BF16 && to.dense() && from.dense() {
		return grid.decode(to, from, tile{0, 0, to.rows, to.cols})
	}
	return grid.decodeStaged(to, from)
}

// decodedMatrix checks the destination of a decoder.
func decodedMatrix(dst tensor.Block) (matrix, error) {
	m, err := matrixOf("destination", dst, anyFloat)
	if err != nil {
		return matrix{}, err
	}
	return m, checkCast(dst.DType, tensor.BF16)
}

// scaleGrid finds the scale of each element of a matrix of codes.
type scaleGrid struct {
	scales        matrix
	block, origin [2]int
}

func newScaleGrid(scales tensor.Block, codes matrix, block, origin [2]int) (scaleGrid, error) {
	m, err := matrixOf("FP8 scales", scales, anyFloat)
	if err != nil {
		return scaleGrid{}, err
	}
	if m.dtype == tensor.F64 {
		return scaleGrid{}, fmt.Errorf("FP8 scales: dtype %v, want at most 32 bits", m.dtype)
	}
	var want [2]int
	for axis, n := range [2]int{codes.rows, codes.cols} {
		if origin[axis] < 0 || origin[axis] >= block[axis] || block[axis] > math.MaxInt32 {
			return scaleGrid{}, fmt.Errorf("FP8 block %v with origin %v: want positive 32-bit sizes and an origin inside", block, origin)
		}
		want[axis] = arith.CeilDiv(origin[axis]+n, block[axis])
	}
	if codes.rows > 0 && codes.cols > 0 && want != [2]int{m.rows, m.cols} {
		return scaleGrid{}, fmt.Errorf("FP8 scales: shape [%d %d], want %v for [%d %d] codes in blocks of %v",
			m.rows, m.cols, want, codes.rows, codes.cols, block)
	}
	return scaleGrid{m, block, origin}, nil
}

func (g scaleGrid) transposed() scaleGrid {
	return scaleGrid{g.scales.transposed(), [2]int{g.block[1], g.block[0]}, [2]int{g.origin[1], g.origin[0]}}
}

// cell returns the bytes of one element's scale.
func (g scaleGrid) cell(row, col int) []byte {
	row, col = (row+g.origin[0])/g.block[0], (col+g.origin[1])/g.block[1]
	return g.scales.data[row*g.scales.pitch+col*g.scales.step:][:g.scales.dtype.Size()]
}

// run returns how many elements from index on share a scale along an axis.
func (g scaleGrid) run(axis, index int) int {
	return g.block[axis] - (index+g.origin[axis])%g.block[axis]
}

// decode fills dense BF16 from dense codes, which are the part at of the grid's codes.
func (g scaleGrid) decode(dst, codes matrix, at tile) error {
	// Few rows at a time keep both sides in streams that the hardware prefetches.
	const streams = 16
	var t tile
	for t.row = 0; t.row < at.rows; t.row += t.rows {
		t.rows = min(at.rows-t.row, g.run(0, at.row+t.row), streams)
		for t.col = 0; t.col < at.cols; t.col += t.cols {
			t.cols = min(at.cols-t.col, g.run(1, at.col+t.col))
			var scale [1]float32
			widen(scale[:], g.cell(at.row+t.row, at.col+t.col), g.scales.dtype)
			if err := scaleFP8(dst.part(t), codes.part(t), scale[0]); err != nil {
				return err
			}
		}
	}
	return nil
}

// decodeStaged serves other dtypes and strides through scratch tiles.
func (g scaleGrid) decodeStaged(dst, codes matrix) error {
	var gathered [decodeRows * decodeCols]byte
	var decoded [decodeRows * decodeCols * 2]byte
	for t := range dst.tiles(decodeRows, decodeCols) {
		to, from := packed(decoded[:], tensor.BF16, t.rows, t.cols), codes.part(t)
		if !codes.dense() {
			from = packed(gathered[:], codes.dtype, t.rows, t.cols)
			move(from, codes.part(t))
		}
		if err := g.decode(to, from, t); err != nil {
			return err
		}
		if err := copyMatrix(dst.part(t), to); err != nil {
			return err
		}
	}
	return nil
}

// The tiles in which decoders serve a destination that is not dense BF16.
const decodeRows, decodeCols = 64, 128

// scaleFP8 fills dense BF16 from dense codes that share a scale.
func scaleFP8(dst, codes matrix, scale float32) error {
	done := scaleFP8Vector(dst, codes, scale)
	if done == dst.cols {
		return nil
	}
	dst, codes = dst.from(done), codes.from(done)
	for r := range dst.rows {
		halves := as[uint16](dst.row(r))
		for c, q := range codes.row(r) {
			halves[c] = toBF16(e4m3Values[q] * scale)
			if halves[c]&0x7fff == 0x7f80 && finite(scale) {
				return overflow(float64(e4m3Values[q])*float64(scale), tensor.BF16)
			}
		}
	}
	return nil
}
