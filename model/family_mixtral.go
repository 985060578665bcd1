package model

var mixtral = Family{
	Name:         "mixtral",
	Architecture: "MixtralForCausalLM",
	Defaults: `{"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
		"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
		"intermediate_size": 14336, "num_local_experts": 8, "num_experts_per_tok": 2}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.SlidingWindow(b)
		k.Require("hidden_act", "silu", "swish")
		k.Size("intermediate_size", &b.MoE.Width)
		k.Size("num_local_experts|num_experts", &b.MoE.Experts)
		k.Size("num_experts_per_tok", &b.MoE.Router.TopK)
		b.MoE.Router.Renormalise = true
	},
	Names: Names{
		MoE: "block_sparse_moe", FusedMoE: "mlp",
		Roles: map[Role]string{Gate: "w1.weight", Up: "w3.weight", Down: "w2.weight"},
	},
}
