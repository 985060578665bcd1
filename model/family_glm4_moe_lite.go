package model

var glm4MoELite = Family{
	Name:         "glm4_moe_lite",
	Architecture: "Glm4MoeLiteForCausalLM",
	Defaults: `{"vocab_size": 154880, "hidden_size": 2048, "num_hidden_layers": 47, "num_attention_heads": 20,
		"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "rope_interleave": true,
		"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
		"intermediate_size": 10240, "moe_intermediate_size": 1536, "n_routed_experts": 64, "n_shared_experts": 1,
		"num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.8,
		"first_k_dense_replace": 1}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.LatentAttention(b)
		k.Bool("rope_interleave", &b.Attention.Rope.Interleaved)
		k.Require("hidden_act", "silu", "swish")
		k.groupedExperts(b, "n_routed_experts|num_local_experts", "n_shared_experts")
		k.mlpLayerTypes(b)
		k.predictionLayers(&b.MTP)
	},
	Names:   Names{EmptyShared: true},
	Lenient: true,
}
