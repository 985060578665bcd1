package cpu

import (
	"math"
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
)

func TestRoute(t *testing.T) {
	b := newRig(t)
	// With logits log(p), the softmax is p/20 and the sigmoid p/(p+1).
	odds := []float64{1, 7, 4, 4, 3, 1}
	logits := b.matrix(1, 6, func(_, e int) float32 { return float32(math.Log(odds[e])) })
	softmaxes, sigmoids := []float64{.05, .35, .2, .2, .15, .05}, []float64{.5, .875, .8, .8, .75, .5}
	rawLogits := []float64{0, math.Log(7), math.Log(4), math.Log(4), math.Log(3), 0}
	for name, c := range map[string]struct {
		router                   kernels.Router
		scores, experts, weights []float64
	}{
		"softmax, a tie": {kernels.Router{Scale: 1}, softmaxes, []float64{1, 2}, []float64{.35, .2}},
		"renormalised":   {kernels.Router{Renormalise: true, Scale: 2}, softmaxes, []float64{1, 2}, []float64{14. / 11, 8. / 11}},
		"softmax of the chosen": {kernels.Router{ChooseFirst: true, Scale: 1},
			rawLogits, []float64{1, 2}, []float64{7. / 11, 4. / 11}},
		"sigmoid of the chosen": {kernels.Router{ChooseFirst: true, Sigmoid: true, Scale: 1},
			rawLogits, []float64{1, 2}, []float64{.875, .8}},
		"bias chooses but does not weigh": {kernels.Router{Sigmoid: true, SelectionBias: b.literal(1, 0, 0, 0, 0, 0, 1), Scale: 1},
			[]float64{.5, .875, .8, .8, .75, 1.5}, []float64{5, 1}, []float64{.5, .875}},
		"groups by their best two": {kernels.Router{Sigmoid: true, Groups: 3, TopGroups: 1, Scale: 1},
			sigmoids, []float64{2, 3}, []float64{.8, .8}},
		"groups of three": {kernels.Router{Sigmoid: true, Groups: 2, TopGroups: 1, SelectionBias: b.literal(1, -2, -1, -1, -1, -1, -1), Scale: 1},
			[]float64{-1.5, -.125, -.2, -.2, -.25, -.5}, []float64{1, 2}, []float64{.875, .8}},
		"groups of one": {kernels.Router{Groups: 6, TopGroups: 2, Scale: 1}, softmaxes, []float64{1, 2}, []float64{.35, .2}},
		"given":         {kernels.Router{Given: true, Scale: 1}, softmaxes, []float64{4, 9}, []float64{.15, .05}},
	} {
		dst := kernels.Routing{Scores: b.random(1, 6), Experts: b.literal(1, 4, 9), Weights: b.random(1, 2)}
		b.Route(dst, logits, c.router)
		b.checkLiteral(name+": scores", dst.Scores, c.scores...)
		b.checkLiteral(name+": experts", dst.Experts, c.experts...)
		b.checkLiteral(name+": weights", dst.Weights, c.weights...)
	}
}

func TestRouteLetsNaNWin(t *testing.T) {
	b := newRig(t)
	dst := kernels.Routing{Scores: b.random(2, 4), Experts: b.random(2, 2), Weights: b.random(2, 2)}
	b.Route(dst, b.literal(2, 5, 5, 0, nan, 0, 200, -1, -1), kernels.Router{Sigmoid: true, Groups: 2, TopGroups: 1, Scale: 1})
	b.checkLiteral("experts", dst.Experts, 3, 2, 1, 0)
	b.checkLiteral("weights", dst.Weights, math.NaN(), .5, 1, .5)
}

func TestSortGatherScatter(t *testing.T) {
	b := newRig(t)
	order := kernels.Dispatch{Rows: b.random(4, 2), Offsets: b.random(1, 5)}
	b.Sort(order, b.literal(4, 3, 1, 1, 0, nan, 3, 4, 1.5))
	b.checkLiteral("offsets", order.Offsets, 0, 4, 6, 6, 8)
	b.checkLiteral("rows", order.Rows, 6, 4, 5, 0, 1, 7, 2, 3)

	x, sorted, scale := b.literal(4, 1, 2, 3, 4), b.random(8, 1), b.literal(4, 1, 2, 3, 4, 5, 6, 7, 8)
	b.Gather(sorted, x, order.Rows, kernels.Matrix{})
	b.checkLiteral("gathered", sorted, 2, 3, 4, 4, 1, 2, 1, 3)
	b.Gather(sorted, x, order.Rows, scale)
	b.checkLiteral("gathered and scaled", sorted, 8, 15, 28, 32, 2, 6, 1, 18)
	b.Scatter(x, sorted, order.Rows, kernels.Matrix{})
	b.checkLiteral("scattered", x, 4, 16, 36, 64)
	b.Scatter(x, sorted, b.literal(4, 6, 4, 8, -1, nan, 6, 1e30, 4), scale)
	b.checkLiteral("scattered from rows that exist", x, 9, 16, 42, 80)
}
