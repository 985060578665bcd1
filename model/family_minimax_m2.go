package model

import "slices"

var minimaxM2 = Family{
	Name:         "minimax_m2",
	Architecture: "MiniMaxM2ForCausalLM",
	Defaults: `{"vocab_size": 200064, "hidden_size": 3072, "num_hidden_layers": 62, "num_attention_heads": 48,
		"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196608, "rms_norm_eps": 1e-6, "rope_theta": 5e6,
		"partial_rotary_factor": 1.0, "intermediate_size": 1536, "num_local_experts": 256, "num_experts_per_tok": 8}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		minimaxRotaryDim(k, &b.Attention.Rope)
		b.Attention.QKNorm = QKNormAllHeads
		k.Require("use_qk_norm", true)
		k.Require("qk_norm_type", "per_layer")
		if kinds, _ := list(k, "attn_type_list", integers(0, 1, false)); slices.Contains(kinds, 0) {
			k.fail("attn_type_list has 0, which means lightning attention and is not supported; want 1")
		}
		k.Require("hidden_act", "silu", "swish")
		k.Require("scoring_func", "sigmoid")
		k.Require("use_routing_bias", true)
		k.Size("intermediate_size", &b.MoE.Width)
		k.Size("num_local_experts|num_experts", &b.MoE.Experts)
		k.Size("num_experts_per_tok", &b.MoE.Router.TopK)
		b.MoE.Router.Sigmoid, b.MoE.Router.SelectionBias, b.MoE.Router.Renormalise = true, true, true
		k.Harmless("use_mtp", "num_mtp_modules", "mtp_transformer_layers") // declared, and never shipped
	},
	Names: Names{
		MoE: "block_sparse_moe", Roles: mixtral.Names.Roles,
		Paths: map[Role]string{SelectionBias: "block_sparse_moe.e_score_correction_bias"},
	}.inMemory(func(n *Names) {
		n.MoE, n.Paths = "", map[Role]string{SelectionBias: "mlp.e_score_correction_bias"}
	}),
	Lenient: true,
}

// minimaxRotaryDim ties rotary_dim, which MiniMax's own code and Megatron-Bridge read. transformers reads only partial_rotary_factor.
func minimaxRotaryDim(k *Keys, rope *Rope) {
	const key, factor = "rotary_dim", "partial_rotary_factor"
	_, settings := k.ropeObject()
	switch dim := get(k, key, integers(1, maxSize, true)); {
	case k.mode != reading:
		k.Derived(key, rope.Dim)
	case dim == 0:
	case !k.object.Has(factor) && !settings.Has(factor):
		rope.Dim = dim
	case dim != rope.Dim:
		k.fail("%s is %d, but %s makes it %d", key, dim, factor, rope.Dim)
	}
}
