package kernels

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

// eachImplementation runs a test on the portable code and, where there is one, the vector code.
func eachImplementation(t *testing.T, test func(t *testing.T)) {
	t.Run("portable", func(t *testing.T) { portably(func() { test(t) }) })
	if useAVX2 {
		t.Run("avx2", test)
	}
}

func portably(do func()) {
	defer func(was bool) { useAVX2 = was }(useAVX2)
	useAVX2 = false
	do()
}

func seeded() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// layout is a float format by its definition. The reference conversions built on it use float64
// arithmetic and share no code with the kernels.
type layout struct{ exponent, fraction int }

var layouts = map[tensor.DType]layout{
	tensor.BF16: {8, 7}, tensor.F16: {5, 10}, tensor.F32: {8, 23}, tensor.F64: {11, 52},
	tensor.F8E4M3: {4, 3}, tensor.F8E5M2: {5, 2}, tensor.F8E8M0: {8, 0},
}

func (l layout) bias() int { return 1<<(l.exponent-1) - 1 }

// valueOf returns the number that a bit pattern stands for.
func valueOf(dtype tensor.DType, bits uint64) float64 {
	l := layouts[dtype]
	top := 1<<l.exponent - 1
	fraction, exponent := bits&(1<<l.fraction-1), int(bits>>l.fraction)&top
	sign := 1 - 2*float64(bits>>(l.exponent+l.fraction))
	switch {
	case dtype == tensor.F8E8M0 && exponent == top, dtype == tensor.F8E4M3 && bits&0x7f == 0x7f:
		return math.NaN()
	case exponent == top && dtype != tensor.F8E4M3 && fraction != 0:
		return math.NaN()
	case exponent == top && dtype != tensor.F8E4M3:
		return sign * math.Inf(1)
	case exponent == 0 && dtype != tensor.F8E8M0:
		return sign * math.Ldexp(float64(fraction), 1-l.bias()-l.fraction)
	}
	return sign * math.Ldexp(float64(fraction+1<<l.fraction), exponent-l.bias()-l.fraction)
}

// nearest rounds v to the precision of dtype. Past its range, E4M3 saturates and the others overflow.
func nearest(dtype tensor.DType, v float64) float64 {
	l := layouts[dtype]
	_, exponent := math.Frexp(v)
	lastPlace := max(exponent-1, 1-l.bias()) - l.fraction
	v = math.Ldexp(math.RoundToEven(math.Ldexp(v, -lastPlace)), lastPlace)
	if dtype == tensor.F8E4M3 {
		return max(-448, min(v, 448))
	}
	if math.Abs(v) >= math.Ldexp(2, l.bias()) {
		return v * math.Inf(1)
	}
	return v
}

// sameValue tells the zeros apart and takes all NaNs for one.
func sameValue(a, b float64) bool {
	return math.Float64bits(a) == math.Float64bits(b) || math.IsNaN(a) && math.IsNaN(b)
}

// element returns the bytes of the element at a row-major position.
func element(b tensor.Block, position int) []byte {
	offset := 0
	for axis, n := range slices.Backward(b.Shape) {
		offset += position % n * b.Strides[axis]
		position /= n
	}
	return b.Data[offset*b.DType.Size():][:b.DType.Size()]
}

func valueAt(b tensor.Block, position int) float64 {
	var bits [8]byte
	copy(bits[:], element(b, position))
	return valueOf(b.DType, binary.LittleEndian.Uint64(bits[:]))
}

// blockOf returns a contiguous block of bit patterns.
func blockOf(dtype tensor.DType, patterns []uint64, shape ...int) tensor.Block {
	var data []byte
	for _, bits := range patterns {
		data = binary.LittleEndian.AppendUint64(data, bits)[:len(data)+dtype.Size()]
	}
	return tensor.BlockOf(data, dtype, shape)
}

// scattered returns a block of random bytes at an odd address or an even one. Its axes lie in any
// order, with or without gaps, and its memory ends with its last element.
func scattered(r *rand.Rand, dtype tensor.DType, shape ...int) tensor.Block {
	strides, stride := make([]int, len(shape)), pick(r, 1, 1, 1, 2, 2, 3)
	for _, axis := range r.Perm(len(shape)) {
		strides[axis] = stride
		stride = stride*shape[axis] + pick(r, 0, 0, 1, 8)
	}
	misalign := r.IntN(2)
	data := make([]byte, misalign+tensor.Shape(shape).Span(strides)*dtype.Size())
	for i := range data {
		data[i] = byte(r.Uint32())
	}
	return tensor.Block{Data: data[misalign:], DType: dtype, Shape: shape, Strides: strides}
}

// tame clears the high exponent bits that would let a float overflow any cast.
func tame(b tensor.Block) tensor.Block {
	for i := range b.Shape.Elements() {
		element(b, i)[b.DType.Size()-1] &^= 0x40
	}
	return b
}

// checkWrites runs write, and checks that it gives dst the wanted values and spares its gaps.
func checkWrites(t *testing.T, dst tensor.Block, write func() error, want func(position int) float64) {
	t.Helper()
	expected := dst
	expected.Data = slices.Clone(dst.Data)
	must.OK(t, write())
	for i := range dst.Shape.Elements() {
		if got := valueAt(dst, i); !sameValue(got, want(i)) {
			t.Fatalf("%v %v, strides %v: element %d is %v, want %v", dst.DType, dst.Shape, dst.Strides, i, got, want(i))
		}
		copy(element(expected, i), element(dst, i))
	}
	if !bytes.Equal(dst.Data, expected.Data) {
		t.Fatalf("%v %v, strides %v: a gap was written", dst.DType, dst.Shape, dst.Strides)
	}
}
