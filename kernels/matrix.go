package kernels

import (
	"fmt"
	"iter"
	"math/bits"
	"unsafe"

	"github.com/moeckpt/moeckpt/tensor"
)

// matrix is a 2-D block without slices for its geometry, so that cutting it allocates nothing.
// Its elements are known to lie inside data.
type matrix struct {
	data       []byte
	dtype      tensor.DType
	rows, cols int
	pitch      int // bytes from one row to the next
	step       int // bytes from one column to the next
}

// checkBlock makes sure that a block's elements lie inside its memory, which the kernels then
// reach without bounds checks.
func checkBlock(role string, b tensor.Block) error {
	if b.DType == 0 || b.DType > tensor.I64 {
		return fmt.Errorf("%s has no dtype", role)
	}
	if len(b.Strides) != len(b.Shape) {
		return fmt.Errorf("%s has %d axes but %d strides", role, len(b.Shape), len(b.Strides))
	}
	room, fits := len(b.Data)/b.DType.Size()-1, true
	for axis, n := range b.Shape {
		if n == 0 {
			return nil
		}
		high, reach := bits.Mul64(uint64(n-1), uint64(b.Strides[axis]))
		fits = fits && n > 0 && room >= 0 && high == 0 && reach <= uint64(room)
		room -= int(reach)
	}
	if !fits || room < 0 {
		return fmt.Errorf("%s: %v %s with strides %s does not fit in %d bytes",
			role, b.DType, list(b.Shape), list(b.Strides), len(b.Data))
	}
	return nil
}

// list formats a copy, so that the caller's slice can stay on the stack.
func list(values []int) string { return fmt.Sprint(append([]int(nil), values...)) }

// matrixOf checks a 2-D block and its dtype, which may be given as anyFloat.
func matrixOf(role string, b tensor.Block, dtype tensor.DType) (matrix, error) {
	if err := checkBlock(role, b); err != nil {
		return matrix{}, err
	}
	switch {
	case len(b.Shape) != 2:
		return matrix{}, fmt.Errorf("%s: shape %s, want 2 axes", role, list(b.Shape))
	case dtype == anyFloat && !b.DType.IsFloat():
		return matrix{}, fmt.Errorf("%s: dtype %v, want a float", role, b.DType)
	case dtype != anyFloat && b.DType != dtype:
		return matrix{}, fmt.Errorf("%s: dtype %v, want %v", role, b.DType, dtype)
	}
	size := b.DType.Size()
	return matrix{b.Data, b.DType, b.Shape[0], b.Shape[1], b.Strides[0] * size, b.Strides[1] * size}, nil
}

const anyFloat tensor.DType = 0

// packed lays a contiguous matrix over the start of data.
func packed(data []byte, dtype tensor.DType, rows, cols int) matrix {
	size := dtype.Size()
	return matrix{data[:rows*cols*size], dtype, rows, cols, cols * size, size}
}

// dense reports whether the elements of a row are adjacent.
func (m matrix) dense() bool { return m.step == m.dtype.Size() }

// row returns the bytes of one row of a dense matrix.
func (m matrix) row(r int) []byte { return m.data[r*m.pitch:][:m.cols*m.step] }

func (m matrix) transposed() matrix {
	return matrix{m.data, m.dtype, m.cols, m.rows, m.step, m.pitch}
}

// tile is a rectangle of a matrix.
type tile struct{ row, col, rows, cols int }

// part returns a tile of the matrix, which must not be empty.
func (m matrix) part(t tile) matrix {
	return matrix{m.data[t.row*m.pitch+t.col*m.step:], m.dtype, t.rows, t.cols, m.pitch, m.step}
}

// from returns the columns from col on.
func (m matrix) from(col int) matrix { return m.part(tile{0, col, m.rows, m.cols - col}) }

// tiles covers the matrix in row-major order; those at the edges are smaller.
func (m matrix) tiles(rows, cols int) iter.Seq[tile] {
	return func(yield func(tile) bool) {
		for r := 0; r < m.rows; r += rows {
			for c := 0; c < m.cols; c += cols {
				if !yield(tile{r, c, min(rows, m.rows-r), min(cols, m.cols-c)}) {
					return
				}
			}
		}
	}
}

// strips covers the matrix with tiles of at most n elements, as wide as they can be.
func (m matrix) strips(n int) iter.Seq[tile] {
	cols := max(1, min(m.cols, n))
	return m.tiles(n/cols, cols)
}

// as reads the same memory as elements of another type. The supported processors are
// little-endian and load from any address.
func as[To, From any](values []From) []To {
	var to To
	var from From
	n := uintptr(len(values)) * unsafe.Sizeof(from) / unsafe.Sizeof(to)
	if n == 0 {
		return nil
	}
	return unsafe.Slice((*To)(unsafe.Pointer(&values[0])), n)
}
