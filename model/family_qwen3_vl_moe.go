package model

// Its experts have the names of Qwen3.5's, and are their transpose.
var qwen3VLMoE = Family{
	Defaults: `{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16,
		"num_key_value_heads": 16, "max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5,
		"intermediate_size": 5632, "moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4, "norm_topk_prob": true}`,
	Describe: func(k *Keys, b *Blueprint) {
		qwen3MoE.Describe(k, b)
		// transformers ignores both keys in this family.
		k.refuseOthers("norm_topk_prob", true)
		k.refuseOthers("use_sliding_window", false)
	},
	Names: Names{Experts: Transposed},
}.multimodal("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text", "model.language_model.")
