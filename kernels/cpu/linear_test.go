package cpu

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

var weightTypes = []tensor.DType{tensor.BF16, tensor.F16, tensor.F32}

// weights returns a random stack, filled one matrix at a time, and its values by stacked row.
func (b rig) weights(dtype tensor.DType, count, out, in int) (kernels.Weights, table) {
	w, shape := b.NewWeights(dtype, count, out, in), tensor.Shape{out, in}
	var stored []float32
	for i := range count {
		values := make([]float32, out*in)
		for j := range values {
			values[j] = b.r.Float32() - 0.5
		}
		if err := b.Fill(w, i*out, out, func(dst []byte) error {
			block := tensor.BlockOf(dst, dtype, shape)
			err := kernels.Copy(block, kernels.FloatBlock(values, shape))
			stored = append(stored, kernels.Floats(block)...)
			return err
		}); err != nil {
			b.t.Fatal(err)
		}
	}
	return w, func(i, j int) float64 { return float64(stored[i*in+j]) }
}

func eachImplementation(t *testing.T, test func(t *testing.T)) {
	if useAVX2 {
		t.Run("avx2", test)
	}
	defer func(was bool) { useAVX2 = was }(useAVX2)
	useAVX2 = false
	t.Run("portable", test)
}

func TestLinear(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		b := newRig(t)
		for _, dtype := range weightTypes {
			for _, size := range [][3]int{{0, 3, 8}, {2, 0, 8}, {2, 3, 0}, {1, 1, 1}, {3, 5, 7}, {4, 48, 32}, {5, 49, 33}, {7, 98, 1024}, {18, 101, 2061}, {2, 20, 7168}} {
				n, out, in := size[0], size[1], size[2]
				x, dst := b.random(n, in), b.random(n, out)
				w, weight := b.weights(dtype, 1, out, in)
				b.Linear(dst, x, w, kernels.LinearOptions{})
				input := b.snapshot(x)
				b.check(fmt.Sprint(dtype, size), dst, func(i, j int) float64 {
					return sum(in, func(k int) float64 { return input(i, k) * weight(j, k) })
				})
			}
		}
	})
}

func TestGroupedLinearWithBiasAndAccumulation(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		const out, in = 53, 40
		b := newRig(t)
		w, weight := b.weights(tensor.BF16, 4, out, in)
		x, bias := b.random(12, in), b.random(4, out)
		for _, c := range []struct {
			offsets []float32
			experts []int // of each row
		}{
			{[]float32{1, 3, 3, 9, 10}, []int{-1, 0, 0, 2, 2, 2, 2, 2, 2, 3, -1, -1}},
			{[]float32{-5, nan, 4, 2, 1e30}, []int{1, 1, 1, 1, 3, 3, 3, 3, 3, 3, 3, 3}},
		} {
			dst := b.random(12, out)
			before, input, biases := b.snapshot(dst), b.snapshot(x), b.snapshot(bias)
			b.GroupedLinear(dst, x, w, b.literal(1, c.offsets...), kernels.LinearOptions{Bias: bias, Accumulate: true})
			b.check(fmt.Sprint(c.offsets), dst, func(i, j int) float64 {
				e := c.experts[i]
				if e < 0 {
					return before(i, j)
				}
				return before(i, j) + biases(e, j) + sum(in, func(k int) float64 { return input(i, k) * weight(e*out+j, k) })
			})
		}
	})
}

func TestLinearIsTheSameOnAnyThreads(t *testing.T) {
	b := newRig(t)
	x, dst := b.random(33, 520), b.NewMatrix(33, 700)
	w, _ := b.weights(tensor.BF16, 1, 700, 520)
	New(1).Linear(dst, x, w, kernels.LinearOptions{})
	want, _ := b.Download(dst)
	dst = b.NewMatrix(33, 700)
	New(7).Linear(dst, x, w, kernels.LinearOptions{})
	if got, _ := b.Download(dst); !slices.Equal(got, want) {
		t.Error("1 and 7 threads differ")
	}
}

func TestFillHandsOverExactlyItsRows(t *testing.T) {
	d, failure := New(1), errors.New("no such file")
	err := d.Fill(d.NewWeights(tensor.F16, 2, 4, 5), 3, 2, func(dst []byte) error {
		if len(dst) != 20 || cap(dst) != 20 {
			t.Errorf("buffer of length %d and capacity %d, want 20", len(dst), cap(dst))
		}
		return failure
	})
	if !errors.Is(err, failure) {
		t.Errorf("got %v, want the reader's error", err)
	}
}

func TestFreedWeightsAreReusedOrDropped(t *testing.T) {
	d := New(1)
	allocate := func(out int) (kernels.Weights, *byte) {
		w := d.NewWeights(tensor.BF16, 1, out, 1024)
		return w, &weightRows(w, 0, 1)[0]
	}
	first, address := allocate(100)
	d.FreeWeights(first)
	d.FreeWeights(first)
	second, reused := allocate(90)
	if _, other := allocate(90); reused != address || other == address {
		t.Error("freed memory must be reused exactly once")
	}
	d.FreeWeights(second)
	if allocate(200); len(d.buffers.idle) > 0 {
		t.Error("idle memory was kept while more was allocated")
	}
}

// BenchmarkGroupedLinear runs 32 experts of Qwen3-30B-A3B's size, too many for the caches, on all cores.
func BenchmarkGroupedLinear(b *testing.B) {
	const experts, out, in = 32, 768, 2048
	rig := newRig(b)
	rig.Device = New(0)
	for _, dtype := range weightTypes {
		w, _ := rig.weights(dtype, experts, out, in)
		for _, tokens := range []int{4, 16, 64} {
			x, dst := rig.NewMatrix(experts*tokens, in), rig.NewMatrix(experts*tokens, out)
			rig.Add(x, rig.random(x.Rows, in), 1)
			offsets := rig.matrix(1, experts+1, func(_, e int) float32 { return float32(e * tokens) })
			b.Run(fmt.Sprintf("%v/%d-tokens", dtype, tokens), func(b *testing.B) {
				b.SetBytes(int64(experts * out * in * dtype.Size()))
				for b.Loop() {
					rig.GroupedLinear(dst, x, w, offsets, kernels.LinearOptions{})
				}
				b.ReportMetric(2*float64(b.N*experts*tokens*out*in)/float64(b.Elapsed()), "GFLOP/s")
			})
		}
	}
}

func BenchmarkTinyLinear(b *testing.B) {
	rig := newRig(b)
	w, _ := rig.weights(tensor.BF16, 1, 32, 32)
	x, dst := rig.random(16, 32), rig.NewMatrix(16, 32)
	for b.Loop() {
		rig.Linear(dst, x, w, kernels.LinearOptions{})
	}
}
