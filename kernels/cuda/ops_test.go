package cuda

import (
	"fmt"
	"math"
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	floatTolerance = 2e-6
	hiLoTolerance  = 5e-6
	bf16Tolerance  = 4e-3
)

var nan = float32(math.NaN())

func products(dtype tensor.DType, rows, out, in int) func(*rig) {
	return func(r *rig) {
		x, w := r.matrix(rows, in), r.stack(dtype, 1, out, in)
		if rows > 2 && in > 0 {
			r.set(x, 1, in-1, nan)
		}
		r.Linear(r.matrix(rows, out), x, w, kernels.LinearOptions{})
		r.Linear(r.matrix(rows, out), x, w, kernels.LinearOptions{Bias: r.matrix(1, out), Accumulate: true})
	}
}

// groupedProducts has more experts than a warp has lanes, empty ones, and rows outside every group.
func groupedProducts(dtype tensor.DType, out, in int) func(*rig) {
	return func(r *rig) {
		offsets := []float32{3}
		for i := range 70 {
			offsets = append(offsets, offsets[i]+[]float32{0, 1, 64, 0, 17, 65, 450}[i%7])
		}
		rows, bounds := int(offsets[70])+5, r.matrixOf(1, 71, offsets...)
		x, dst := r.matrix(rows, in), r.matrix(rows, out)
		r.GroupedLinear(dst, x, r.stack(dtype, 67, out, in), bounds.ColRange(0, 68), kernels.LinearOptions{Bias: r.matrix(67, out)})
		r.GroupedLinear(dst, x, r.stack(dtype, 3, out, in), bounds.ColRange(67, 4), kernels.LinearOptions{Accumulate: true})
	}
}

func testProducts(t *testing.T, dtype tensor.DType, tolerance float64) {
	for _, s := range [][3]int{
		{1, 1, 1}, {5, 3, 6}, {7, 24, 32}, {33, 12, 8}, {130, 131, 200}, {65, 257, 67}, {16, 96, 7168},
		{0, 4, 8}, {4, 0, 8}, {4, 5, 0},
	} {
		agreeAnyhow(t, fmt.Sprint(dtype, s), tolerance, products(dtype, s[0], s[1], s[2]))
	}
	agreeAnyhow(t, fmt.Sprint(dtype, " grouped"), tolerance, groupedProducts(dtype, 136, 72))
	agreeAnyhow(t, fmt.Sprint(dtype, " grouped odd"), tolerance, groupedProducts(dtype, 3, 6))
}

func TestProducts(t *testing.T) {
	testProducts(t, tensor.BF16, hiLoTolerance)
	testProducts(t, tensor.F16, floatTolerance)
	testProducts(t, tensor.F32, floatTolerance)
}

func usePlainBF16(t testing.TB) {
	d := gpu(t)
	d.plainBF16 = true
	t.Cleanup(func() { d.plainBF16 = false })
}

func TestPlainBF16Products(t *testing.T) {
	usePlainBF16(t)
	testProducts(t, tensor.BF16, bf16Tolerance)
}

func (r *rig) routing(tokens, experts, k int) kernels.Routing {
	return kernels.Routing{Scores: r.matrix(tokens, experts), Experts: r.matrix(tokens, k), Weights: r.matrix(tokens, k)}
}

func TestRoute(t *testing.T) {
	for name, c := range map[string]struct {
		kernels.Router
		experts, k int
		biased     bool
	}{
		"softmax":       {kernels.Router{}, 6, 2, false},
		"all experts":   {kernels.Router{}, 40, 40, false},
		"renormalised":  {kernels.Router{Renormalise: true}, 128, 8, false},
		"biased":        {kernels.Router{}, 768, 12, true},
		"softmax last":  {kernels.Router{ChooseFirst: true}, 33, 4, false},
		"sigmoid last":  {kernels.Router{ChooseFirst: true, Sigmoid: true}, 16, 1, false},
		"groups":        {kernels.Router{Sigmoid: true, Groups: 8, TopGroups: 4, Renormalise: true}, 256, 8, true},
		"groups of one": {kernels.Router{Sigmoid: true, Groups: 40, TopGroups: 3}, 40, 2, false},
	} {
		agreeAnyhow(t, name, floatTolerance, func(r *rig) {
			const tokens = 37
			logits := r.matrix(tokens, c.experts)
			r.Upload(logits.RowRange(0, 1), make([]float32, c.experts)) // all tied
			r.set(logits, 1, c.experts-2, nan)
			r.set(logits, 2, 1, float32(math.Inf(-1)))
			router := c.Router
			router.SelectionBias, router.Scale = r.optional(c.biased, 1, c.experts), 2.5
			dst := r.routing(tokens, c.experts, c.k)
			r.Route(dst, logits, router)

			router.Given = true
			r.set(dst.Experts, 3, 0, nan)
			r.set(dst.Experts, 4, 0, float32(c.experts))
			again := kernels.Routing{Scores: r.matrix(tokens, c.experts), Experts: dst.Experts, Weights: r.matrix(tokens, c.k)}
			r.Route(again, r.matrix(tokens, c.experts), router)
		})
	}
}

func TestSortGatherScatter(t *testing.T) {
	for _, s := range [][4]int{{1, 1, 1, 1}, {9, 2, 6, 3}, {2500, 3, 200, 8}, {40, 8, 128, 1100}, {0, 2, 4, 8}} {
		tokens, k, experts, cols := s[0], s[1], s[2], s[3]
		agreeAnyhow(t, fmt.Sprint(s), floatTolerance, func(r *rig) {
			choice := make([]float32, tokens*k)
			for i := range choice {
				choice[i] = float32(r.random.IntN(experts))
			}
			copy(choice, []float32{nan, -1, float32(experts), 1.5, 1e30})
			order := kernels.Dispatch{Rows: r.matrix(tokens, k), Offsets: r.matrix(1, experts+1)}
			r.Sort(order, r.matrixOf(tokens, k, choice...))
			for _, scaled := range []bool{false, true} {
				r.Gather(r.matrix(tokens*k, cols), r.matrix(tokens, cols), order.Rows, r.optional(scaled, tokens, k))
				r.Scatter(r.matrix(tokens, cols), r.matrix(tokens*k, cols), order.Rows, r.optional(scaled, tokens, k))
			}
		})
	}
}

func TestRowOperations(t *testing.T) {
	for _, s := range [][2]int{{1, 1}, {5, 3}, {4, 24}, {3, 2051}, {0, 4}, {4, 0}} {
		rows, cols := s[0], s[1]
		agreeAnyhow(t, fmt.Sprint(s), floatTolerance, func(r *rig) {
			operand := func() kernels.Matrix {
				m := r.matrix(rows, cols)
				if rows > 1 && cols > 0 {
					r.set(m, 1, r.random.IntN(cols), nan)
				}
				return m
			}
			for kind := kernels.SiLU; kind <= kernels.ClampedSwiGLU; kind++ {
				f, gate := kernels.Activation{Kind: kind, Alpha: 1.702, Limit: 1.5}, operand()
				if kind != kernels.ClampedSwiGLU {
					r.Activate(r.matrix(rows, cols), gate, kernels.Matrix{}, f)
				}
				r.Activate(gate, gate, operand(), f)
			}
			r.Add(operand(), operand(), -0.75)
			r.ScaleRows(operand(), r.matrix(rows, 1))
			r.Clamp(operand(), 1)
			r.Compare(r.matrix(rows, 2), r.matrix(rows, cols), operand())
		})
	}
}

func TestNormAndRotate(t *testing.T) {
	for _, s := range [][3]int{{1, 6, 3}, {3, 12, 2}, {4, 128, 64}, {1, 2048, 1}} {
		count, width, pairs := s[0], s[1], s[2]
		agreeAnyhow(t, fmt.Sprint(s), floatTolerance, func(r *rig) {
			x := r.heads(10, count, width)
			r.set(x.Matrix, 2, 1, nan)
			r.RMSNorm(r.heads(10, count, width), x, r.matrix(1, width), 1e-6)
			r.RMSNorm(x, x, kernels.Matrix{}, 0.5)
			for _, interleaved := range []bool{false, true} {
				r.Rotate(r.heads(10, count, width), r.matrix(5, pairs), r.matrix(5, pairs), interleaved)
			}
		})
	}
}

func TestAttend(t *testing.T) {
	for name, c := range map[string]struct {
		heads, keyHeads, keyWidth, sharedWidth, valueWidth int
		length, window, chunk                              int
		sinks                                              bool
	}{
		"one token": {1, 1, 3, 0, 3, 1, 0, 0, false},
		"grouped":   {8, 2, 128, 0, 128, 100, 0, 0, false},
		"latent":    {3, 3, 40, 6, 12, 33, 0, 0, false},
		"window":    {4, 1, 8, 0, 8, 90, 35, 0, true},
		"chunks":    {2, 2, 6, 0, 70, 90, 0, 40, false},
		"both":      {2, 1, 6, 0, 6, 30, 4, 7, true},
	} {
		agreeAnyhow(t, name, floatTolerance, func(r *rig) {
			rows := 3 * c.length
			a := kernels.Attention{
				Q: r.heads(rows, c.heads, c.keyWidth+c.sharedWidth),
				K: r.heads(rows, c.keyHeads, c.keyWidth), V: r.heads(rows, c.keyHeads, c.valueWidth),
				SharedKey: r.optional(c.sharedWidth > 0, rows, c.sharedWidth), Sinks: r.optional(c.sinks, 1, c.heads),
				Length: c.length, Window: c.window, Chunk: c.chunk, Scale: 0.2,
			}
			r.set(a.K.Matrix, c.length/2, 0, nan)
			r.set(a.V.Matrix, rows-1, 0, nan)
			r.Attend(r.heads(rows, c.heads, c.valueWidth), a)
		})
	}
}
