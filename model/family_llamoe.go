package model

// llamoe is nanotron's example MoE under Mixtral's names. transformers has no class for it: its
// experts have no gate.
var llamoe = Family{
	Name:     "llamoe",
	Defaults: `{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.Require("hidden_act", "gelu_pytorch_tanh", "gelu_new")
		k.Size("intermediate_size", &b.MoE.Width)
		k.Size("num_local_experts|num_experts", &b.MoE.Experts)
		k.Size("num_experts_per_tok", &b.MoE.Router.TopK)
		k.Bool("norm_topk_prob", &b.MoE.Router.Renormalise)
		b.MoE.Activation.Kind = GELU
	},
	Names: Names{
		MoE:   "block_sparse_moe",
		Roles: map[Role]string{Gate: "w3.weight", Up: "w1.weight", Down: "w2.weight"},
	},
}
