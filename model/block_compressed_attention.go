package model

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// CompressedAttentionBlock is DeepSeek-V4's attention: over a window of tokens, and over pools of all before.
const CompressedAttentionBlock BlockKind = "compressed attention"

// Compressed describes attention with one head that is both key and value, and with sinks. Queries come
// from a latent, and get a weightless norm. RoPE turns the last channels, and is undone on the output.
type Compressed struct {
	QRank int
	// The heads' outputs form Groups equal runs. Each is projected to GroupRank before the output projection.
	Groups, GroupRank int
	// A compressor makes one more key of every Pool tokens. 0 is no compressor.
	Pool int
}

// IndexedPool is the Pool at which each key also draws on the pool before, and an Indexer chooses among the keys.
const IndexedPool = 4

// IsCompressed reports whether the attention is of the kind CompressedAttentionBlock.
func (a *Attention) IsCompressed() bool { return a.Compressed.Groups > 0 }

// Overlap returns how many pools make one key.
func (c Compressed) Overlap() int {
	if c.Pool == IndexedPool {
		return 2
	}
	return 1
}

// The roles that compressed attention adds to those of latent attention.
const (
	GroupOutput    Role = "group output" // one group's rows after another
	AttentionSinks Role = "attention sinks"

	// Where pools overlap, the first half of the channels serves the next pool, and the second the token's own.
	CompressorValue Role = "compressor value"
	CompressorGate  Role = "compressor gate"
	CompressorBias  Role = "compressor bias" // added to the gates, with a row for each place in a pool
	CompressorNorm  Role = "compressor norm"

	IndexerCompressorValue Role = "indexer compressor value"
	IndexerCompressorGate  Role = "indexer compressor gate"
	IndexerCompressorBias  Role = "indexer compressor bias"
	IndexerCompressorNorm  Role = "indexer compressor norm"
)

// Compressor lists the roles of one compressor.
type Compressor struct{ Value, Gate, Bias, Norm Role }

// KeyCompressor returns the roles that make the attention's pooled keys.
func KeyCompressor() Compressor {
	return Compressor{CompressorValue, CompressorGate, CompressorBias, CompressorNorm}
}

// IndexerCompressor returns the roles that make the indexer's keys.
func IndexerCompressor() Compressor {
	return Compressor{IndexerCompressorValue, IndexerCompressorGate, IndexerCompressorBias, IndexerCompressorNorm}
}

var compressedAttentionDef = blockDef{
	kind:      CompressedAttentionBlock,
	mixer:     true,
	in:        func(l *Layer) bool { return l.Attention.IsCompressed() },
	field:     attentionDef.field,
	normalise: normaliseCompressed,
	splits:    func(*Layer) Splits { return Splits{TP: 1} },
	params: slices.Concat([]paramDef{
		{AttentionNorm, ClassNorm, inAttentionNorm, "weight", hiddenVector},
		{QueryDown, ClassProjection, inAttention, "wq_a.weight", func(s sizes) tensor.Shape { return shape(s.Attention.QueryRank(), s.hidden) }},
		{QueryLatentNorm, ClassNorm, inAttention, "q_norm.weight", func(s sizes) tensor.Shape { return shape(s.Attention.QueryRank()) }},
		{Query, ClassProjection, inAttention, "wq_b.weight", func(s sizes) tensor.Shape { return shape(s.Attention.queries(), s.Attention.QueryRank()) }},
		{KVDown, ClassProjection, inAttention, "wkv.weight", func(s sizes) tensor.Shape { return shape(s.Attention.HeadDim, s.hidden) }},
		{KVLatentNorm, ClassNorm, inAttention, "kv_norm.weight", func(s sizes) tensor.Shape { return shape(s.Attention.HeadDim) }},
		{AttentionSinks, ClassFloat32, inAttention, "attn_sink", func(s sizes) tensor.Shape { return shape(s.Attention.Heads) }},
		{GroupOutput, ClassProjection, inAttention, "wo_a.weight", func(s sizes) tensor.Shape {
			return shape(s.groupOutputs(), s.Attention.queries()/s.Attention.Compressed.Groups)
		}},
		{Output, ClassProjection, inAttention, "wo_b.weight", func(s sizes) tensor.Shape { return shape(s.hidden, s.groupOutputs()) }},
	},
		KeyCompressor().params("compressor.", func(a *Attention) int { return a.HeadDim }),
		indexerQueryParams,
		IndexerCompressor().params("indexer.compressor.", func(a *Attention) int { return a.Indexer.HeadDim }),
		MixerHyper().params(inLayer, "hc_attn_", blockHyperSizes),
	),
}

func (s sizes) groupOutputs() int {
	return s.Attention.Compressed.Groups * s.Attention.Compressed.GroupRank
}

// params declares a compressor whose keys have the given width. 0 is none.
func (c Compressor) params(path string, width func(*Attention) int) []paramDef {
	present := func(s sizes) bool { return s.Attention.Compressed.Pool > 0 && width(&s.Attention) > 0 }
	channels := func(s sizes) int { return s.Attention.Compressed.Overlap() * width(&s.Attention) }
	projection := func(s sizes) tensor.Shape { return shapeIf(present(s), channels(s), s.hidden) }
	return []paramDef{
		{c.Value, ClassMatrix, inAttention, path + "wkv.weight", projection},
		{c.Gate, ClassMatrix, inAttention, path + "wgate.weight", projection},
		{c.Bias, ClassFloat32, inAttention, path + "ape", func(s sizes) tensor.Shape { return shapeIf(present(s), s.Attention.Compressed.Pool, channels(s)) }},
		{c.Norm, ClassNorm, inAttention, path + "norm.weight", func(s sizes) tensor.Shape { return shapeIf(present(s), width(&s.Attention)) }},
	}
}

const maxPool = 1 << 12

func normaliseCompressed(l *Layer, _ int) error {
	given, c := l.Attention, l.Attention.Compressed
	l.Attention = Attention{
		Heads: given.Heads, KVHeads: 1, HeadDim: given.HeadDim, Window: given.Window, Bidirectional: given.Bidirectional, Rope: given.Rope, Compressed: c,
	}
	a := &l.Attention
	if c.Pool == IndexedPool {
		a.Indexer = Indexer{Heads: given.Indexer.Heads, HeadDim: given.Indexer.HeadDim, TopK: given.Indexer.TopK}
		if err := a.checkIndexer(); err != nil {
			return err
		}
	}
	if err := cmp.Or(
		a.normalise(),
		inRange("the attention window", a.Window, 1, maxLength),
		inRange("the query rank", c.QRank, 1, maxSize),
		inRange("the number of output groups", c.Groups, 1, maxSize),
		inRange("the output groups' rank", c.GroupRank, 1, maxSize/c.Groups),
		inRange("the compressor's pool", c.Pool, 0, maxPool),
	); err != nil {
		return err
	}
	if a.queries()%c.Groups != 0 {
		return fmt.Errorf("%d output groups do not divide the heads' %d channels", c.Groups, a.queries())
	}
	return nil
}
