package kernels

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

// randomShape has up to five axes, of which two may be long enough for tiles and vectors.
func randomShape(r *rand.Rand) []int {
	shape := make([]int, pick(r, 0, 1, 2, 2, 2, 2, 3, 3, 5))
	for n, axis := range r.Perm(len(shape)) {
		if shape[axis] = pick(r, 1, 2, 2, 3); n < 2 && r.IntN(8) > 0 {
			shape[axis] = pick(r, 0, 7, 8, 16, 17, 32, 33, 64, 75, 300/len(shape)+r.IntN(8))
		}
	}
	return shape
}

func TestCopyKeepsBitsAndSparesGaps(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		r := seeded()
		for range 1000 {
			dtype, shape := pick(r, tensor.U8, tensor.BF16, tensor.F16, tensor.F32, tensor.I64), randomShape(r)
			dst, src := scattered(r, dtype, shape...), scattered(r, dtype, shape...)
			if len(shape) > 0 && r.IntN(8) == 0 {
				src.Strides[r.IntN(len(shape))] = 0
			}
			want := dst
			want.Data = slices.Clone(dst.Data)
			for i := range src.Shape.Elements() {
				copy(element(want, i), element(src, i))
			}
			must.OK(t, Copy(dst, src))
			if !bytes.Equal(dst.Data, want.Data) {
				t.Fatalf("%v %v from strides %v to %v: wrong bytes", dtype, shape, src.Strides, dst.Strides)
			}
		}
	})
}

func TestCopyCastsBetweenAnyStrides(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		r := seeded()
		for range 400 {
			shape := randomShape(r)
			dst := scattered(r, pick(r, castTargets...), shape...)
			src := tame(scattered(r, pick(r, tensor.BF16, tensor.F16, tensor.F32, tensor.F64, tensor.F8E4M3), shape...))
			checkWrites(t, dst, func() error { return Copy(dst, src) },
				func(i int) float64 { return nearest(dst.DType, valueAt(src, i)) })
		}
	})
}

func TestCopyReversesManyAxes(t *testing.T) {
	shape := slices.Repeat(tensor.Shape{2}, 11)
	dst, src := tensor.NewBlock(tensor.F32, shape), tame(scattered(seeded(), tensor.F32, shape...))
	checkWrites(t, dst, func() error { return Copy(dst, src) }, func(i int) float64 { return valueAt(src, i) })
}

func TestCopyRefusesBadBlocks(t *testing.T) {
	good := tensor.NewBlock(tensor.F32, tensor.Shape{2, 3})
	with := func(dtype tensor.DType, strides ...int) tensor.Block {
		return tensor.Block{Data: make([]byte, 24), DType: dtype, Shape: good.Shape, Strides: strides}
	}
	for want, bad := range map[string]tensor.Block{
		"shape [3 2]":                   tensor.NewBlock(tensor.F32, tensor.Shape{3, 2}),
		"I32":                           with(tensor.I32, 3, 1),
		"has no dtype":                  with(0, 3, 1),
		"2 axes but 1 strides":          with(tensor.F32, 1),
		"[4 1] does not fit in 24":      with(tensor.F32, 4, 1),
		"[3 -1] does not fit":           with(tensor.F32, 3, -1),
		"775807] does not fit":          with(tensor.F32, 3, math.MaxInt),
		"[0 0] does not fit in 0 bytes": {DType: tensor.F32, Shape: good.Shape, Strides: []int{0, 0}},
	} {
		must.Fail(t, Copy(good, bad), want)
		must.Fail(t, Copy(bad, good), want)
	}
	must.Fail(t, Copy(with(tensor.F8E4M3, 3, 1), good), "cannot cast F32 to F8_E4M3")
}

func TestKernelsDoNotAllocate(t *testing.T) {
	for _, w := range workloads() {
		if allocations := testing.AllocsPerRun(1, func() { must.OK(t, w.run()) }); allocations > 0 {
			t.Errorf("%s: %v allocations", w.name, allocations)
		}
	}
}

func TestFloats(t *testing.T) {
	values := []float32{1, 2, 3, 4, 5, 6}
	block := FloatBlock(values, tensor.Shape{3, 2})
	block.Strides = []int{1, 3}
	values[5] = -6
	if got, want := Floats(block), []float32{1, 4, 2, 5, 3, -6}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	doubles := blockOf(tensor.F64, []uint64{math.Float64bits(0.1), math.Float64bits(-1e300)}, 2)
	if got, want := Floats(doubles), []float32{0.1, float32(math.Inf(-1))}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if got := Floats(FloatBlock(nil, tensor.Shape{0, 4})); len(got) != 0 {
		t.Errorf("got %v from an empty block", got)
	}
}
