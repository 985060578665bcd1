package cpu

import (
	"math"

	"github.com/moeckpt/moeckpt/kernels"
)

var _ kernels.Scanner = (*Device)(nil)

// Convolve implements kernels.Scanner.
func (d *Device) Convolve(dst, x, weight, bias kernels.Matrix, length int) {
	d.parallel(x.Rows, x.Rows*x.Cols*(weight.Cols+nanosPerExp), func(i int) {
		sums := make([]float64, x.Cols)
		for c, b := range row(bias, 0) {
			sums[c] = float64(b)
		}
		for back := range min(weight.Cols, i%length+1) {
			for c, v := range row(x, i-back) {
				sums[c] += float64(v) * float64(row(weight, c)[weight.Cols-1-back])
			}
		}
		out := row(dst, i)
		for c, sum := range sums {
			out[c] = float32(sum * sigmoid(sum))
		}
	})
}

// Scan implements kernels.Scanner.
func (d *Device) Scan(dst kernels.Heads, r kernels.Recurrence) {
	if r.Length == 0 {
		return
	}
	heads := r.V.Count
	d.parallel(dst.Rows/r.Length*heads, 2*dst.Rows*heads*r.K.Width*r.V.Width, func(task int) {
		scan(dst, &r, task/heads*r.Length, task%heads)
	})
}

// scan computes head h of the sequence that begins in row first.
func scan(dst kernels.Heads, r *kernels.Recurrence, first, h int) {
	width, shared := r.V.Width, h/(r.V.Count/r.K.Count)
	state, written, out := make([]float64, r.K.Width*width), make([]float64, width), make([]float64, width)
	rate := math.Exp(float64(row(r.LogRate, 0)[h]))
	for i := first; i < first+r.Length; i++ {
		query, key, value := head(r.Q, i, shared), head(r.K, i, shared), head(r.V, i, h)
		dt := softplus(float64(row(r.Step, i)[h]) + float64(row(r.StepBias, 0)[h]))
		decay, strength := math.Exp(-rate*dt), dt
		clear(out)
		for c, v := range value {
			written[c] = float64(v)
			if !r.Skip.Absent() {
				out[c] = float64(row(r.Skip, 0)[h]) * float64(v)
			}
		}
		if !r.Beta.Absent() {
			strength = sigmoid(float64(row(r.Beta, i)[h]))
			for j, k := range key {
				recalled := decay * float64(k)
				for c, s := range state[j*width:][:len(written)] {
					written[c] -= recalled * s
				}
			}
		}
		for j := range key {
			k, q, held, out := strength*float64(key[j]), float64(query[j]), state[j*width:][:len(written)], out[:len(written)]
			for c, w := range written {
				held[c] = decay*held[c] + k*w
				out[c] += q * held[c]
			}
		}
		round(head(dst, i, h), out)
	}
}

func softplus(x float64) float64 { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }
