package model

var gptOSS = Family{
	Name:         "gpt_oss",
	Architecture: "GptOssForCausalLM",
	Defaults: `{"vocab_size": 201088, "hidden_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64,
		"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000,
		"rope_scaling": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
		"attention_bias": true, "sliding_window": 128, "intermediate_size": 2880, "num_local_experts": 128, "num_experts_per_tok": 4}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.Bool("attention_bias", &b.Attention.QKVBias, &b.Attention.OutBias)
		k.Optional("sliding_window", &b.Attention.Window)
		k.LayerTypes(b, "sliding_attention", func(i int) bool { return i%2 == 1 })
		b.Attention.Sinks = true

		k.Size("intermediate_size", &b.MoE.Width)
		k.Size("num_local_experts|num_experts", &b.MoE.Experts)
		k.Size("num_experts_per_tok", &b.MoE.Router.TopK)
		k.Derived("experts_per_token", b.MoE.Router.TopK)
		k.Harmless("hidden_act", "initial_context_length")
		k.Require("swiglu_limit", 7.0) // transformers would ignore another value, and other engines obey it
		b.MoE.Activation = Activation{Kind: ClampedSwiGLU, Alpha: 1.702, Limit: 7}
		b.MoE.Bias, b.MoE.Router.LogitBias, b.MoE.Router.Renormalise = true, true, true
	},
	Names: Names{Router: "router", Experts: Interleaved},
}
