package cuda

import (
	"math"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
)

func TestConvolve(t *testing.T) {
	for name, c := range map[string]struct {
		channels, taps, length int
		bias                   bool
	}{
		"one token":           {3, 4, 1, false},
		"shorter than a tap":  {5, 4, 3, true},
		"Qwen3.5-35B":         {8192, 4, 64, false},
		"Nemotron-3-Nano-30B": {6144, 4, 64, true},
	} {
		agreeAnyhow(t, name, floatTolerance, func(r *rig) {
			rows := 3 * c.length
			x := r.matrix(rows, c.channels)
			r.set(x, c.length-1, 0, nan)
			r.Device.(kernels.Scanner).Convolve(r.matrix(rows, c.channels), x, r.matrix(c.channels, c.taps), r.optional(c.bias, 1, c.channels), c.length)
		})
	}
}

func TestScan(t *testing.T) {
	for name, c := range map[string]struct {
		heads, keyHeads, keyWidth, valueWidth, length int
		delta                                         bool
	}{
		"one token":           {1, 1, 3, 2, 1, true},
		"small delta net":     {8, 4, 5, 3, 20, true},
		"small Mamba":         {8, 2, 37, 6, 20, false},
		"Qwen3.5-35B":         {32, 16, 128, 128, 128, true},
		"Nemotron-3-Nano-30B": {64, 8, 128, 64, 128, false},
	} {
		agreeAnyhow(t, name, floatTolerance, func(r *rig) {
			rows := 2 * c.length
			in := kernels.Recurrence{
				Q: r.heads(rows, c.keyHeads, c.keyWidth), K: r.heads(rows, c.keyHeads, c.keyWidth), V: r.heads(rows, c.heads, c.valueWidth),
				Step: r.matrix(rows, c.heads), Beta: r.optional(c.delta, rows, c.heads), Length: c.length,
				StepBias: r.matrix(1, c.heads), LogRate: r.matrix(1, c.heads), Skip: r.optional(!c.delta, 1, c.heads),
			}
			// The delta rule is stable only for keys no longer than 1.
			short := r.NewMatrix(1, c.keyWidth)
			defer r.Free(short)
			r.Upload(short, slices.Repeat([]float32{float32(1 / math.Sqrt(float64(c.keyWidth)))}, c.keyWidth))
			r.RMSNorm(in.K, in.K, short, 1e-6)
			r.set(in.LogRate, 0, 0, -9) // a head that forgets nothing
			r.set(in.V.Matrix, c.length/2, 0, nan)
			r.set(in.Step, rows-1, c.heads-1, nan)
			r.Device.(kernels.Scanner).Scan(r.heads(rows, c.heads, c.valueWidth), in)
		})
	}
}

func TestSquaredReLU(t *testing.T) {
	agreeAnyhow(t, "Nemotron-3-Nano-30B", floatTolerance, func(r *rig) {
		x := r.matrix(64, 1856)
		r.set(x, 1, 2, nan)
		r.Activate(x, x, kernels.Matrix{}, kernels.Activation{Kind: kernels.SquaredReLU})
	})
}
