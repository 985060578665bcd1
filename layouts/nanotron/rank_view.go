package nanotron

import (
	"fmt"

	"github.com/moeckpt/moeckpt/verify"
)

// ranks reads the stored tensors as nanotron's forward pass does. Like nanotron on the grid that
// saved them, it goes by each file's rank and never by its slice records. It shares no code with the
// placement, names included.
type ranks struct {
	config *modelConfig
	files  map[string][]weightFile
}

// shards returns each rank's tensor: expert rank by expert rank, tensor ranks fastest.
func (r ranks) shards(name string) []verify.Weight {
	var weights []verify.Weight
	for _, file := range r.files["model."+name] {
		weights = append(weights, verify.FromView(file.view))
	}
	return weights
}

// on returns a tensor rank's tensor, or no weight if the model has none of that name.
func (r ranks) on(tensorRank int, name string) verify.Weight {
	files := r.files["model."+name]
	if len(files) == 0 {
		return verify.Weight{}
	}
	return verify.FromView(files[min(tensorRank, len(files)-1)].view)
}

func (r ranks) Outer() (verify.Outer, error) {
	outer := verify.Outer{
		Embedding: r.shards("token_position_embeddings.pp_block.token_embedding.weight"),
		Head:      r.shards("lm_head.pp_block.weight"),
		Norm:      r.on(0, "final_layer_norm.pp_block.weight"),
	}
	if r.config.Qwen.Is && r.config.Tied {
		outer.Head = outer.Embedding
	}
	return outer, nil
}

func (r ranks) Layer(i int) (verify.Layer, error) {
	at := fmt.Sprintf("decoder.%d.pp_block.", i)
	sublayer := verify.Sublayer{
		Attention: r.attention(at),
		MLPNorm:   r.on(0, at+"post_attention_layernorm.weight"),
		Dense:     r.gatedMLP(at + "mlp."),
		Pairing:   verify.PairHalves,
	}
	if q := r.config.Qwen; r.config.Llamoe.Is || q.Interleaved != nil && *q.Interleaved {
		sublayer.Pairing = verify.PairAdjacent
	}
	layer := verify.Layer{Sublayers: []verify.Sublayer{sublayer}}
	if r.config.Llamoe.Is {
		layer.MoE = r.droplessMoE(at+"block_sparse_moe.", len(sublayer.Attention))
	} else if len(sublayer.Dense) == 0 {
		layer.MoE = r.groupedMoE(at + "mlp.")
	}
	return layer, nil
}

// attention splits each rank's projection into its queries, then its keys, then its values.
func (r ranks) attention(at string) []verify.Attention {
	projections := r.shards(at + "attn.qkv_proj.weight")
	var blocks []verify.Attention
	for t, qkv := range projections {
		q := r.config.Hidden / len(projections)
		kv := q * r.config.KVHeads / r.config.Heads
		bias := r.on(t, at+"attn.qkv_proj.bias")
		blocks = append(blocks, verify.Attention{
			Norm:  r.on(t, at+"input_layernorm.weight"),
			Query: qkv.Narrow(0, 0, q), Key: qkv.Narrow(0, q, kv), Value: qkv.Narrow(0, q+kv, kv),
			QueryBias: bias.Narrow(0, 0, q), KeyBias: bias.Narrow(0, q, kv), ValueBias: bias.Narrow(0, q+kv, kv),
			Output: r.on(t, at+"attn.o_proj.weight"),
		})
	}
	return blocks
}

// gatedMLP takes the first half of each rank's projection for the gate.
func (r ranks) gatedMLP(at string) []verify.MLP {
	var mlps []verify.MLP
	for t, merged := range r.shards(at + "gate_up_proj.weight") {
		mlps = append(mlps, verify.MLP{Gate: merged.Chunk(0, 0, 2), Up: merged.Chunk(0, 1, 2), Down: r.on(t, at+"down_proj.weight")})
	}
	return mlps
}

// groupedMoE is Qwen2-MoE's block. Every rank has all experts and multiplies from the right: x @ merged[e].
func (r ranks) groupedMoE(at string) verify.MoE {
	gateUp, down := r.on(0, at+"experts.merged_gate_up_proj"), r.on(0, at+"experts.merged_down_proj")
	experts := make([]verify.MLP, r.config.Qwen.MoE.Experts)
	for e := range experts {
		merged := gateUp.Select(0, e).Transpose()
		experts[e] = verify.MLP{Gate: merged.Chunk(0, 0, 2), Up: merged.Chunk(0, 1, 2), Down: down.Select(0, e).Transpose()}
	}
	return verify.MoE{
		Router:      r.on(0, at+"router.weight"),
		Ranks:       []verify.ExpertRank{{Experts: experts}},
		Shared:      r.gatedMLP(at + "shared_expert."),
		SharedScale: r.on(0, at+"shared_expert_gate.weight"),
	}
}

// droplessMoE is llamoe's block. An expert rank gathers its tensor ranks' rows, and computes
// gelu(x @ w1.T) @ w2 block-sparsely. With one tensor rank the first product is x @ w1.
func (r ranks) droplessMoE(at string, tp int) verify.MoE {
	moe := verify.MoE{Router: r.on(0, at+"gate.layer.weight"), Bin: blockRows}
	w1, w2 := r.shards(at+"experts.mlp.w1.module.weight"), r.shards(at+"experts.mlp.w2.module.weight")
	if r.config.Llamoe.Experts == 1 {
		for t := range w1 {
			moe.Ranks = append(moe.Ranks, verify.ExpertRank{Experts: []verify.MLP{{Up: w1[t], Down: w2[t]}}})
		}
		return moe
	}
	ep := len(w1) / tp
	local := r.config.Llamoe.Experts / ep
	for x := range ep {
		up, down := verify.Join(0, w1[x*tp:(x+1)*tp]...), verify.Join(0, w2[x*tp:(x+1)*tp]...)
		if tp == 1 {
			up = up.Transpose()
		}
		expertRank := verify.ExpertRank{First: x * local}
		for e := range local {
			expertRank.Experts = append(expertRank.Experts, verify.MLP{Up: up.Chunk(0, e, local), Down: down.Chunk(0, e, local).Transpose()})
		}
		moe.Ranks = append(moe.Ranks, expertRank)
	}
	return moe
}
