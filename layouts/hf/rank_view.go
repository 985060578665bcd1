package hf

import (
	"fmt"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify"
)

// ranks reads the stored tensors as transformers does, on one rank. It takes the family's names,
// but nothing of the placement: what each stacked or quantised tensor means is said here again.
type ranks struct {
	spec    *model.Spec
	names   model.Names
	schemes schemes.Set
	tensors stateDict
	// computed, if set, holds the parameters, and nothing is stored.
	computed shard.Values
}

// RanksOf returns an unquantised model of a known family as one rank, for a model that no file holds.
func RanksOf(m *model.Model) verify.Ranks { return &ranks{spec: m.Spec, computed: m.Values} }

func (r *ranks) Outer() (verify.Outer, error) {
	outer := r.at(model.Param{})
	embedding, head := outer(model.Embedding), outer(model.Head)
	stored := func(role model.Role) bool {
		p := model.Param{Role: role}
		return r.tensors[r.names.Of(r.spec, p)] != nil || r.computed[p.String()] != nil
	}
	if !stored(model.Head) {
		head = embedding
	} else if !stored(model.Embedding) {
		embedding = head
	}
	collapse := verify.Share{}
	for _, role := range model.Collapse().All() {
		collapse[role] = outer(role)
	}
	return verify.Outer{Embedding: []verify.Weight{embedding}, Head: []verify.Weight{head}, Norm: outer(model.FinalNorm), Collapse: collapse}, nil
}

// Layer reads each block by its table of parameters. A new kind of block needs nothing here: only
// those that verify.Layer has fields for are put there, where callers look for them.
func (r *ranks) Layer(i int) (verify.Layer, error) {
	spec := r.spec.Layer(i)
	layer := verify.Layer{Blocks: map[model.Block][]verify.Share{}, Sublayers: make([]verify.Sublayer, spec.Sublayers())}
	for _, block := range spec.Blocks() {
		w := verify.Share{}
		for p := range r.spec.BlockParams(i, block) {
			if !p.Role.OfExpert() {
				w[p.Role] = r.at(p)(p.Role)
			}
		}
		if block.Kind == model.DeltaNetBlock && r.names.ByKeyHead {
			ungroup(spec.DeltaNet, w)
		}
		sublayer := &layer.Sublayers[block.Sublayer]
		if block.Norm == model.MLPNorm {
			sublayer.MLPNorm = w[model.MLPNorm]
		}
		switch block.Kind {
		case model.AttentionBlock, model.LatentAttentionBlock:
			sublayer.Attention = []verify.Attention{attention(w)}
		case model.MLPBlock:
			sublayer.Dense = []verify.MLP{{Gate: w[model.DenseGate], Up: w[model.DenseUp], Down: w[model.DenseDown]}}
		case model.MoEBlock:
			if layer.MoE = r.moe(i, w); spec.Join() == model.JoinHyper || spec.Sandwich || spec.MoE.Router.Hashed {
				layer.Blocks[block] = []verify.Share{w}
			}
		default:
			layer.Blocks[block] = []verify.Share{w}
		}
	}
	return layer, nil
}

// MTP implements verify.MTPRanks.
func (r *ranks) MTP(i int) (verify.MTP, error) {
	outer, err := r.Outer()
	share := verify.Share{}
	for _, role := range append(model.MTPCollapse().All(),
		model.MTPEmbeddingNorm, model.MTPHiddenNorm, model.MTPProjection, model.MTPEmbeddingProjection, model.MTPHiddenProjection, model.MTPFinalNorm) {
		share[role] = r.at(model.Param{Layer: i})(role)
	}
	return verify.MTP{Embedding: outer.Embedding, Ranks: []verify.Share{share}}, err
}

// at returns the reader of the tensors in one place. A tensor that is not stored is absent.
func (r *ranks) at(p model.Param) func(model.Role) verify.Weight {
	return func(role model.Role) verify.Weight {
		p.Role = role
		if value := r.computed[p.String()]; value != nil {
			return verify.FromValue(value)
		}
		return r.read(r.names.Of(r.spec, p), func(whole verify.Weight) verify.Weight { return whole })
	}
}

func attention(w verify.Share) verify.Attention {
	return verify.Attention{
		Norm:  w[model.AttentionNorm],
		Query: w[model.Query], Key: w[model.Key], Value: w[model.Value], Output: w[model.Output],
		QueryBias: w[model.QueryBias], KeyBias: w[model.KeyBias], ValueBias: w[model.ValueBias], OutputBias: w[model.OutputBias],
		QueryNorm: w[model.QueryNorm], KeyNorm: w[model.KeyNorm], Sinks: w[model.Sinks],
		QueryDown: w[model.QueryDown], QueryLatentNorm: w[model.QueryLatentNorm],
		KVDown: w[model.KVDown], KVLatentNorm: w[model.KVLatentNorm], KVUp: w[model.KVUp],
	}
}

func (r *ranks) moe(layer int, w verify.Share) verify.MoE {
	spec := r.spec.Layer(layer).MoE
	rank := verify.ExpertRank{Experts: make([]verify.MLP, spec.Experts), FirstZero: spec.Experts, Zeros: spec.ZeroExperts}
	for expert := range rank.Experts {
		rank.Experts[expert] = r.expert(layer, expert)
	}
	moe := verify.MoE{
		Router: w[model.RouterWeight], RouterBias: w[model.RouterBias], SelectionBias: w[model.SelectionBias],
		Ranks: []verify.ExpertRank{rank}, SharedScale: w[model.SharedScale],
		LatentDown: w[model.LatentDown], LatentUp: w[model.LatentUp],
	}
	if r.names.SelectionBiasAsRow {
		moe.SelectionBias = moe.SelectionBias.Select(0, 0)
	}
	if spec.Shared > 0 {
		moe.Shared = []verify.MLP{{Gate: w[model.SharedGate], Up: w[model.SharedUp], Down: w[model.SharedDown]}}
	}
	return moe
}

func (r *ranks) expert(layer, expert int) verify.MLP {
	form := r.names.ExpertsAt(layer)
	if form == model.PerExpert {
		w := r.at(model.Param{Layer: layer, Expert: expert})
		return verify.MLP{
			Gate: w(model.Gate), Up: w(model.Up), Down: w(model.Down),
			GateBias: w(model.GateBias), UpBias: w(model.UpBias), DownBias: w(model.DownBias),
		}
	}
	// part takes one of the expert's equal shares of the outputs.
	part := func(name string, share, shares int) verify.Weight {
		name = r.names.ExpertModule(layer) + name
		scheme := r.tensors.schemeOf(r.schemes, name)
		multipliedOnTheRight := form != model.Fused && (scheme == nil || !schemes.Packed(scheme))
		return r.read(name, func(all verify.Weight) verify.Weight {
			w := all.Select(0, expert)
			if multipliedOnTheRight && len(w.Shape()) == 2 {
				w = w.Transpose()
			}
			if form == model.Interleaved {
				return w.Step(0, share, shares)
			}
			return w.Chunk(0, share, shares)
		})
	}
	mlp := verify.MLP{Down: part("down_proj", 0, 1), DownBias: part("down_proj_bias", 0, 1)}
	if r.spec.Layer(layer).MoE.Activation.Gated() {
		mlp.Gate, mlp.Up = part("gate_up_proj", 0, 2), part("gate_up_proj", 1, 2)
		mlp.GateBias, mlp.UpBias = part("gate_up_proj_bias", 0, 2), part("gate_up_proj_bias", 1, 2)
	} else {
		mlp.Up, mlp.UpBias = part("up_proj", 0, 1), part("up_proj_bias", 0, 1)
	}
	return mlp
}

// read returns the share of a tensor that cut takes. A quantised one has all its parts cut alike.
func (r *ranks) read(name string, cut func(verify.Weight) verify.Weight) verify.Weight {
	scheme := r.tensors.schemeOf(r.schemes, name)
	if scheme == nil {
		if plain := r.tensors[name]; plain != nil && plain.Shape().Elements() > 0 {
			return cut(verify.FromValue(plain))
		}
		return verify.Weight{}
	}
	var parts []shard.Value
	for _, part := range scheme.Parts() {
		w := cut(unfolded(r.tensors[part.Name(name)], part))
		if w.Absent() || w.Err() != nil {
			return w
		}
		parts = append(parts, w)
	}
	decoded, err := shard.Decode(scheme, parts...)
	if err != nil {
		return verify.Invalid(fmt.Errorf("%s: %w", name, err))
	}
	return verify.FromValue(decoded)
}

// unfolded reads a stored part as a matrix, or a stack of them.
func unfolded(stored *shard.Stored, part schemes.Part) verify.Weight {
	if stored == nil {
		return verify.Weight{}
	}
	shape := part.Unfold(stored.Shape())
	if shape.Equal(stored.Shape()) {
		return verify.FromValue(stored)
	}
	view, err := stored.Chunks()[0].View.Reshape(shape)
	if err != nil {
		return verify.Invalid(err)
	}
	return verify.FromView(view)
}
