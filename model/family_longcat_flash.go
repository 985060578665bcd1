package model

var longcatFlash = Family{
	Name:         "longcat_flash",
	Architecture: "LongcatFlashForCausalLM",
	Defaults: `{"vocab_size": 131072, "hidden_size": 6144, "num_layers": 28, "num_attention_heads": 64,
		"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e7,
		"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
		"ffn_hidden_size": 12288, "expert_ffn_hidden_size": 2048, "n_routed_experts": 512, "zero_expert_num": 256,
		"moe_topk": 12, "routed_scaling_factor": 6.0}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_layers")
		k.Derived("num_hidden_layers", 2*b.Depth)
		b.Double = true

		k.LatentAttention(b)
		k.Require("mla_scale_q_lora", true)
		k.Require("mla_scale_kv_lora", true)
		b.Attention.Latent.Rescale, b.Attention.Rope.Interleaved = true, true

		k.Require("hidden_act", "silu", "swish")
		k.Require("attention_method", "MLA")
		k.Require("router_bias", false)
		k.Require("zero_expert_type", "identity")
		k.Require("norm_topk_prob", false)
		k.Size("ffn_hidden_size|intermediate_size", &b.Dense)
		k.Size("expert_ffn_hidden_size", &b.MoE.Width)
		k.Size("n_routed_experts|num_local_experts", &b.MoE.Experts)
		k.Count("zero_expert_num", &b.MoE.ZeroExperts)
		k.Size("moe_topk|num_experts_per_tok", &b.MoE.Router.TopK)
		k.Float("routed_scaling_factor", &b.MoE.Router.Scale)
		b.MoE.Router.SelectionBias = true
	},
	Names: Names{
		Dense: "mlps", Router: "router", ZeroExpertRows: true,
		Roles: map[Role]string{RouterWeight: "classifier.weight"},
	},
}
