package model

import (
	"cmp"
	"errors"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// HybridAttentionBlock is the grouped-query attention of MiMo-V2 and Gemma 4. Its values differ from its keys
// in width or treatment, and its windowed layers from the others in heads and RoPE.
const HybridAttentionBlock BlockKind = "hybrid attention"

// Hybrid describes what hybrid attention adds to grouped-query attention.
type Hybrid struct {
	ValueDim int
	// ValueScale multiplies the values; it is 1 when the model has no such factor.
	ValueScale float64
	// ValueNorm gives each value head a weightless RMS norm. ValueFromKey projects the values by the Key, so that there is no Value.
	ValueNorm, ValueFromKey bool
	// Unscaled leaves out the division of the scores by sqrt(HeadDim).
	Unscaled bool
	// StillPairs counts the last of RoPE's pairs of channels, which do not turn.
	StillPairs int
}

// IsHybrid reports whether the attention is hybrid attention.
func (a *Attention) IsHybrid() bool { return a.Hybrid.ValueDim > 0 }

var hybridAttentionDef = blockDef{
	kind:      HybridAttentionBlock,
	mixer:     true,
	in:        func(l *Layer) bool { return l.Attention.IsHybrid() },
	field:     attentionDef.field,
	normalise: normaliseHybrid,
	splits:    attentionDef.splits,
	params: slices.Concat(queryKeyParams, []paramDef{
		{Value, ClassProjection, inAttention, "v_proj.weight", func(s sizes) tensor.Shape {
			return shapeIf(!s.Attention.Hybrid.ValueFromKey, s.Attention.KVHeads*s.Attention.ValueDim(), s.hidden)
		}},
		{PostAttentionNorm, ClassNorm, inLayer, "post_self_attn_layernorm.weight", sandwichVector},
	}, headParams),
}

func normaliseHybrid(l *Layer, _ int) error {
	a, h := &l.Attention, &l.Attention.Hybrid
	a.Latent, a.Compressed, a.Indexer = Latent{}, Compressed{}, Indexer{}
	h.ValueScale = cmp.Or(h.ValueScale, 1)
	switch {
	case a.QKVBias || a.OutBias || a.Gated:
		return errors.New("hybrid attention has neither biases nor a gate")
	case h.ValueFromKey && h.ValueDim != a.HeadDim:
		return errors.New("values that are projected by the keys' matrix must be as wide as the keys")
	}
	return cmp.Or(
		a.normalise(),
		inRange("the value head size", h.ValueDim, 1, maxSize/max(a.Heads, 1)),
		inRange("the number of pairs that RoPE leaves still", h.StillPairs, 0, a.Rope.Dim/2),
		finite("the values' scale", h.ValueScale),
	)
}
