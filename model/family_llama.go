package model

var llama = Family{
	Name:         "llama",
	Architecture: "LlamaForCausalLM",
	Defaults: `{"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
		"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "intermediate_size": 11008}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.Bool("attention_bias", &b.Attention.QKVBias, &b.Attention.OutBias)
		k.Require("hidden_act", "silu", "swish")
		k.Require("mlp_bias", false)
		k.Size("intermediate_size", &b.Dense)
	},
	Lenient: true,
}
