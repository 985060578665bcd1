package model

var glm4VMoE = Family{
	Defaults: `{"vocab_size": 151424, "hidden_size": 4096, "num_hidden_layers": 46, "num_attention_heads": 96,
		"num_key_value_heads": 8, "max_position_embeddings": 65536, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "attention_bias": true,
		"partial_rotary_factor": 0.5, "intermediate_size": 10944, "moe_intermediate_size": 1408, "n_routed_experts": 128,
		"n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
		"routed_scaling_factor": 1.0, "first_k_dense_replace": 1}`,
	Describe: func(k *Keys, b *Blueprint) {
		glm4MoE.Describe(k, b)
		k.refuseOthers("use_qk_norm", false) // transformers builds no such norm in this family
	},
	Names: glm4MoE.Names,
}.multimodal("glm4v_moe", "Glm4vMoeForConditionalGeneration", "glm4v_moe_text", "model.language_model.")
