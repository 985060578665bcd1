// Package kernels owns the loops that touch every element: strided copies, transposes, casts and
// the quantised formats, and the Device interface that the forward pass is written against.
//
// Each loop exists in portable Go. On amd64, AVX2 versions are chosen at run time and give the
// same bits. In every function, what is written must not overlap what is read.
package kernels

import (
	"fmt"

	"github.com/moeckpt/moeckpt/tensor"
)

// Copy writes the elements of src to dst, which has the same shape, and touches no other byte.
//
// Elements of one dtype keep their bits. Any float is cast to BF16, F16, F32 or F64 by rounding
// to nearest even; NaN stays NaN, and a finite value that would become infinite is an error.
func Copy(dst, src tensor.Block) error {
	if err := checkCopy(dst, src); err != nil || dst.Shape.Elements() == 0 {
		return err
	}
	var room [8]axis
	axes := orderAxes(room[:0], dst, src)
	outer, rows, cols := axes[:len(axes)-2], axes[len(axes)-2], axes[len(axes)-1]
	return copyPlanes(outer,
		matrix{dst.Data, dst.DType, rows.size, cols.size, rows.dst, cols.dst},
		matrix{src.Data, src.DType, rows.size, cols.size, rows.src, cols.src})
}

// Floats returns a row-major copy of a block as float32. It panics unless the block is a
// well-formed one of floats; F64 values beyond float32's range become infinite.
func Floats(b tensor.Block) []float32 {
	values := make([]float32, b.Shape.Elements())
	dst := FloatBlock(values, b.Shape)
	if b.DType == tensor.F64 {
		dst = tensor.NewBlock(tensor.F64, b.Shape)
	}
	if err := Copy(dst, b); err != nil {
		panic("kernels.Floats: " + err.Error())
	}
	if b.DType == tensor.F64 {
		for i, v := range as[float64](dst.Data) {
			values[i] = float32(v)
		}
	}
	return values
}

// FloatBlock returns a contiguous F32 block that shares the memory of values.
func FloatBlock(values []float32, shape tensor.Shape) tensor.Block {
	return tensor.BlockOf(as[byte](values), tensor.F32, shape)
}

func checkCopy(dst, src tensor.Block) error {
	if !dst.Shape.Equal(src.Shape) {
		return fmt.Errorf("cannot copy shape %s to shape %s", list(src.Shape), list(dst.Shape))
	}
	if err := checkBlock("destination", dst); err != nil {
		return err
	}
	if err := checkBlock("source", src); err != nil {
		return err
	}
	return checkCast(dst.DType, src.DType)
}

// axis is one dimension of a copy, with its strides in bytes.
type axis struct{ size, dst, src int }

// orderAxes appends at least two axes that describe the copy. The last is the destination's
// densest; the one before it is the source's densest, if that is another.
func orderAxes(axes []axis, dst, src tensor.Block) []axis {
	dstSize, srcSize := dst.DType.Size(), src.DType.Size()
	for i, n := range dst.Shape {
		if n == 1 {
			continue
		}
		axes = append(axes, axis{n, dst.Strides[i] * dstSize, src.Strides[i] * srcSize})
		for j := len(axes) - 1; j > 0 && axes[j-1].dst < axes[j].dst; j-- {
			axes[j-1], axes[j] = axes[j], axes[j-1]
		}
	}
	switch axes = mergeAxes(axes); len(axes) {
	case 0:
		return append(axes, axis{size: 1}, axis{1, dstSize, srcSize})
	case 1:
		return append(axes[:0], axis{size: 1}, axes[0])
	}
	rows, cols := &axes[len(axes)-2], axes[len(axes)-1]
	for i, a := range axes[:len(axes)-2] {
		if a.src > 0 && a.src < cols.src && (a.src < rows.src || rows.src == 0) {
			axes[i], *rows = *rows, a
		}
	}
	return axes
}

// mergeAxes joins neighbours that step through both blocks as one axis would.
func mergeAxes(axes []axis) []axis {
	merged := axes[:0]
	for _, a := range axes {
		if n := len(merged) - 1; n >= 0 && merged[n].dst == a.size*a.dst && merged[n].src == a.size*a.src {
			merged[n] = axis{merged[n].size * a.size, a.dst, a.src}
		} else {
			merged = append(merged, a)
		}
	}
	return merged
}

// copyPlanes copies one matrix for each index of the outer axes.
func copyPlanes(outer []axis, dst, src matrix) error {
	if len(outer) == 0 {
		return copyMatrix(dst, src)
	}
	dstData, srcData := dst.data, src.data
	for i := range outer[0].size {
		dst.data, src.data = dstData[i*outer[0].dst:], srcData[i*outer[0].src:]
		if err := copyPlanes(outer[1:], dst, src); err != nil {
			return err
		}
	}
	return nil
}

// copyMatrix copies between any two matrices of one shape that are not empty.
func copyMatrix(dst, src matrix) error {
	if dst.rows > 1 && (dst.pitch < dst.step || dst.cols == 1) {
		dst, src = dst.transposed(), src.transposed()
	}
	if src.pitch > 0 && src.pitch < src.step && min(dst.rows, dst.cols) >= minTranspose {
		return transpose(dst, src)
	}
	return copyRows(dst, src)
}

// copyRows copies row by row, which suits matrices that both run along their rows.
func copyRows(dst, src matrix) error {
	switch {
	case dst.dtype == src.dtype:
		move(dst, src)
		return nil
	case dst.dense() && src.dense():
		return cast(dst, src)
	default:
		return castStrided(dst, src)
	}
}
