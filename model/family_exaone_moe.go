package model

var exaoneMoE = Family{
	Name:         "exaone_moe",
	Architecture: "ExaoneMoeForCausalLM",
	Defaults: `{"vocab_size": 102400, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
		"num_key_value_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
		"sliding_window": 4096, "sliding_window_pattern": 4, "intermediate_size": 16384, "moe_intermediate_size": 1024,
		"num_experts": 64, "num_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
		"norm_topk_prob": true, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		b.Attention.QKNorm = QKNormPerHead
		k.SlidingWindow(b)
		k.Harmless("sliding_window_pattern")
		k.LayerTypes(b, "sliding_attention", func(i int) bool {
			if _, spelt := k.object.Value("sliding_window_pattern").(string); spelt && k.mode != reading {
				return false // such a config has layer_types
			}
			return (i+1)%max(get(k, "sliding_window_pattern", integers(0, maxSize, true)), 1) == 0
		})
		if b.Attention.Window > 0 {
			b.NoRopeLayers = b.GlobalLayers
		}
		k.Require("hidden_act", "silu", "swish")
		k.groupedExperts(b, "num_experts", "num_shared_experts")
		k.mlpLayerTypes(b)
		k.Harmless(mtpCountKey)
	},
	Names: Names{
		EmptyShared: true, Paths: map[Role]string{SelectionBias: "mlp.e_score_correction_bias"},
		MTP: MTPNames{Layers: qwenMTP.Layers, Paths: qwenMTP.Paths, Carried: true},
	}.inMemory(func(n *Names) { n.Paths = nil }),
	Lenient: true,
}
