package rankview

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

func init() { views[model.HybridAttentionBlock] = hybridAttention }

func hybridAttention(l *layer, b model.Block) {
	spec, group := &l.spec.Attention, make([]module, len(l.group))
	for r, m := range l.group {
		group[r] = l.hybridModule(m)
	}
	for r, m := range group {
		share := verify.Share{
			model.AttentionNorm: m.get("linear_qkv.layer_norm_weight"), model.Sinks: m.get("core_attention.softmax_offset"),
			model.QueryNorm: m.get("q_layernorm.weight"), model.KeyNorm: m.get("k_layernorm.weight"),
			model.Output: m.get("linear_proj.weight"), model.PostAttentionNorm: m.get("linear_proj.post_layernorm.weight"),
		}
		if share[model.Query], share[model.Key], share[model.Value] = splitQKV(spec, group, r, "linear_qkv.weight"); spec.Hybrid.ValueFromKey {
			delete(share, model.Value)
		}
		l.give(b, share)
	}
}

// hybridModule returns a layer's attention. Gemma 4 saves it under the name of its type, and counts only the layers of that type.
func (l *layer) hybridModule(m module) module {
	if !l.Global || !l.spec.Sandwich {
		return m.child("self_attention")
	}
	windowed := l.spec.Attention.Window > 0
	if len(m.index) > 0 {
		number := 0
		for _, before := range l.Spec.Layers[:m.index[0]] {
			if (before.Attention.Window > 0) == windowed {
				number++
			}
		}
		m.index = []int{number}
	}
	if windowed {
		return m.child("self_attention_sliding")
	}
	return m.child("self_attention_global")
}

// sandwichShare has the norms and scales around the experts of a Gemma 4 layer.
func sandwichShare(m module) verify.Share {
	return verify.Share{
		model.MLPNorm: m.get("pre_mlp_layernorm.weight"), model.SharedNorm: m.get("pre_shared_expert_layernorm.weight"),
		model.RouterNorm: m.get("mlp.router.scale"), model.ExpertScale: m.get("mlp.router.per_expert_scale"),
		model.PostRoutedNorm: m.get("mlp.post_moe_layernorm.weight"), model.PostSharedNorm: m.get("mlp.post_shared_expert_layernorm.weight"),
		model.PostMLPNorm: m.get("post_ffn_layernorm.weight"), model.LayerScale: m.get("layer_scalar"),
	}
}
