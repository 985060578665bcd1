package cpu

import (
	"math"
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
)

func TestConvolve(t *testing.T) {
	const length, taps = 5, 4
	b := newRig(t)
	x, weight, bias, dst := b.random(2*length, 7), b.random(7, taps), b.random(1, 7), b.random(2*length, 7)
	xs, ws, biases := b.snapshot(x), b.snapshot(weight), b.snapshot(bias)
	b.Convolve(dst, x, weight, bias, length)
	b.check("convolution", dst, func(i, c int) float64 {
		y := biases(0, c) + sum(taps, func(tap int) float64 {
			if i%length+tap < taps-1 { // before its own sequence
				return 0
			}
			return ws(c, tap) * xs(i+tap-(taps-1), c)
		})
		return y / (1 + math.Exp(-y))
	})
}

// Unrolled, both recurrences are attention: a token reads what each earlier one wrote, as far as that has decayed.
func TestScan(t *testing.T) {
	const length, heads, perKey, keyWidth, width = 6, 4, 2, 5, 3
	for _, delta := range []bool{false, true} {
		b, rows := newRig(t), 2*length
		r := kernels.Recurrence{
			Q: b.random(rows, 2*keyWidth).Heads(2, keyWidth), K: b.random(rows, 2*keyWidth).Heads(2, keyWidth), V: b.random(rows, heads*width).Heads(heads, width),
			Step: b.random(rows, heads), StepBias: b.random(1, heads), LogRate: b.random(1, heads), Skip: b.random(1, heads), Length: length,
		}
		beta := b.random(rows, heads)
		if delta {
			r.Beta = beta
		}
		q, k, v, betas := b.snapshot(r.Q.Matrix), b.snapshot(r.K.Matrix), b.snapshot(r.V.Matrix), b.snapshot(beta)
		step, stepBias, logRate, skip := b.snapshot(r.Step), b.snapshot(r.StepBias), b.snapshot(r.LogRate), b.snapshot(r.Skip)
		dt := func(i, h int) float64 { return math.Log(1 + math.Exp(step(i, h)+stepBias(0, h))) }
		var written table
		// read is what row i of probe finds of the first n tokens of its sequence.
		read := func(probe table, i, column, n int) float64 {
			h, first := column/width, i/length*length
			return sum(n, func(j int) float64 {
				j += first
				elapsed := sum(i-j, func(later int) float64 { return dt(j+1+later, h) })
				match := sum(keyWidth, func(c int) float64 { return probe(i, h/perKey*keyWidth+c) * k(j, h/perKey*keyWidth+c) })
				return math.Exp(-math.Exp(logRate(0, h))*elapsed) * match * written(j, column)
			})
		}
		written = func(i, column int) float64 {
			if !delta {
				return dt(i, column/width) * v(i, column)
			}
			return (v(i, column) - read(k, i, column, i%length)) / (1 + math.Exp(-betas(i, column/width)))
		}
		dst := b.random(rows, heads*width)
		b.Scan(dst.Heads(heads, width), r)
		b.check("scan", dst, func(i, column int) float64 {
			return read(q, i, column, i%length+1) + skip(0, column/width)*v(i, column)
		})
	}
}
