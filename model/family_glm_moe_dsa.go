package model

var glmMoEDSA = Family{
	Name:         "glm_moe_dsa",
	Architecture: "GlmMoeDsaForCausalLM",
	Defaults: `{"vocab_size": 154880, "hidden_size": 6144, "num_hidden_layers": 78, "num_attention_heads": 64,
		"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
		"q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
		"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_topk_freq": 1, "index_skip_topk_offset": 2,
		"intermediate_size": 12288, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1,
		"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
		"first_k_dense_replace": 3}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.sparseAttention(b)
		k.sharedIndexers(b)
		k.Require("rope_interleave", true)
		k.Require("indexer_rope_interleave", true)
		b.sparse.indexer.Interleaved = true
		k.Harmless("index_share_for_mtp_iteration") // for drafting several tokens with one MTP layer
	},
	Names:   Names{EmptyShared: true, MTP: MTPNames{NoCopies: true}},
	Lenient: true,
}
