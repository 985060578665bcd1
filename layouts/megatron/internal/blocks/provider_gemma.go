package blocks

import (
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
)

// This file has what Megatron-Bridge's provider for Gemma 4 builds beyond what its settings say.

const gemmaPatternKey, windowedLayer, globalLayer = "interleaved_attn_pattern", "sliding_attention", "full_attention"

// gemmaTypes finishes the attention of the windowed layers, and returns that of the others.
func (a *Reader) gemmaTypes(windowed *model.Attention) model.Attention {
	if a.Number("softmax_scale", 0) != 1 {
		a.Reject("softmax_scale", "1 in Gemma 4")
	}
	windowed.KVHeads = a.Need("num_query_groups", args.MaxHeads)
	global := *windowed
	global.HeadDim, global.KVHeads = a.Need(GemmaKey, args.MaxSize), a.Size("num_global_key_value_heads", windowed.KVHeads, args.MaxHeads)
	for _, at := range []*model.Attention{windowed, &global} {
		at.Rope.Dim, at.Hybrid = at.HeadDim, model.Hybrid{ValueDim: at.HeadDim, ValueNorm: true, Unscaled: true}
	}
	global.Hybrid.ValueFromKey = a.On("attention_k_eq_v") && a.On("num_global_key_value_heads")
	global.Hybrid.StillPairs = global.HeadDim/2 - int(min(a.Number("global_rotary_percent", 0.25), 1)*float64(global.HeadDim))/2
	return global
}

// gemmaPattern says which layers have a window. It is given as each layer's type, or as how many of each type come in turn.
func (a *Reader) gemmaPattern(layers int) []bool {
	windowed := make([]bool, layers)
	runs, areRuns := pickle.AsInts(a.Values[gemmaPatternKey])
	types, _ := pickle.AsSlice(a.Values[gemmaPatternKey])
	for i := range windowed {
		switch {
		case areRuns && len(runs) == 2 && runs[0] >= 0 && runs[1] > 0 && runs[0]+runs[1] > 0:
			windowed[i] = i%(runs[0]+runs[1]) < runs[0]
		case len(types) == layers && (types[i] == windowedLayer || types[i] == globalLayer):
			windowed[i] = types[i] == windowedLayer
		default:
			a.Reject(gemmaPatternKey, "two counts, or the type of each layer")
		}
	}
	return windowed
}

func (arch *Architecture) describeGemmaAttention(s *args.Settings, global *model.Attention) {
	types := &pickle.List{}
	for _, layer := range arch.Layers {
		types.Items = append(types.Items, cond.Pick(layer.Attention.Window > 0, windowedLayer, globalLayer))
	}
	s.Record(gemmaPatternKey, types)
	s.Record(GemmaKey, global.HeadDim)
	s.Record("num_global_key_value_heads", global.KVHeads)
	s.Record("global_rotary_percent", rotaryPercent(global.HeadDim-2*global.Hybrid.StillPairs, global.HeadDim))
	s.Record("attention_k_eq_v", global.Hybrid.ValueFromKey)
	s.Record("softmax_scale", 1.0)
	s.Record("final_logit_softcapping", args.If(arch.LogitCap > 0, arch.LogitCap))
}

// readGemmaLayers comes after the blocks are read. The provider's router renormalises, whatever moe_router_pre_softmax says.
func (a *Reader) readGemmaLayers(spec *model.Spec) {
	if !a.Has(GemmaKey) {
		return
	}
	spec.ScaledEmbedding, spec.LogitCap = true, a.Number("final_logit_softcapping", 0)
	for i := range spec.Layers {
		spec.Layers[i].Sandwich, spec.Layers[i].MoE.Router.Renormalise = true, true
	}
}

// describeProvider comes after the blocks are described, and says some of that as Bridge's providers want it.
func (arch *Architecture) describeProvider(s *args.Settings) {
	switch {
	case arch.IsGemma():
		s.Record("moe_router_pre_softmax", true)
		s.Record("ffn_hidden_size", arch.MoE.Shared)
	case arch.IsMiMo():
		s.Record("moe_layer_freq", arch.Sparse()) // a list keeps the layers apart in torch_dist
	}
}

// sandwichNorms places those that follow the experts.
func (p *placer) sandwichNorms() {
	p.replicate("mlp.post_moe_layernorm.weight", model.PostRoutedNorm)
	p.replicate("mlp.post_shared_expert_layernorm.weight", model.PostSharedNorm)
	p.replicate("pre_shared_expert_layernorm.weight", model.SharedNorm)
	p.replicate("post_ffn_layernorm.weight", model.PostMLPNorm)
}
