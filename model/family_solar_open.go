package model

var solarOpen = Family{
	Name:         "solar_open",
	Architecture: "SolarOpenForCausalLM",
	Defaults: `{"vocab_size": 196608, "hidden_size": 4096, "num_hidden_layers": 48, "num_attention_heads": 64,
		"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
		"partial_rotary_factor": 1.0, "intermediate_size": 10240, "moe_intermediate_size": 1280, "n_routed_experts": 128,
		"n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
		"routed_scaling_factor": 1.0}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.Bool("attention_bias", &b.Attention.QKVBias)
		k.Require("hidden_act", "silu", "swish")
		k.groupedExperts(b, "n_routed_experts|num_local_experts", "n_shared_experts")
		k.Require("first_k_dense_replace", 0)
	},
	Names:   Names{EmptyShared: true},
	Lenient: true,
}
