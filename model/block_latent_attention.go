package model

import (
	"cmp"
	"errors"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// LatentAttentionBlock is multi-head latent attention.
const LatentAttentionBlock BlockKind = "latent attention"

// Latent describes multi-head latent attention.
type Latent struct {
	// QRank is 0 if queries are projected straight from the hidden state.
	QRank, KVRank int
	ValueDim      int
	NormEps       float64
	// Rescale multiplies queries by sqrt(Hidden/QRank) and the normed KV latent by sqrt(Hidden/KVRank).
	Rescale bool
}

// IsLatent reports whether the attention is multi-head latent attention.
func (a *Attention) IsLatent() bool { return a.Latent.KVRank > 0 }

// ValueDim returns the width of a value head.
func (a *Attention) ValueDim() int {
	if a.IsLatent() {
		return a.Latent.ValueDim
	}
	return cmp.Or(a.Hybrid.ValueDim, a.HeadDim)
}

// The roles that latent attention has in place of Key and Value.
const (
	QueryDown       Role = "query down"
	QueryLatentNorm Role = "query latent norm"
	KVDown          Role = "kv down" // the latent's rows, then those of the key's rotated part
	KVLatentNorm    Role = "kv latent norm"
	KVUp            Role = "kv up" // for each head: the key's unrotated part, then the value
)

var latentAttentionDef = blockDef{
	kind:      LatentAttentionBlock,
	mixer:     true,
	in:        func(l *Layer) bool { return l.Attention.IsLatent() && !l.Attention.IsSparse() },
	field:     attentionDef.field,
	normalise: normaliseLatent,
	splits:    attentionDef.splits,
	params: slices.Concat([]paramDef{
		{AttentionNorm, ClassNorm, inAttentionNorm, "weight", hiddenVector},
		{Query, ClassProjection, inAttention, "q_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.queryRank() == 0, s.Attention.queries(), s.hidden) }},
		{Query, ClassProjection, inAttention, "q_b_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.queryRank() > 0, s.Attention.queries(), s.queryRank()) }},
	}, headParams, []paramDef{
		{QueryDown, ClassProjection, inAttention, "q_a_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.queryRank() > 0, s.queryRank(), s.hidden) }},
		{QueryLatentNorm, ClassNorm, inAttention, "q_a_layernorm.weight", func(s sizes) tensor.Shape { return shapeIf(s.queryRank() > 0, s.queryRank()) }},
		{KVDown, ClassProjection, inAttention, "kv_a_proj_with_mqa.weight", func(s sizes) tensor.Shape { return shape(s.kvRank()+s.Attention.Rope.Dim, s.hidden) }},
		{KVLatentNorm, ClassNorm, inAttention, "kv_a_layernorm.weight", func(s sizes) tensor.Shape { return shape(s.kvRank()) }},
		{KVUp, ClassProjection, inAttention, "kv_b_proj.weight", func(s sizes) tensor.Shape { return shape(s.Attention.keysAndValues(), s.kvRank()) }},
	}),
}

func (s sizes) queryRank() int { return s.Attention.Latent.QRank }
func (s sizes) kvRank() int    { return s.Attention.Latent.KVRank }

func (a *Attention) keysAndValues() int {
	return a.Heads * (a.HeadDim - a.Rope.Dim + a.Latent.ValueDim)
}

func normaliseLatent(l *Layer, _ int) error {
	a, latent := &l.Attention, l.Attention.Latent
	if latent.Rescale && latent.QRank == 0 {
		return errors.New("rescaled latent attention needs a query rank")
	}
	if a.Gated {
		return errors.New("latent attention cannot be gated")
	}
	a.KVHeads = a.Heads
	if a.Compressed.Groups <= 0 {
		a.Compressed = Compressed{}
	}
	if !a.IsSparse() {
		a.Indexer = Indexer{}
	}
	return cmp.Or(
		a.normalise(),
		inRange("the value head size", latent.ValueDim, 1, maxSize/max(a.Heads, 1)),
		inRange("the query rank", latent.QRank, 0, maxSize),
		inRange("the key-value rank", latent.KVRank, 0, maxSize),
		finite("the latent norms' epsilon", latent.NormEps),
	)
}
