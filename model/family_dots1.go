package model

var dots1 = Family{
	Name:         "dots1",
	Architecture: "Dots1ForCausalLM",
	Defaults: `{"vocab_size": 152064, "hidden_size": 4608, "num_hidden_layers": 62, "num_attention_heads": 32,
		"num_key_value_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
		"sliding_window": 4096, "max_window_layers": 62, "intermediate_size": 10944, "moe_intermediate_size": 1408,
		"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.Bool("attention_bias", &b.Attention.QKVBias, &b.Attention.OutBias)
		b.Attention.QKNorm = QKNormPerHead
		fullLayers := get(k, "max_window_layers", integers(0, maxSize, true))
		k.Optional("sliding_window", &b.Attention.Window)
		k.LayerTypes(b, "sliding_attention", func(i int) bool { return b.Attention.Window == 0 || i < fullLayers })
		k.Require("hidden_act", "silu", "swish")
		k.groupedExperts(b, "n_routed_experts|num_local_experts", "n_shared_experts")
		k.firstDenseLayers(b)
	},
	Names:   Names{EmptyShared: true},
	Lenient: true,
}
