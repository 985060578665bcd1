package model

var qwen2MoE = Family{
	Name:         "qwen2_moe",
	Architecture: "Qwen2MoeForCausalLM",
	Defaults: `{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16,
		"num_key_value_heads": 16, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
		"qkv_bias": true, "sliding_window": 4096, "max_window_layers": 28, "intermediate_size": 5632,
		"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "num_experts": 60, "num_experts_per_tok": 4}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.Bool("qkv_bias", &b.Attention.QKVBias)
		windowed, windowLayers := k.SwitchedWindow(b), get(k, "max_window_layers", integers(0, maxSize, true))
		k.LayerTypes(b, "sliding_attention", func(i int) bool { return !windowed || i%2 == 1 || i >= windowLayers })
		k.Require("hidden_act", "silu", "swish")
		k.SparseStepRouter(b)
		k.Count("shared_expert_intermediate_size", &b.MoE.Shared)
		b.MoE.SharedScale = true
	},
	Names: Names{Shared: "shared_expert", EmptyShared: true, EmptySharedScale: true},
}
