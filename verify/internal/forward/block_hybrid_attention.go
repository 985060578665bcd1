package forward

import (
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
)

// Hybrid attention is grouped-query attention with the steps in this file.
func init() { kinds[model.HybridAttentionBlock] = attentionKind((*attention).grouped) }

// holdStill makes RoPE leave the last pairs as they are.
func (a *attention) holdStill(cos, sin table) {
	for i := range cos.Values {
		if i%cos.Cols >= cos.Cols-a.Hybrid.StillPairs {
			cos.Values[i], sin.Values[i] = 1, 0
		}
	}
}

// scoreScale is on top of the usual 1/sqrt(HeadDim).
func (a *attention) scoreScale() float64 {
	if a.Hybrid.Unscaled {
		return math.Sqrt(float64(a.HeadDim))
	}
	return 1
}

func (a *attention) treatValues(v kernels.Heads) {
	if a.Hybrid.ValueNorm {
		a.RMSNorm(v, v, matrix{}, float32(a.spec.NormEps))
	}
	if a.IsHybrid() && a.Hybrid.ValueScale != 1 {
		a.ScaleRows(v.Matrix, a.upload(table{Values: slices.Repeat([]float32{float32(a.Hybrid.ValueScale)}, v.Rows), Cols: 1}))
	}
}
