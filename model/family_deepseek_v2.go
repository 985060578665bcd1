package model

var deepseekV2 = Family{
	Name:         "deepseek_v2",
	Architecture: "DeepseekV2ForCausalLM",
	Defaults: `{"vocab_size": 102400, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
		"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
		"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
		"intermediate_size": 11008, "moe_intermediate_size": 1407, "n_routed_experts": 64, "n_shared_experts": 2,
		"routed_scaling_factor": 1.0}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.LatentAttention(b)
		b.Attention.Rope.Interleaved = true
		k.Require("hidden_act", "silu", "swish")
		k.Require("mlp_bias", false)
		k.Require("scoring_func", "softmax")
		k.Require("moe_layer_freq", 1)
		k.Require("norm_topk_prob", false) // transformers would ignore it, and DeepSeek's own code obeys it
		k.expertSizes(b, "n_routed_experts|num_experts", "n_shared_experts")
		k.Float("routed_scaling_factor", &b.MoE.Router.Scale)
		k.firstDenseLayers(b)
		deepseekV2Groups(k, &b.MoE.Router)
	},
	Names:   Names{EmptyShared: true},
	Lenient: true,
}

// deepseekV2Groups ties the groups of experts, which count only if topk_method says so.
func deepseekV2Groups(k *Keys, router *Router) {
	const key, limited, unlimited = "topk_method", "group_limited_greedy", "greedy"
	k.refuseOthers(key, unlimited, limited)
	k.Harmless("n_group", "topk_group")
	switch {
	case k.mode != reading && router.Groups > 0:
		k.put(key, limited)
	case k.mode == creating:
		k.put(key, unlimited)
	}
	if get(k, key, texts) == limited {
		k.groups(router)
	}
	router.GroupsByBest = true
}
