package model

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// AttentionBlock is grouped-query attention.
const AttentionBlock BlockKind = "attention"

// Attention describes grouped-query attention, or latent attention if Latent.KVRank is set.
type Attention struct {
	Heads, KVHeads int
	// HeadDim is the width of a query or key head. In latent attention its last Rope.Dim channels
	// are rotated; otherwise its first.
	HeadDim          int
	QKVBias, OutBias bool
	QKNorm           QKNorm
	// Gated multiplies each head's output by the sigmoid of a gate. In Query, its rows follow those of the head's query.
	Gated bool
	// ClipQKV clamps queries, keys and values, after any norm. 0 is no clamp.
	ClipQKV float64
	Sinks   bool
	// Window is the number of positions that a token sees, itself included. Chunk confines
	// attention to runs of that length. 0 is no limit.
	Window, Chunk int
	// Bidirectional lets a token see those after it too.
	Bidirectional bool
	Rope          Rope
	// Temperature scales queries by 1 + Scale*log1p(floor((position+1)/Floor)).
	Temperature Temperature
	Latent      Latent
	Compressed  Compressed
	// Indexer makes latent attention sparse, and chooses among the pooled keys of compressed attention.
	Indexer Indexer
	Hybrid  Hybrid
}

// QKNorm is the kind of RMS norm applied to queries and keys.
type QKNorm string

// The kinds of QKNorm. The zero value is none.
const (
	QKNormPerHead    QKNorm = "per-head"   // before RoPE, weights one head wide
	QKNormAllHeads   QKNorm = "all-heads"  // before RoPE, over all heads at once
	QKNormWeightless QKNorm = "weightless" // after RoPE, per head
)

// Temperature is Llama 4's query scaling in layers without RoPE. The zero value is none.
type Temperature struct{ Floor, Scale float64 }

// The roles of attention.
const (
	AttentionNorm Role = "attention norm"
	Query         Role = "query" // from the query latent, if there is one
	Key           Role = "key"
	Value         Role = "value"
	Output        Role = "attention output"
	QueryBias     Role = "query bias"
	KeyBias       Role = "key bias"
	ValueBias     Role = "value bias"
	OutputBias    Role = "attention output bias"
	QueryNorm     Role = "query norm"
	KeyNorm       Role = "key norm"
	Sinks         Role = "sinks"
)

var (
	inAttentionNorm = module{path: named("input_layernorm"), numbered: true}
	inAttention     = module{path: named("self_attn"), numbered: true}
)

var attentionDef = blockDef{
	kind:  AttentionBlock,
	mixer: true,
	in: func(l *Layer) bool {
		return l.Attention != Attention{} && !l.Attention.IsLatent() && !l.Attention.IsCompressed() && !l.Attention.IsHybrid()
	},
	field: func(l *Layer) any { return &l.Attention },
	normalise: func(l *Layer, _ int) error {
		l.Attention.Latent, l.Attention.Compressed, l.Attention.Indexer = Latent{}, Compressed{}, Indexer{}
		return l.Attention.normalise()
	},
	splits: func(l *Layer) Splits { return Splits{TP: l.Attention.Heads} },
	params: slices.Concat(queryKeyParams, []paramDef{
		{Value, ClassProjection, inAttention, "v_proj.weight", func(s sizes) tensor.Shape { return shape(s.Attention.keys(), s.hidden) }},
	}, headParams),
}

// queryKeyParams are those that hybrid attention has too.
var queryKeyParams = []paramDef{
	{AttentionNorm, ClassNorm, inAttentionNorm, "weight", hiddenVector},
	{Query, ClassProjection, inAttention, "q_proj.weight", func(s sizes) tensor.Shape { return shape(s.Attention.QueryRows(), s.hidden) }},
	{Key, ClassProjection, inAttention, "k_proj.weight", func(s sizes) tensor.Shape { return shape(s.Attention.keys(), s.hidden) }},
}

// headParams are those that latent attention has too.
var headParams = []paramDef{
	{Output, ClassProjection, inAttention, "o_proj.weight", func(s sizes) tensor.Shape { return shape(s.hidden, s.Attention.Heads*s.Attention.ValueDim()) }},
	{QueryBias, ClassVector, inAttention, "q_proj.bias", func(s sizes) tensor.Shape { return shapeIf(s.Attention.QKVBias, s.Attention.QueryRows()) }},
	{KeyBias, ClassVector, inAttention, "k_proj.bias", func(s sizes) tensor.Shape { return shapeIf(s.Attention.QKVBias, s.Attention.keys()) }},
	{ValueBias, ClassVector, inAttention, "v_proj.bias", func(s sizes) tensor.Shape { return shapeIf(s.Attention.QKVBias, s.Attention.keys()) }},
	{OutputBias, ClassVector, inAttention, "o_proj.bias", func(s sizes) tensor.Shape { return shapeIf(s.Attention.OutBias, s.hidden) }},
	{QueryNorm, ClassNorm, inAttention, "q_norm.weight", func(s sizes) tensor.Shape { return s.Attention.normShape(s.Attention.queries()) }},
	{KeyNorm, ClassNorm, inAttention, "k_norm.weight", func(s sizes) tensor.Shape { return s.Attention.normShape(s.Attention.keys()) }},
	{Sinks, ClassVector, inAttention, "sinks", func(s sizes) tensor.Shape { return shapeIf(s.Attention.Sinks, s.Attention.Heads) }},
}

func (a *Attention) queries() int { return a.Heads * a.HeadDim }
func (a *Attention) keys() int    { return a.KVHeads * a.HeadDim }

// QueryRows counts the rows of the Query, any gates included.
func (a *Attention) QueryRows() int {
	if a.Gated {
		return 2 * a.queries()
	}
	return a.queries()
}

func (a *Attention) normShape(allHeads int) tensor.Shape {
	if a.QKNorm == QKNormAllHeads {
		return tensor.Shape{allHeads}
	}
	return shapeIf(a.QKNorm == QKNormPerHead, a.HeadDim)
}

func (a *Attention) normalise() error {
	if a.Temperature.Scale == 0 {
		a.Temperature = Temperature{}
	}
	if !a.IsHybrid() {
		a.Hybrid = Hybrid{}
	}
	a.Rope.normalise(a.IsLatent())
	if err := cmp.Or(
		inRange("the number of heads", a.Heads, 1, maxSize),
		inRange("the number of key-value heads", a.KVHeads, 1, a.Heads),
		inRange("the head size", a.HeadDim, 1, maxSize/max(a.Heads, 1)),
		inRange("the attention window", a.Window, 0, maxLength),
		inRange("the attention chunk", a.Chunk, 0, maxLength),
		finite("an attention setting", a.ClipQKV, a.Temperature.Floor, a.Temperature.Scale),
		a.Rope.check(a.HeadDim),
	); err != nil {
		return err
	}
	if a.Heads%a.KVHeads != 0 {
		return fmt.Errorf("%d key-value heads do not divide %d heads", a.KVHeads, a.Heads)
	}
	return nil
}
