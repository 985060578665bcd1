package model

var olmoe = Family{
	Name:         "olmoe",
	Architecture: "OlmoeForCausalLM",
	Defaults: `{"vocab_size": 50304, "hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16,
		"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
		"intermediate_size": 2048, "num_experts": 64, "num_experts_per_tok": 8}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.refuseOthers("head_dim", b.Hidden/max(b.Attention.Heads, 1)) // transformers sizes the QK norm so
		k.Bool("attention_bias", &b.Attention.QKVBias, &b.Attention.OutBias)
		bindOptional(k, "clip_qkv", &b.Attention.ClipQKV, floats(true))
		b.Attention.QKNorm = QKNormAllHeads
		k.Require("hidden_act", "silu", "swish")
		k.Size("intermediate_size", &b.MoE.Width)
		k.Size("num_experts|num_local_experts", &b.MoE.Experts)
		k.Size("num_experts_per_tok", &b.MoE.Router.TopK)
		k.Bool("norm_topk_prob", &b.MoE.Router.Renormalise)
	},
}
