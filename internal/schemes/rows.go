package schemes

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// This file walks the rows of a block for the schemes, so that each states only its arithmetic.

// workspace holds buffers between calls.
type workspace struct {
	values, scales, divisors []float32
	staged                   []byte
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

func resize[T any](buffer *[]T, n int) []T {
	*buffer = slices.Grow((*buffer)[:0], n)[:n]
	return *buffer
}

// rowOf returns the bytes of a dense row.
func rowOf(b tensor.Block, row int) []byte {
	return b.Data[row*b.Strides[0]*b.DType.Size():][:b.Shape[1]*b.DType.Size()]
}

func dense(b tensor.Block) bool { return b.Strides[1] == 1 || b.Shape[1] <= 1 }

// asBF16Run returns the elements of a contiguous block of BF16, and nil for any other.
func asBF16Run(b tensor.Block) []uint16 {
	if b.DType != tensor.BF16 || !b.Contiguous() {
		return nil
	}
	return vector.As[uint16](b.Bytes())
}

// first returns a block's first float.
func first(b tensor.Block) float32 {
	return kernels.Floats(tensor.BlockOf(b.Data, b.DType, tensor.Shape{1}))[0]
}

// asFloat reads bytes as powers of two.
func asFloat(scales tensor.Block) tensor.Block {
	if scales.DType == tensor.U8 {
		scales.DType = tensor.F8E8M0
	}
	return scales
}

func widen(values []float32, data []byte, dtype tensor.DType) error {
	shape, strides := tensor.Shape{len(values)}, []int{1}
	return kernels.Copy(tensor.Block{Data: vector.As[byte](values), DType: tensor.F32, Shape: shape, Strides: strides},
		tensor.Block{Data: data, DType: dtype, Shape: shape, Strides: strides})
}

// decodeRows has decode fill each row of dst as BF16, from its codes and its scales, which decode may change.
func decodeRows(dst tensor.Block, parts []tensor.Block, decode func(row int, dst []uint16, codes []byte, scales []float32) error) error {
	if dst.Shape.Elements() == 0 {
		return nil
	}
	w := workspaces.Get().(*workspace)
	defer workspaces.Put(w)
	codes, scales, groups := parts[0], resize(&w.scales, parts[1].Shape.Elements()), parts[1].Shape[1]
	if err := kernels.Copy(kernels.FloatBlock(scales, parts[1].Shape), asFloat(parts[1])); err != nil {
		return err
	}
	if !dense(codes) {
		codes = tensor.NewBlock(codes.DType, codes.Shape)
		if err := kernels.Copy(codes, parts[0]); err != nil {
			return err
		}
	}
	to, direct := dst, dst.DType == tensor.BF16 && dense(dst)
	if !direct {
		to = tensor.BlockOf(resize(&w.staged, 2*dst.Shape.Elements()), tensor.BF16, dst.Shape)
	}
	for row := range dst.Shape[0] {
		if err := decode(row, vector.As[uint16](rowOf(to, row)), rowOf(codes, row), scales[row*groups:][:groups]); err != nil {
			return err
		}
	}
	if direct {
		return nil
	}
	return kernels.Copy(dst, to)
}

func expandNibbles(values *vector.Nibbles, dst []uint16, codes []byte, zeros, scales []float32, group int) error {
	const safe = 0x1p123 // 16 times this is finite
	var largest [1]float32
	if vector.Largest(largest[:], scales, len(scales)); !(largest[0] <= safe) {
		return fmt.Errorf("a scale of magnitude %v gives no finite weights", largest[0])
	}
	values.Expand(dst, codes, zeros, scales, group)
	return nil
}

// Largest returns the greatest magnitude in a block with dense rows. NaN and infinity are errors.
func Largest(b tensor.Block) (float32, error) {
	largest, run := make([]float32, 1), asBF16Run(b)
	if !(vector.Rows{Weights: run, Cols: len(run), Group: len(run)}).Largest(largest) {
		w := workspaces.Get().(*workspace)
		defer workspaces.Put(w)
		values := resize(&w.values, b.Shape[1])
		for row := range b.Shape[0] {
			if err := widen(values, rowOf(b, row), b.DType); err != nil {
				return 0, err
			}
			vector.Largest(largest, values, len(values))
		}
	}
	if !vector.Finite(largest[0]) {
		return 0, errNotFinite(largest[0])
	}
	return largest[0], nil
}

// Error is the squared L2 norms of what rounding changed and of the weights.
type Error struct{ Gap, Norm float64 }

// Add extends e by more weights.
func (e *Error) Add(other Error) { e.Gap, e.Norm = e.Gap+other.Gap, e.Norm+other.Norm }

// Relative returns the relative L2 error.
func (e Error) Relative() float64 { return math.Sqrt(e.Gap / cmp.Or(e.Norm, 1)) }

// Distance compares two blocks of one shape with dense rows.
func Distance(want, got tensor.Block) (total Error, err error) {
	w := workspaces.Get().(*workspace)
	defer workspaces.Put(w)
	a, b := resize(&w.values, want.Shape[1]), resize(&w.divisors, want.Shape[1])
	for row := 0; row < want.Shape[0] && err == nil; row++ {
		var own Error
		if want.DType == tensor.BF16 && got.DType == tensor.BF16 {
			own.Gap, own.Norm = vector.Distance(vector.As[uint16](rowOf(want, row)), vector.As[uint16](rowOf(got, row)))
		} else {
			err = cmp.Or(widen(a, rowOf(want, row), want.DType), widen(b, rowOf(got, row), got.DType))
			own.Gap, own.Norm = vector.Distance(a, b)
		}
		total.Add(own)
	}
	return total, err
}
