package nanotron

import (
	"fmt"
	"iter"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// parameter says what one of nanotron's parameters holds, and how ranks share it.
type parameter struct {
	name string
	// ppBlock counts what nanotron assigns to stages: the embedding, each layer, the final norm, then the head.
	ppBlock int
	// chunks are joined along axis. Each rank holds its share of every chunk, in order.
	chunks  []shard.Expr
	axis    int
	sharing sharing
	// flippedAlone marks a matrix that is stored transposed when there is one tensor rank, although
	// its metadata goes on describing it untransposed.
	flippedAlone bool
	dtype        tensor.DType
}

type sharing int

const (
	replicated sharing = iota
	overTensorRanks
	overAllRanks // expert ranks, then tensor ranks
)

func whole(name string, e shard.Expr) parameter {
	return parameter{name: name, chunks: []shard.Expr{e}}
}

func split(name string, axis int, chunks ...shard.Expr) parameter {
	return parameter{name: name, chunks: chunks, axis: axis, sharing: overTensorRanks}
}

func (p parameter) expr() shard.Expr { return shard.Concat(p.axis, p.chunks...) }

// fileName returns the name of the parameter's first file on a grid, on stage 0 and not doubled.
func (p parameter) fileName(grid layouts.Grid) fileName {
	name := fileName{parameter: p.name}
	if p.sharing != replicated {
		name.pp.of, name.tp.of = grid.PP, grid.TP
	}
	if p.sharing == overAllRanks && grid.EP > 1 {
		name.ep.of = grid.EP
	}
	return name
}

// flipped reports whether a file holds its shard transposed. Only the name tells: the shard may be square.
func (p parameter) flipped(name fileName) bool { return p.flippedAlone && name.tp.of <= 1 }

// share returns what a rank holds, and where that lies in the whole parameter.
func (p parameter) share(r rank) (shard.Expr, []pair) {
	var parts []shard.Expr
	var pairs []pair
	local, global := 0, 0
	for _, chunk := range p.chunks {
		part := shard.Split(chunk, p.axis, r.index, r.of)
		if part.Err() != nil {
			return part, nil
		}
		box, size := tensor.Whole(part.Shape()), part.Shape()[p.axis]
		parts = append(parts, part)
		pairs = append(pairs, pair{box.With(p.axis, local, size), box.With(p.axis, global+r.index*size, size)})
		local, global = local+size, global+size*r.of
	}
	return shard.Concat(p.axis, parts...), pairs
}

// placement is the one statement of where the logical parameters sit, for reading and for writing.
type placement struct {
	config *modelConfig
	spec   *model.Spec
	// fill is the vocabulary's padding when writing. Reading leaves it nil, and binds the stored rows.
	fill *padding.Fill
}

const (
	embeddingName = "token_position_embeddings.pp_block.token_embedding.weight"
	headName      = "lm_head.pp_block.weight"
)

// parameters goes layer by layer, so that a config which claims an enormous model costs nothing
// beyond its first missing tensor.
func (pl placement) parameters() iter.Seq[parameter] {
	return func(yield func(parameter) bool) {
		for block := range len(pl.spec.Layers) + 3 {
			prefix, parameters := pl.ppBlock(block)
			for _, p := range parameters {
				p.name, p.ppBlock = prefix+p.name, block
				if !yield(p) {
					return
				}
			}
		}
	}
}

func (pl placement) ppBlock(block int) (prefix string, parameters []parameter) {
	vocabulary := func(name string, role model.Role) parameter {
		if pl.fill == nil {
			return split(name, 0, padding.Stored(pl.spec, role, pl.config.Vocab))
		}
		return split(name, 0, pl.fill.Expr(pl.spec, role, pl.config.Vocab))
	}
	switch layer := block - 1; {
	case block == 0:
		return "model.", []parameter{vocabulary(embeddingName, model.Embedding)}
	case layer < len(pl.spec.Layers):
		for _, b := range pl.spec.Layers[layer].Blocks() {
			parameters = append(parameters, blockPlacements[b.Kind](layerPlacement{pl, layer})...)
		}
		return fmt.Sprintf("model.decoder.%d.pp_block.", layer), parameters
	case layer == len(pl.spec.Layers):
		parameters = []parameter{whole("final_layer_norm.pp_block.weight", pl.spec.Expr(model.Param{Role: model.FinalNorm}))}
	case !pl.spec.Tied:
		parameters = []parameter{vocabulary(headName, model.Head)}
	}
	return "model.", parameters
}

// blockPlacements has the kinds of block that nanotron holds. checkBlocks refuses any other.
var blockPlacements = map[model.BlockKind]func(layerPlacement) []parameter{
	model.AttentionBlock: layerPlacement.attention,
	model.MLPBlock: func(l layerPlacement) []parameter {
		return l.swiGLU("mlp.", model.DenseGate, model.DenseUp, model.DenseDown)
	},
	model.MoEBlock: layerPlacement.moe,
}

type layerPlacement struct {
	placement
	layer int
}

func (l layerPlacement) of(role model.Role) shard.Expr {
	return l.spec.Expr(model.Param{Role: role, Layer: l.layer})
}

// experts returns every expert's matrix in a role, after orient.
func (l layerPlacement) experts(role model.Role, orient func(shard.Expr) shard.Expr) []shard.Expr {
	matrices := make([]shard.Expr, l.spec.Layers[l.layer].MoE.Experts)
	for e := range matrices {
		matrices[e] = orient(l.spec.Expr(model.Param{Role: role, Layer: l.layer, Expert: e}))
	}
	return matrices
}

func asItIs(e shard.Expr) shard.Expr { return e }

// attention includes the layer's second norm, which every nanotron layer has.
func (l layerPlacement) attention() []parameter {
	a := l.spec.Layers[l.layer].Attention
	qkv := func(name string, query, key, value model.Role) parameter {
		return split(name, 0, l.rotary(l.of(query), a.Heads), l.rotary(l.of(key), a.KVHeads), l.of(value))
	}
	parameters := []parameter{
		whole("input_layernorm.weight", l.of(model.AttentionNorm)),
		qkv("attn.qkv_proj.weight", model.Query, model.Key, model.Value),
		split("attn.o_proj.weight", 1, l.of(model.Output)),
		whole("post_attention_layernorm.weight", l.of(model.MLPNorm)),
	}
	if a.QKVBias {
		parameters = append(parameters, qkv("attn.qkv_proj.bias", model.QueryBias, model.KeyBias, model.ValueBias))
	}
	return parameters
}

// rotary orders rows for nanotron's RoPE. The logical model turns row i of a head with row i + D/2;
// the interleaved convention keeps those two side by side.
func (l layerPlacement) rotary(rows shard.Expr, heads int) shard.Expr {
	if !l.config.interleaved() {
		return rows
	}
	parts := make([]shard.Expr, heads)
	for h := range parts {
		parts[h] = shard.Interleave(0, shard.Split(rows, 0, 2*h, 2*heads), shard.Split(rows, 0, 2*h+1, 2*heads))
	}
	return shard.Concat(0, parts...)
}

func (l layerPlacement) moe() []parameter {
	if l.config.Llamoe.Is {
		return l.llamoeBlock()
	}
	router := whole("mlp.router.weight", l.of(model.RouterWeight))
	router.dtype = tensor.F32
	stacked := func(role model.Role) shard.Expr { return shard.Stack(l.experts(role, shard.Transpose)...) }
	parameters := []parameter{
		router,
		whole("mlp.experts.merged_gate_up_proj", shard.Concat(2, stacked(model.Gate), stacked(model.Up))),
		whole("mlp.experts.merged_down_proj", stacked(model.Down)),
	}
	if l.spec.Layers[l.layer].MoE.Shared > 0 {
		parameters = append(parameters, whole("mlp.shared_expert_gate.weight", l.of(model.SharedScale)))
		parameters = append(parameters, l.swiGLU("mlp.shared_expert.", model.SharedGate, model.SharedUp, model.SharedDown)...)
	}
	return parameters
}

func (l layerPlacement) swiGLU(prefix string, gate, up, down model.Role) []parameter {
	return []parameter{
		split(prefix+"gate_up_proj.weight", 0, l.of(gate), l.of(up)),
		split(prefix+"down_proj.weight", 1, l.of(down)),
	}
}

const (
	llamoeUp   = "block_sparse_moe.experts.mlp.w1.module.weight"
	llamoeDown = "block_sparse_moe.experts.mlp.w2.module.weight"
)

// llamoeBlock stacks the experts' rows. Ranks cut the stack, not each expert, so a shard may hold
// several experts or a part of one. A lone expert is an ordinary tensor-parallel MLP.
func (l layerPlacement) llamoeBlock() []parameter {
	router := whole("block_sparse_moe.gate.layer.weight", l.of(model.RouterWeight))
	if l.config.Llamoe.Experts == 1 {
		return []parameter{router, split(llamoeUp, 0, l.of(model.Up)), split(llamoeDown, 1, l.of(model.Down))}
	}
	up := split(llamoeUp, 0, shard.Concat(0, l.experts(model.Up, asItIs)...))
	down := split(llamoeDown, 0, shard.Concat(0, l.experts(model.Down, shard.Transpose)...))
	up.sharing, down.sharing, up.flippedAlone = overAllRanks, overAllRanks, true
	return []parameter{router, up, down}
}
