package region

import (
	"math"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// Device is a kernels.Device that computes regions from stored bytes. n such bytes go up as one U8 matrix [n, 1],
// so its NewWeights takes that type too. It must let their Memory be used as weights of any type and shape that fit.
type Device interface {
	kernels.Device
	// FreeMemory returns how many bytes of its own memory are unused, or 0 if it uses the host's.
	FreeMemory() int64
	// Unpack sets parts of w, whose type holds their values. Codes that cannot be decoded give NaN or infinity.
	Unpack(w kernels.Weights, parts []Placed)
	// Match compares pairs of operands, and adds to their rows of results, which has ResultCols columns.
	Match(results kernels.Matrix, pairs []Pair)
}

// The columns of Match's results.
const (
	// Doubt stays 0 only if the operands are equal bit for bit, or as near as Pair.Rounded asks. A device
	// may also doubt values that are not finite.
	Doubt = iota
	// Gap and Norm sum the squares of got - want and of want, where Pair.Rounded is set.
	Gap
	Norm
	ResultCols
)

// Operand is a Region whose views are on a device.
type Operand struct {
	Rows, Cols int
	Parts      []Part
	Form
}

// Part is a strided matrix in bytes on a device.
type Part struct {
	Bytes          *kernels.Weights
	Offset         int // in bytes, and a multiple of an element's size
	DType          tensor.DType
	Shape, Strides [2]int
}

// Placed is an operand and where it begins in a stack of weights, whose rows are counted through the whole stack.
type Placed struct {
	Operand
	Row, Col int
}

// Pair is two operands of one shape.
type Pair struct {
	Want, Got Operand
	// Rounded allows Got, which has a Scheme, to be one rounding step from Want.
	Rounded bool
	// Result is a row of the results. Pairs may share one.
	Result int
}

// DType returns the type of the operand's values.
func (o Operand) DType() tensor.DType {
	switch {
	case o.Cast != 0:
		return o.Cast
	case o.Scheme != nil:
		return tensor.BF16
	}
	return o.Parts[0].DType
}

// Transposed reports whether the operand is stored column by column.
func (o Operand) Transposed() bool {
	first := o.Parts[0]
	return first.Shape[0] > 1 && first.Shape[1] > 1 && first.Strides[0] < first.Strides[1]
}

// ScaleTile returns the rows and columns that share a scale, and where in such a tile the operand begins.
func (o Operand) ScaleTile() (tile, at [2]int) {
	own := o.Scheme.Parts()[1]
	tile = own.TileOf(tensor.Shape{math.MaxInt32, o.Cols})
	for axis, size := range own.Tile {
		if size > 0 {
			at[axis] = o.At[axis] % size
		}
	}
	return tile, at
}
