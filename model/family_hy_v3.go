package model

var hyV3 = Family{
	Name:         "hy_v3",
	Architecture: "HYV3ForCausalLM",
	Defaults: `{"vocab_size": 120832, "hidden_size": 4096, "num_hidden_layers": 80, "num_attention_heads": 64,
		"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 11158840,
		"intermediate_size": 13312, "moe_intermediate_size": 1536, "num_experts": 192, "num_shared_experts": 1,
		"num_experts_per_tok": 8, "router_scaling_factor": 2.826, "first_k_dense_replace": 1}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.Bool("attention_bias", &b.Attention.QKVBias, &b.Attention.OutBias)
		b.Attention.QKNorm = QKNormPerHead
		k.Require("hidden_act", "silu", "swish")
		k.Require("mlp_bias", false)
		k.expertSizes(b, "num_experts|num_local_experts", "num_shared_experts")
		k.Float("router_scaling_factor", &b.MoE.Router.Scale)
		k.Harmless("enable_moe_fp32_combine")
		b.MoE.Router.Sigmoid, b.MoE.Router.SelectionBias, b.MoE.Router.Renormalise = true, true, true
		k.mlpLayerTypes(b)
		k.predictionLayers(&b.MTP)
	},
	Names: Names{
		Router: "router.gate", Shared: "shared_mlp", EmptyShared: true, MTP: MTPNames{NoCopies: true},
		Paths: map[Role]string{SelectionBias: "mlp.expert_bias", MTPFinalNorm: "final_layernorm.weight"},
	}.inMemory(func(n *Names) {
		n.Router, n.Shared, n.Paths = "", "", map[Role]string{SelectionBias: "mlp.e_score_correction_bias", MTPFinalNorm: n.Paths[MTPFinalNorm]}
	}),
	Lenient: true,
}
