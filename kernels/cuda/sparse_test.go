package cuda

import (
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
)

func (r *rig) sparse() kernels.SparseDevice { return r.Device.(kernels.SparseDevice) }

// lists returns lists of the first n rows. After its first value, each has values that are no row's number.
func (r *rig) lists(rows, cols, n int) kernels.Matrix {
	values := make([]float32, rows*cols)
	for i := range values {
		values[i] = float32(r.random.IntN(n))
		if place := i % cols; place%5 == 4 || place/warp == 1 {
			values[i] = []float32{-1, float32(n), nan, 0.5}[r.random.IntN(4)]
		}
	}
	return r.matrixOf(rows, cols, values...)
}

func TestAttentionOverChosenKeys(t *testing.T) {
	for name, c := range map[string]struct {
		rows, keys, chosen, heads, keyHeads, width, shared, value int
		sinks                                                     bool
	}{
		"small":             {9, 7, 3, 4, 2, 5, 3, 6, true},
		"no rows":           {0, 7, 3, 4, 2, 5, 0, 6, false},
		"GLM-5.2":           {6, 300, 2048, 64, 64, 192, 64, 256, false},
		"DeepSeek-V4-Flash": {16, 2500, 640, 64, 1, 512, 0, 512, true},
	} {
		agreeAnyhow(t, name, floatTolerance, func(r *rig) {
			a := kernels.Attention{
				Q: r.heads(c.rows, c.heads, c.width+c.shared), K: r.heads(c.keys, c.keyHeads, c.width), V: r.heads(c.keys, c.keyHeads, c.value),
				SharedKey: r.optional(c.shared > 0, c.keys, c.shared), Sinks: r.optional(c.sinks, 1, c.heads), Scale: 0.04,
			}
			if c.rows > 0 {
				r.set(a.Q.Matrix, 1, 0, nan)
			}
			r.sparse().AttendChosen(r.heads(c.rows, c.heads, c.value), a, r.lists(c.rows, c.chosen, c.keys))
		})
	}
}

func TestIndexScores(t *testing.T) {
	for name, c := range map[string]struct{ length, keys, heads, width int }{
		"small": {5, 3, 9, 6}, "GLM-5.2": {256, 256, 32, 128}, "DeepSeek-V4-Flash": {256, 64, 64, 128},
	} {
		agreeAnyhow(t, name, floatTolerance, func(r *rig) {
			rows, keys := 2*c.length, r.matrix(2*c.keys, c.width)
			r.set(keys, 1, 0, nan)
			r.sparse().LayerNorm(keys, r.matrix(1, c.width), r.matrix(1, c.width), 1e-6)
			r.sparse().IndexScores(r.matrix(rows, c.keys), r.heads(rows, c.heads, c.width), keys, r.matrix(rows, c.heads), c.length)
		})
	}
}

func TestBestKeys(t *testing.T) {
	for name, c := range map[string]struct{ length, pool, keys, k int }{
		"small": {40, 1, 40, 5}, "small, pooled": {9, 2, 5, 2}, "GLM-5.2": {2200, 1, 2200, 2048}, "DeepSeek-V4-Flash": {2400, 4, 600, 512},
	} {
		agreeAnyhow(t, name, 0, func(r *rig) {
			rows := c.length + 3
			scores := r.matrix(rows, c.keys)
			r.Clamp(scores, 1) // which makes ties
			r.set(scores, c.length-1, 3, nan)
			r.sparse().BestKeys(r.matrix(rows, c.k), scores, c.length, c.pool)
		})
	}
}

func TestConnect(t *testing.T) {
	for name, c := range map[string]struct{ rows, streams, cols, iterations int }{
		"small": {3, 2, 8, 1}, "small, collapse": {3, 4, 4, 20}, "more streams than lanes": {3, 40, 1680, 3}, "DeepSeek-V4-Flash": {512, 4, 24, 20},
	} {
		agreeAnyhow(t, name, floatTolerance, func(r *rig) {
			x := r.matrix(c.rows, c.cols)
			r.set(x, 1, c.cols-1, nan)
			r.sparse().Connect(x, kernels.Connection{Scales: r.matrix(1, 3), Bias: r.matrix(1, c.cols), Streams: c.streams, Iterations: c.iterations, Eps: 1e-3})
		})
	}
}

func TestPool(t *testing.T) {
	for name, c := range map[string]struct{ pools, size, width int }{"small": {3, 2, 5}, "overlapping": {128, 8, 512}, "heavy": {4, 128, 512}} {
		agreeAnyhow(t, name, floatTolerance, func(r *rig) {
			rows := c.pools * c.size
			gates := r.matrix(rows, c.width)
			r.set(gates, 1, 0, nan)
			r.sparse().Pool(r.matrix(c.pools, c.width), r.matrix(rows, c.width), gates, r.matrix(c.size, c.width), r.lists(c.pools, c.size, rows))
		})
	}
}

func TestSqrtSoftplusAndLimitedSwiGLU(t *testing.T) {
	agreeAnyhow(t, "DeepSeek-V4-Flash", floatTolerance, func(r *rig) {
		const tokens, experts, k = 8, 256, 6
		logits := r.matrix(tokens, experts)
		r.set(logits, 1, 0, 200)
		r.set(logits, 2, 0, -200)
		r.Route(kernels.Routing{Scores: r.matrix(tokens, experts), Experts: r.matrix(tokens, k), Weights: r.matrix(tokens, k)}, logits,
			kernels.Router{SqrtSoftplus: true, SelectionBias: r.matrix(1, experts), Renormalise: true, Scale: 1.5})
		gate := r.matrix(tokens, 2048)
		r.set(gate, 1, 0, nan)
		r.Activate(r.matrix(tokens, 2048), gate, r.matrix(tokens, 2048), kernels.Activation{Kind: kernels.LimitedSwiGLU, Limit: 1.5})
	})
}
