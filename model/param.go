package model

import (
	"fmt"
	"iter"
	"slices"
	"strconv"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Role says what a parameter does. Matrices are unfused, unsharded and [out, in].
type Role string

// The roles outside the layers.
const (
	Embedding Role = "embedding"
	FinalNorm Role = "final norm"
	Head      Role = "head" // absent when Tied
)

// The roles of a sublayer.
const (
	AttentionNorm   Role = "attention norm"
	Query           Role = "query" // from the query latent, if there is one
	Key             Role = "key"
	Value           Role = "value"
	Output          Role = "attention output"
	QueryBias       Role = "query bias"
	KeyBias         Role = "key bias"
	ValueBias       Role = "value bias"
	OutputBias      Role = "attention output bias"
	QueryNorm       Role = "query norm"
	KeyNorm         Role = "key norm"
	Sinks           Role = "sinks"
	QueryDown       Role = "query down"
	QueryLatentNorm Role = "query latent norm"
	KVDown          Role = "kv down" // the latent's rows, then those of the key's rotated part
	KVLatentNorm    Role = "kv latent norm"
	KVUp            Role = "kv up" // for each head: the key's unrotated part, then the value
	MLPNorm         Role = "mlp norm"
	DenseGate       Role = "dense gate"
	DenseUp         Role = "dense up"
	DenseDown       Role = "dense down"
)

// The roles of a layer's MoE block and of a multi-token-prediction layer.
const (
	RouterWeight     Role = "router"
	RouterBias       Role = "router bias"
	SelectionBias    Role = "selection bias"
	SharedGate       Role = "shared gate"
	SharedUp         Role = "shared up"
	SharedDown       Role = "shared down"
	SharedScale      Role = "shared scale"
	MTPEmbeddingNorm Role = "mtp embedding norm"
	MTPHiddenNorm    Role = "mtp hidden norm"
	MTPProjection    Role = "mtp projection"
	MTPFinalNorm     Role = "mtp final norm"
)

// The roles of a routed expert.
const (
	Gate     Role = "gate"
	Up       Role = "up"
	Down     Role = "down"
	GateBias Role = "gate bias"
	UpBias   Role = "up bias"
	DownBias Role = "down bias"
)

var (
	outerRoles    = []Role{Embedding, FinalNorm, Head}
	sublayerRoles = []Role{
		AttentionNorm, Query, Key, Value, Output, QueryBias, KeyBias, ValueBias, OutputBias, QueryNorm, KeyNorm, Sinks,
		QueryDown, QueryLatentNorm, KVDown, KVLatentNorm, KVUp, MLPNorm, DenseGate, DenseUp, DenseDown,
	}
	layerRoles = []Role{
		RouterWeight, RouterBias, SelectionBias, SharedGate, SharedUp, SharedDown, SharedScale,
		MTPEmbeddingNorm, MTPHiddenNorm, MTPProjection, MTPFinalNorm,
	}
	expertRoles = []Role{Gate, Up, Down, GateBias, UpBias, DownBias}
)

// Roles returns every role.
func Roles() []Role { return slices.Concat(outerRoles, sublayerRoles, layerRoles, expertRoles) }

// State tells apart the tensors that one parameter may have. The zero value is the weight itself.
type State string

// A quantised parameter has these two states in place of its weight.
const (
	Codes  State = "codes"
	Scales State = "scales"
)

// Param identifies a logical parameter. Fields that do not apply to its role are zero.
type Param struct {
	Role                    Role
	Layer, Sublayer, Expert int
	State                   State
}

// String returns the parameter's name in a Model's Values, such as "layer 3 expert 5 gate".
func (p Param) String() string {
	name := make([]byte, 0, 48)
	if p.Role != Embedding && p.Role != FinalNorm && p.Role != Head {
		name = append(strconv.AppendInt(append(name, "layer "...), int64(p.Layer), 10), ' ')
	} else {
		name = append(name, "model "...)
	}
	if p.Sublayer > 0 {
		name = append(strconv.AppendInt(append(name, "sublayer "...), int64(p.Sublayer), 10), ' ')
	}
	if p.Role.OfExpert() {
		name = append(strconv.AppendInt(append(name, "expert "...), int64(p.Expert), 10), ' ')
	}
	name = append(name, p.Role...)
	if p.State != "" {
		name = append(append(name, ' '), p.State...)
	}
	return string(name)
}

// OfExpert reports whether each routed expert has a parameter in this role.
func (r Role) OfExpert() bool {
	return r == Gate || r == Up || r == Down || r == GateBias || r == UpBias || r == DownBias
}

// Params yields the weight of every parameter, layer by layer.
func (s *Spec) Params() iter.Seq[Param] {
	return func(yield func(Param) bool) {
		more := true
		each := func(at Param, roles []Role) {
			for _, at.Role = range roles {
				more = more && (!s.Has(at) || yield(at))
			}
		}
		each(Param{}, outerRoles)
		for i := 0; more && i < len(s.Layers)+len(s.MTP); i++ {
			for sublayer := range s.Layer(i).Sublayers() {
				each(Param{Layer: i, Sublayer: sublayer}, sublayerRoles)
			}
			each(Param{Layer: i}, layerRoles)
			for expert := range s.Layer(i).MoE.Experts {
				each(Param{Layer: i, Expert: expert}, expertRoles)
			}
		}
	}
}

// Has reports whether the architecture has the parameter.
func (s *Spec) Has(p Param) bool { return s.Shape(p) != nil }

// Expr returns the parameter's weight as a placement expression.
func (s *Spec) Expr(p Param) shard.Expr {
	shape := s.Shape(p)
	if shape == nil {
		return shard.Invalid(fmt.Errorf("the architecture has no %v", p))
	}
	return shard.Param(p.String(), shape)
}

// Shape returns the shape of the parameter's weight, or nil if the architecture has none.
func (s *Spec) Shape(p Param) tensor.Shape {
	switch p.Role {
	case Embedding:
		return tensor.Shape{s.Vocab, s.Hidden}
	case Head:
		return shapeIf(!s.Tied, s.Vocab, s.Hidden)
	case FinalNorm:
		return tensor.Shape{s.Hidden}
	}
	if p.Layer < 0 || p.Layer >= len(s.Layers)+len(s.MTP) || p.Sublayer >= s.Layer(p.Layer).Sublayers() {
		return nil
	}
	layer := s.Layer(p.Layer)
	switch p.Role {
	case AttentionNorm, MLPNorm:
		return tensor.Shape{s.Hidden}
	case DenseGate, DenseUp:
		return shapeIf(layer.Dense > 0, layer.Dense, s.Hidden)
	case DenseDown:
		return shapeIf(layer.Dense > 0, s.Hidden, layer.Dense)
	case MTPEmbeddingNorm, MTPHiddenNorm, MTPFinalNorm:
		return shapeIf(p.Layer >= len(s.Layers), s.Hidden)
	case MTPProjection:
		return shapeIf(p.Layer >= len(s.Layers), s.Hidden, 2*s.Hidden)
	}
	if p.Expert >= 0 && p.Expert < layer.MoE.Experts {
		if shape := layer.MoE.shape(p.Role, s.Hidden); shape != nil {
			return shape
		}
	}
	return layer.Attention.shape(p.Role, s.Hidden)
}

func (m *MoE) shape(role Role, hidden int) tensor.Shape {
	routed := m.Experts + m.ZeroExperts
	switch role {
	case Gate, Up:
		return shapeIf(role == Up || m.Activation.Gated(), m.Width, hidden)
	case Down:
		return tensor.Shape{hidden, m.Width}
	case GateBias, UpBias:
		return shapeIf(m.Bias && (role == UpBias || m.Activation.Gated()), m.Width)
	case DownBias:
		return shapeIf(m.Bias, hidden)
	case RouterWeight:
		return tensor.Shape{routed, hidden}
	case RouterBias:
		return shapeIf(m.Router.LogitBias, routed)
	case SelectionBias:
		return shapeIf(m.Router.SelectionBias, routed)
	case SharedGate, SharedUp:
		return shapeIf(m.Shared > 0, m.Shared, hidden)
	case SharedDown:
		return shapeIf(m.Shared > 0, hidden, m.Shared)
	case SharedScale:
		return shapeIf(m.SharedScale, 1, hidden)
	}
	return nil
}

func (a *Attention) shape(role Role, hidden int) tensor.Shape {
	queries, keys, latent := a.Heads*a.HeadDim, a.KVHeads*a.HeadDim, a.Latent
	switch role {
	case Query:
		if latent.QRank > 0 {
			return tensor.Shape{queries, latent.QRank}
		}
		return tensor.Shape{queries, hidden}
	case Key, Value:
		return shapeIf(!a.IsLatent(), keys, hidden)
	case Output:
		return tensor.Shape{hidden, a.Heads * a.ValueDim()}
	case QueryBias:
		return shapeIf(a.QKVBias, queries)
	case KeyBias, ValueBias:
		return shapeIf(a.QKVBias, keys)
	case OutputBias:
		return shapeIf(a.OutBias, hidden)
	case QueryNorm:
		return a.normShape(queries)
	case KeyNorm:
		return a.normShape(keys)
	case Sinks:
		return shapeIf(a.Sinks, a.Heads)
	case QueryDown:
		return shapeIf(latent.QRank > 0, latent.QRank, hidden)
	case QueryLatentNorm:
		return shapeIf(latent.QRank > 0, latent.QRank)
	case KVDown:
		return shapeIf(a.IsLatent(), latent.KVRank+a.Rope.Dim, hidden)
	case KVLatentNorm:
		return shapeIf(a.IsLatent(), latent.KVRank)
	case KVUp:
		return shapeIf(a.IsLatent(), a.Heads*(a.HeadDim-a.Rope.Dim+latent.ValueDim), latent.KVRank)
	}
	return nil
}

func (a *Attention) normShape(allHeads int) tensor.Shape {
	if a.QKNorm == QKNormAllHeads {
		return tensor.Shape{allHeads}
	}
	return shapeIf(a.QKNorm == QKNormPerHead, a.HeadDim)
}

func shapeIf(present bool, sizes ...int) tensor.Shape {
	if !present {
		return nil
	}
	return sizes
}
