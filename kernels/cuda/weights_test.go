package cuda

import (
	"errors"
	"runtime"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

func fillWith(v float32) func([]byte) error {
	return func(dst []byte) error {
		for n := copy(dst, bytesOf([]float32{v})); n < len(dst); n *= 2 {
			copy(dst[n:], dst[:n])
		}
		return nil
	}
}

// Freed weights are reused at once, while slow products that read them are still queued.
func TestReusedWeightsWaitForTheirReaders(t *testing.T) {
	const rows, in, rounds = 2048, 4096, 8
	r := newRig(t, gpu(t), 0)
	x, dst := r.matrixOf(rows, in, slices.Repeat([]float32{1}, rows*in)...), r.matrix(rows, rounds)
	for i := range rounds {
		w := r.NewWeights(tensor.F32, 1, 1, in)
		must.OK(t, r.Fill(w, 0, 1, fillWith(float32(i))))
		for range 3 {
			r.Linear(dst.ColRange(i, 1), x, w, kernels.LinearOptions{})
		}
		r.FreeWeights(w)
	}
	for i, got := range r.values(dst) {
		if want := float32(i % rounds * in); got != want {
			t.Fatalf("value %d is %g, want %g", i, got, want)
		}
	}
}

func TestFillTakesLargeBandsAndPassesErrorsOn(t *testing.T) {
	agree(t, 0, floatTolerance, func(r *rig) {
		const out, in = kernels.FillBytes/64/floatBytes + 1, 64
		w := r.NewWeights(tensor.F32, 1, out, in)
		defer r.FreeWeights(w)
		broken := errors.New("short read")
		if err := r.Fill(w, 0, 1, func([]byte) error { return broken }); !errors.Is(err, broken) {
			t.Errorf("Fill returned %v, want %v", err, broken)
		}
		must.OK(t, r.Fill(w, 0, out, fillWith(0.5)))
		r.Linear(r.matrix(2, out), r.matrix(2, in), w, kernels.LinearOptions{})
	})
}

// Small bands are still going up when Fill returns, and their buffers are soon used again.
func TestProductsWaitForEveryBand(t *testing.T) {
	const rows, in = 64, halfBytes / floatBytes
	r := newRig(t, gpu(t), 0)
	x := r.matrixOf(1, in, slices.Repeat([]float32{1}, in)...)
	for round := range 4 {
		w, dst := r.NewWeights(tensor.F32, 1, rows, in), r.matrix(1, rows)
		var group errgroup.Group
		group.SetLimit(8)
		for row := range rows {
			group.Go(func() error { return r.Fill(w, row, 1, fillWith(float32((row+round)%16))) })
		}
		must.OK(t, group.Wait())
		r.Linear(dst, x, w, kernels.LinearOptions{})
		r.FreeWeights(w)
		for row, got := range r.values(dst) {
			if want := float32((row + round) % 16 * in); got != want {
				t.Fatalf("round %d: row %d gives %g, want %g", round, row, got, want)
			}
		}
	}
}

// BenchmarkFill moves 1 GiB from ordinary memory through the staging buffers, on every core.
func BenchmarkFill(b *testing.B) {
	const bands = 256
	d := gpu(b)
	source := slices.Repeat([]byte{1}, bands*kernels.FillBytes)
	w := d.NewWeights(tensor.BF16, 1, bands, kernels.FillBytes/2)
	defer d.FreeWeights(w)
	b.SetBytes(int64(len(source)))
	for b.Loop() {
		var group errgroup.Group
		group.SetLimit(runtime.GOMAXPROCS(0))
		for i := range bands {
			group.Go(func() error {
				return d.Fill(w, i, 1, func(dst []byte) error {
					copy(dst, source[i*kernels.FillBytes:])
					return nil
				})
			})
		}
		must.OK(b, group.Wait())
	}
}
