package megatron

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/model"
)

// describe says the architecture. A size of zero is one that is not known, and is left unset.
func (arch *architecture) describe(s *settings, k kind) {
	s.add("num_layers", len(arch.Layers))
	s.add("hidden_size", arch.Hidden)
	s.add("ffn_hidden_size", cmp.Or(arch.dense, arch.moe.Width))
	s.add("max_position_embeddings", ifSet(arch.MaxPositions > 0, arch.MaxPositions))
	s.add("normalization", "RMSNorm")
	s.add("norm_epsilon", ifSet(arch.NormEps > 0, arch.NormEps))
	s.record("layernorm_epsilon", s.values["norm_epsilon"]) // its name in newer releases
	s.add("untie_embeddings_and_output_weights", !arch.Tied)
	s.record("add_bias_linear", arch.moe.Bias)
	s.flag("--disable-bias-linear", !arch.moe.Bias)
	s.add("mtp_num_layers", ifSet(len(arch.MTP) > 0, len(arch.MTP)))
	arch.describeAttention(s)
	describeRope(s, &arch.attention, k)
	arch.describeExperts(s, k)
	describeRouter(s, &arch.moe.Router, k)
}

func (arch *architecture) describeAttention(s *settings) {
	a := &arch.attention
	s.add("num_attention_heads", a.Heads)
	s.add("multi_latent_attention", a.IsLatent())
	s.add("group_query_attention", !a.IsLatent())
	if a.IsLatent() {
		s.add("q_lora_rank", ifSet(a.Latent.QRank > 0, a.Latent.QRank))
		s.add("kv_lora_rank", a.Latent.KVRank)
		s.add("qk_head_dim", a.HeadDim-a.Rope.Dim)
		s.add("qk_pos_emb_head_dim", a.Rope.Dim)
		s.add("v_head_dim", a.Latent.ValueDim)
	} else {
		s.add("num_query_groups", a.KVHeads)
		s.add("kv_channels", a.HeadDim)
	}
	s.add("add_qkv_bias", a.QKVBias)
	s.add("qk_layernorm", a.IsLatent() || a.QKNorm == model.QKNormPerHead || a.QKNorm == model.QKNormAllHeads)
	s.add("qk_l2_norm", a.QKNorm == model.QKNormWeightless)
	s.addUnless("softmax_type", pick(a.Sinks, "learnable", "vanilla"), "vanilla")

	noRope := arch.noRope()
	s.add("no_rope_freq", ifSet(slices.Contains(noRope, 1), noRope))
	windowed := arch.marks(func(l *model.Layer) bool { return l.Attention.Window > 0 })
	s.record("window_size", ifSet(a.Window > 0, pickle.Tuple{a.Window - 1, 0}))
	s.flag("--window-size", ifSet(a.Window > 0, fmt.Sprint(a.Window-1, ",0")))
	s.add("window_attn_skip_freq", ifSet(!allEqual(windowed), windowed))
}

func (arch *architecture) describeExperts(s *settings, k kind) {
	m := &arch.moe
	s.add("num_experts", m.Experts)
	s.add("moe_ffn_hidden_size", m.Width)
	sparse := arch.sparse()
	s.addUnless("moe_layer_freq", pick[any](allEqual(sparse), 1, sparse), 1)
	s.add("moe_shared_expert_intermediate_size", ifSet(m.Shared > 0, m.Shared))
	s.add(pick(k == kindMindSpeed, "shared_expert_gate", "moe_shared_expert_gate"), m.SharedScale)
	s.add("swiglu", m.Activation.Kind == model.SwiGLU)
	if m.Activation.Kind == model.ClampedSwiGLU {
		s.add("quick_geglu", true)
		s.add("glu_linear_offset", 1.0)
		s.add("activation_func_clamp_value", m.Activation.Limit)
	}
}

func describeRouter(s *settings, r *model.Router, k kind) {
	s.add("moe_router_topk", r.TopK)
	s.addUnless("moe_router_score_function", pick(r.Sigmoid, "sigmoid", "softmax"), "softmax")
	s.add("moe_router_pre_softmax", !r.Sigmoid && !r.Renormalise)
	s.add("moe_router_enable_expert_bias", r.SelectionBias)
	s.add("moe_router_num_groups", ifSet(r.Groups > 0, r.Groups))
	s.add("moe_router_group_topk", ifSet(r.Groups > 0, r.TopGroups))
	s.add("moe_router_topk_scaling_factor", ifSet(r.Scale != 1, r.Scale))
	s.add("moe_apply_probs_on_input", r.ScaleInput)
	if k == kindMindSpeed {
		s.add("norm_topk_prob", r.Renormalise)
		if !r.Sigmoid {
			s.add("moe_router_load_balancing_type", softmaxTopK)
		}
	}
}
