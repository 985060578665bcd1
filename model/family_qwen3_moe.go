package model

var qwen3MoE = Family{
	Name:         "qwen3_moe",
	Architecture: "Qwen3MoeForCausalLM",
	Defaults: `{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 32,
		"num_key_value_heads": 4, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
		"sliding_window": 4096, "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128,
		"num_experts_per_tok": 8}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.Bool("attention_bias", &b.Attention.QKVBias, &b.Attention.OutBias)
		k.SwitchedWindow(b)
		b.Attention.QKNorm = QKNormPerHead
		k.Harmless("use_qk_norm") // Qwen3-Coder states it, but the norm is always there.
		k.Require("hidden_act", "silu", "swish")
		k.SparseStepRouter(b)
	},
}
