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

// encoder divides each tile by a scale that depends on its greatest magnitude, and packs the quotients.
type encoder struct {
	// A size of 0 in tile is the whole axis.
	tile  [2]int
	scale func(largest float32) float32
	// divisor, if set, turns the stored scales into divisors. It also gets them as they were before rounding.
	divisor func(stored, wanted []float32)
	vector.Division
	pack func(codes []byte, quotients []float32)
}

func errNotFinite(magnitude float32) error {
	return fmt.Errorf("a value of magnitude %v cannot be quantised", magnitude)
}

func (e encoder) encode(codes, scales, src tensor.Block) error {
	w := workspaces.Get().(*workspace)
	defer workspaces.Put(w)
	tile := Part{Tile: e.tile}.TileOf(src.Shape)
	if rows := joinable(tile, codes, scales, src); rows > 1 {
		codes, scales, src = joinRows(codes, rows), joinRows(scales, rows), joinRows(src, rows)
	}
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
			e.pack(rowOf(codes, row), values)
		}
	}
	return nil
}

// joinable returns how many short rows can be taken as one, which spares calls and still fits the first-level cache.
func joinable(tile [2]int, codes, scales, src tensor.Block) int {
	const longest = 4096
	if tile[0] != 1 || src.Shape[1]%tile[1] != 0 || !codes.Contiguous() || !scales.Contiguous() || !src.Contiguous() {
		return 1
	}
	rows := max(1, longest/max(1, src.Shape[1]))
	for src.Shape[0]%rows != 0 {
		rows--
	}
	return rows
}

func joinRows(b tensor.Block, rows int) tensor.Block {
	return tensor.BlockOf(b.Data, b.DType, tensor.Shape{b.Shape[0] / rows, b.Shape[1] * rows})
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
		vector.PackE4M3(dst, scales)
		for i := range scales {
			scales[i] = vector.E4M3[dst[i]]
		}
	default:
		shape := tensor.Shape{len(scales)}
		return cmp.Or(kernels.Copy(tensor.BlockOf(dst, dtype, shape), kernels.FloatBlock(scales, shape)), widen(scales, dst, dtype))
	}
	return nil
}

// Largest returns the greatest magnitude in a block with dense rows. NaN and infinity are errors.
func Largest(b tensor.Block) (float32, error) {
	w := workspaces.Get().(*workspace)
	defer workspaces.Put(w)
	values, largest := resize(&w.values, b.Shape[1]), make([]float32, 1)
	for row := range b.Shape[0] {
		if err := widen(values, rowOf(b, row), b.DType); err != nil {
			return 0, err
		}
		vector.Largest(largest, values, len(values))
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
