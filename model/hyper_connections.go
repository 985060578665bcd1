package model

import (
	"cmp"
	"errors"

	"github.com/moeckpt/moeckpt/tensor"
)

// JoinHyper keeps several residual streams. From them, normed, each block's hyper-connection computes for
// each token how the block reads them, how it writes to them, and how they mix.
const JoinHyper Join = "hyper-connection"

// Hyper describes hyper-connections. The zero value is none. All layers of a model have the same.
type Hyper struct {
	Streams int
	// Iterations of Sinkhorn's algorithm make the rows and the columns of the mixing matrix add up to 1.
	Iterations int
	Eps        float64
}

// The roles of hyper-connections. With n streams a block's weight and bias have n rows for reading, n for
// writing and n*n for mixing, and its scale has one factor for each of the three. A collapse only reads.
const (
	MixerHyperWeight Role = "attention hyper-connection weight"
	MixerHyperBias   Role = "attention hyper-connection bias"
	MixerHyperScale  Role = "attention hyper-connection scale"

	MLPHyperWeight Role = "mlp hyper-connection weight"
	MLPHyperBias   Role = "mlp hyper-connection bias"
	MLPHyperScale  Role = "mlp hyper-connection scale"

	CollapseWeight Role = "collapse weight"
	CollapseBias   Role = "collapse bias"
	CollapseScale  Role = "collapse scale"

	MTPCollapseWeight Role = "mtp collapse weight"
	MTPCollapseBias   Role = "mtp collapse bias"
	MTPCollapseScale  Role = "mtp collapse scale"
)

// With hyper-connections an MTP layer has these in place of MTPProjection. The second applies to each stream.
const (
	MTPEmbeddingProjection Role = "mtp embedding projection"
	MTPHiddenProjection    Role = "mtp hidden projection"
)

// HyperRoles lists the roles of one hyper-connection, or of one collapse of the streams into one.
type HyperRoles struct{ Weight, Bias, Scale Role }

// MixerHyper returns the roles of a mixer's hyper-connection.
func MixerHyper() HyperRoles { return HyperRoles{MixerHyperWeight, MixerHyperBias, MixerHyperScale} }

// MLPHyper returns the roles of a feed-forward block's hyper-connection.
func MLPHyper() HyperRoles { return HyperRoles{MLPHyperWeight, MLPHyperBias, MLPHyperScale} }

// Collapse returns the roles that make one stream of all before the final norm.
func Collapse() HyperRoles { return HyperRoles{CollapseWeight, CollapseBias, CollapseScale} }

// MTPCollapse returns those that do so in an MTP layer.
func MTPCollapse() HyperRoles {
	return HyperRoles{MTPCollapseWeight, MTPCollapseBias, MTPCollapseScale}
}

// Hyper returns the roles of the block's hyper-connection. They are among its parameters, if the layer has them.
func (b Block) Hyper() HyperRoles {
	if b.IsMixer() {
		return MixerHyper()
	}
	return MLPHyper()
}

// All returns the three roles.
func (h HyperRoles) All() []Role { return []Role{h.Weight, h.Bias, h.Scale} }

// Streams returns the number of residual streams.
func (s *Spec) Streams() int {
	if len(s.Layers) == 0 {
		return 1
	}
	return max(s.Layers[0].Hyper.Streams, 1)
}

func (s sizes) isHyper() bool { return s.spec.Streams() > 1 }

func blockHyperSizes(streams int) (rows, scales int) { return (2 + streams) * streams, 3 }
func collapseSizes(streams int) (rows, scales int)   { return streams, 1 }

func (h HyperRoles) params(in module, prefix string, sizesOf func(streams int) (rows, scales int)) []paramDef {
	rows := func(s sizes) int {
		rows, _ := sizesOf(s.spec.Streams())
		return rows
	}
	_, scales := sizesOf(1)
	return []paramDef{
		{h.Weight, ClassFloat32, in, prefix + "fn", func(s sizes) tensor.Shape { return shapeIf(s.isHyper(), rows(s), s.spec.Streams()*s.hidden) }},
		{h.Bias, ClassFloat32, in, prefix + "base", func(s sizes) tensor.Shape { return shapeIf(s.isHyper(), rows(s)) }},
		{h.Scale, ClassFloat32, in, prefix + "scale", func(s sizes) tensor.Shape { return shapeIf(s.isHyper(), scales) }},
	}
}

var hyperPredictionParams = append([]paramDef{
	{MTPEmbeddingProjection, ClassProjection, inLayer, "e_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.isHyper(), s.hidden, s.hidden) }},
	{MTPHiddenProjection, ClassProjection, inLayer, "h_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.isHyper(), s.hidden, s.hidden) }},
}, MTPCollapse().params(inLayer, "hc_head_", collapseSizes)...)

const maxStreams, maxSinkhornIterations = 1 << 6, 1 << 10

func (s *Spec) checkHyper() error {
	h := s.Layers[0].Hyper
	for i := range len(s.Layers) + len(s.MTP) {
		if l := s.Layer(i); l.Hyper != h || h != (Hyper{}) && (!compressedAttentionDef.in(l) || !moeDef.in(l) || l.Double) {
			return errors.New("hyper-connections need every layer to have the same, around compressed attention and an MoE block")
		}
	}
	if h == (Hyper{}) {
		return nil
	}
	return cmp.Or(
		inRange("the number of residual streams", h.Streams, 2, min(maxStreams, maxSize/s.Hidden)),
		inRange("the number of Sinkhorn iterations", h.Iterations, 1, maxSinkhornIterations),
		finite("the hyper-connections' epsilon", h.Eps),
	)
}
