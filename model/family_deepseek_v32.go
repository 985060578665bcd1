package model

var deepseekV32 = Family{
	Name:         "deepseek_v32",
	Architecture: "DeepseekV32ForCausalLM",
	Defaults: `{"vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128,
		"max_position_embeddings": 163840, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
		"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
		"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
		"intermediate_size": 18432, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1,
		"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
		"first_k_dense_replace": 3}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.sparseAttention(b)
		k.refuseOthers("indexer_rope_interleave", false)
	},
	Names:   Names{EmptyShared: true},
	Lenient: true,
}
