package recording

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// Table is a row-major matrix on the host.
type Table struct {
	Values []float32
	Cols   int
}

// Rows counts the rows.
func (t Table) Rows() int { return len(t.Values) / max(t.Cols, 1) }

// Row returns a row, which shares its memory.
func (t Table) Row(i int) []float32 { return t.Values[i*t.Cols:][:t.Cols] }

func (t Table) block() tensor.Block {
	return kernels.FloatBlock(t.Values, tensor.Shape{t.Rows(), t.Cols})
}

// TableOf reads numbers of any type, with a row for each index of all axes but the last.
func TableOf(block tensor.Block) (Table, error) {
	if len(block.Shape) == 0 || block.Shape.Elements() == 0 {
		return Table{}, fmt.Errorf("shape %v; want a row for each token", block.Shape)
	}
	t := Table{Cols: block.Shape[len(block.Shape)-1]}
	switch {
	case block.DType.IsFloat():
		t.Values = kernels.Floats(block)
	case block.DType == tensor.I64:
		for word := range slices.Chunk(block.Data, 8) {
			t.Values = append(t.Values, float32(int64(binary.LittleEndian.Uint64(word))))
		}
	case block.DType == tensor.I32:
		for word := range slices.Chunk(block.Data, 4) {
			t.Values = append(t.Values, float32(int32(binary.LittleEndian.Uint32(word))))
		}
	default:
		return Table{}, fmt.Errorf("dtype %v; want a float type, I32 or I64", block.DType)
	}
	return t, nil
}

// Integers turns indices held as floats into ints. What is no index becomes -1.
func Integers(values []float32) []int {
	ints := make([]int, len(values))
	for i, v := range values {
		ints[i] = -1
		if v >= 0 && v <= math.MaxInt32 {
			ints[i] = int(v)
		}
	}
	return ints
}

// Floats is the inverse of Integers.
func Floats(ints []int) []float32 {
	values := make([]float32, len(ints))
	for i, n := range ints {
		values[i] = float32(n)
	}
	return values
}
