package cpu

import (
	"fmt"
	"math"
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
)

func TestActivate(t *testing.T) {
	b := newRig(t)
	for f, want := range map[kernels.Activation]func(g, u float64) float64{
		{Kind: kernels.SiLU}:        func(g, u float64) float64 { return g * (1 + math.Tanh(g/2)) / 2 * u },
		{Kind: kernels.Sigmoid}:     func(g, u float64) float64 { return (1 + math.Tanh(g/2)) / 2 * u },
		{Kind: kernels.SquaredReLU}: func(g, u float64) float64 { return g * (g + math.Abs(g)) / 2 * u },
		{Kind: kernels.GELU}: func(g, u float64) float64 {
			return g / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(g+0.044715*g*g*g))) * u
		},
		{Kind: kernels.ClampedSwiGLU, Alpha: 1.75, Limit: 1}: func(g, u float64) float64 {
			g = math.Min(g, 1)
			return g / (1 + math.Exp(-1.75*g)) * (math.Copysign(math.Min(math.Abs(u), 1), u) + 1)
		},
	} {
		gate, up, dst := b.random(70, 300), b.random(70, 300), b.random(70, 300)
		b.Upload(gate.RowRange(0, 1).ColRange(0, 2), []float32{nan, -1000})
		g, u := b.snapshot(gate), b.snapshot(up)
		if f.Kind != kernels.ClampedSwiGLU {
			b.Activate(dst, gate, kernels.Matrix{}, f)
			b.check(fmt.Sprint(f, " alone"), dst, func(i, j int) float64 { return want(g(i, j), 1) })
		}
		b.Activate(gate, gate, up, f)
		b.check(fmt.Sprint(f), gate, func(i, j int) float64 { return want(g(i, j), u(i, j)) })
	}
}

func TestArithmetic(t *testing.T) {
	b := newRig(t)
	x := b.literal(2, 1, 2, 3, 4, -5, nan)
	b.Add(x, b.literal(2, 1, 0, -1, 2, 0, 0), 2)
	b.checkLiteral("Add", x, 3, 2, 1, 8, -5, math.NaN())
	b.ScaleRows(x, b.literal(2, -1, 2))
	b.checkLiteral("ScaleRows", x, -3, -2, -1, 16, -10, math.NaN())
	b.Clamp(x, 2.5)
	b.checkLiteral("Clamp", x, -2.5, -2, -1, 2.5, -2.5, math.NaN())
	sums := b.random(2, 2)
	b.Compare(sums, b.literal(2, 1, 2, 3, 4, 5, 6), x)
	b.checkLiteral("Compare", sums, 44.25, 14, math.NaN(), 77)
}

func TestRMSNorm(t *testing.T) {
	b := newRig(t)
	x, weight, dst := b.random(5, 24), b.random(1, 6), b.random(5, 24)
	in, w := b.snapshot(x), b.snapshot(weight)
	normal := func(i, j, first, n int) float64 {
		return in(i, j) / math.Sqrt(sum(n, func(k int) float64 { return math.Pow(in(i, first+k), 2) })/float64(n)+0.25)
	}
	b.RMSNorm(dst.Heads(1, 24), x.Heads(1, 24), kernels.Matrix{}, 0.25)
	b.check("whole rows", dst, func(i, j int) float64 { return normal(i, j, 0, 24) })
	part := x.Heads(3, 8).Part(2, 6)
	b.RMSNorm(part, part, weight, 0.25)
	b.check("parts of heads", x, func(i, j int) float64 {
		if j%8 < 2 {
			return in(i, j)
		}
		return normal(i, j, j/8*8+2, 6) * w(0, j%8-2)
	})
}
