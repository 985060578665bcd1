package model

import (
	"cmp"
	"errors"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// SparseAttentionBlock is latent attention in which each query sees only the keys that an indexer chooses.
const SparseAttentionBlock BlockKind = "sparse attention"

// Indexer keeps the TopK best keys for each query. A key's score is a weighted sum, over the indexer's
// heads, of relu(query · key). The zero value is none.
type Indexer struct {
	Heads, HeadDim, TopK int
	// The rest is for sparse attention, whose indexer gives its keys a LayerNorm and rotates the first
	// channels of each head: in adjacent pairs if Interleaved, and else in halves.
	NormEps     float64
	Interleaved bool
	// Shared says that the layer has no indexer of its own, and sees the keys that the layer before it saw.
	Shared bool
}

// The roles of an indexer.
const (
	IndexerQuery       Role = "indexer query" // from the query latent
	IndexerKey         Role = "indexer key"
	IndexerKeyNorm     Role = "indexer key norm"
	IndexerKeyNormBias Role = "indexer key norm bias"
	IndexerHeadWeights Role = "indexer head weights"
)

var sparseAttentionDef = blockDef{
	kind:      SparseAttentionBlock,
	mixer:     true,
	in:        func(l *Layer) bool { return l.Attention.IsSparse() },
	field:     attentionDef.field,
	normalise: normaliseSparse,
	splits:    attentionDef.splits,
	params: slices.Concat(latentAttentionDef.params, indexerQueryParams, []paramDef{
		{IndexerKey, ClassProjection, inAttention, "indexer.wk.weight", func(s sizes) tensor.Shape { return s.ifIndexer(s.indexerWidth(), s.hidden) }},
		{IndexerKeyNorm, ClassNorm, inAttention, "indexer.k_norm.weight", func(s sizes) tensor.Shape { return s.ifIndexer(s.indexerWidth()) }},
		{IndexerKeyNormBias, ClassVector, inAttention, "indexer.k_norm.bias", func(s sizes) tensor.Shape { return s.ifIndexer(s.indexerWidth()) }},
	}),
}

// indexerQueryParams are those that the indexer of compressed attention has too.
var indexerQueryParams = []paramDef{
	{IndexerQuery, ClassProjection, inAttention, "indexer.wq_b.weight", func(s sizes) tensor.Shape {
		return s.ifIndexer(s.Attention.Indexer.Heads*s.indexerWidth(), s.Attention.QueryRank())
	}},
	{IndexerHeadWeights, ClassMatrix, inAttention, "indexer.weights_proj.weight", func(s sizes) tensor.Shape {
		return s.ifIndexer(s.Attention.Indexer.Heads, s.hidden)
	}},
}

// IsSparse reports whether the attention is latent attention with an indexer, its own or a shared one.
func (a *Attention) IsSparse() bool { return a.IsLatent() && a.Indexer.TopK > 0 }

// HasIndexer reports whether the attention has the parameters of an indexer.
func (a *Attention) HasIndexer() bool { return a.Indexer.TopK > 0 && !a.Indexer.Shared }

// QueryRank returns the width of the query latent, or 0 if there is none.
func (a *Attention) QueryRank() int { return cmp.Or(a.Latent.QRank, a.Compressed.QRank) }

func (s sizes) indexerWidth() int                  { return s.Attention.Indexer.HeadDim }
func (s sizes) ifIndexer(axes ...int) tensor.Shape { return shapeIf(s.Attention.HasIndexer(), axes...) }

func normaliseSparse(l *Layer, hidden int) error {
	if a := &l.Attention; a.Latent.QRank == 0 || a.Window+a.Chunk > 0 {
		return errors.New("an indexer needs a query rank, and no attention window")
	}
	return cmp.Or(normaliseLatent(l, hidden), l.Attention.checkIndexer())
}

func (a *Attention) checkIndexer() error {
	x := a.Indexer
	return cmp.Or(
		inRange("the number of indexer heads", x.Heads, 1, maxSize),
		inRange("the indexer's head size", x.HeadDim, max(a.Rope.Dim, 1), maxSize/max(x.Heads, 1)),
		inRange("the number of keys that the indexer keeps", x.TopK, 1, maxSize),
		finite("the indexer's epsilon", x.NormEps),
	)
}

// checkSharedIndexers refuses a layer that has no choice of keys to share.
func (s *Spec) checkSharedIndexers() error {
	for i := range len(s.Layers) + len(s.MTP) {
		if s.Layer(i).Attention.Indexer.Shared && (i == 0 || i >= len(s.Layers) || !s.Layers[i-1].Attention.IsSparse()) {
			return errors.New("a layer shares an indexer, but follows no layer of sparse attention")
		}
	}
	return nil
}

// IndexerPeriod says which layers have an indexer, in the terms of configs and of Megatron.
// The first Offset layers have one, and then every Every-th.
type IndexerPeriod struct{ Every, Offset int }

// Shares reports whether a layer, counted from 0, has no indexer of its own.
func (p IndexerPeriod) Shares(layer int) bool { return max(layer+1-p.Offset, 0)%max(p.Every, 1) != 0 }

// IndexerPeriod returns the period that the first layers to share an indexer begin. Later layers may break it.
func (s *Spec) IndexerPeriod() IndexerPeriod {
	first := slices.IndexFunc(s.Layers, func(l Layer) bool { return l.Attention.Indexer.Shared })
	if first < 0 {
		return IndexerPeriod{Every: 1}
	}
	p := IndexerPeriod{Every: 1, Offset: first}
	for i := first; i < len(s.Layers) && s.Layers[i].Attention.Indexer.Shared; i++ {
		p.Every++
	}
	return p
}
