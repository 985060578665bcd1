package model

var qwen35MoEText = Family{
	Name:         "qwen3_5_moe_text",
	Architecture: "Qwen3_5MoeForCausalLM",
	Defaults: `{"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "moe_intermediate_size": 512,
		"shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8, ` + deltaNetDefaults + `}`,
	Describe: func(k *Keys, b *Blueprint) {
		qwen35Decoder(k, b)
		k.Size("moe_intermediate_size", &b.MoE.Width)
		k.Size("num_experts|num_local_experts", &b.MoE.Experts)
		k.Size("num_experts_per_tok", &b.MoE.Router.TopK)
		k.refuseOthers("norm_topk_prob", true)
		k.Harmless("intermediate_size")
		b.MoE.Router.Renormalise = true
		scaledSharedExpert(k, b)
	},
	Names: alsoWrapped(Names{
		Shared: "shared_expert", Experts: Fused, SinglyIfQuantised: true,
		MTP: MTPNames{Layers: qwenMTP.Layers, Paths: qwenMTP.Paths, NoCopies: true, PerExpert: true},
	}),
	Lenient: true,
}

var qwen35MoE = qwen35MoEText.multimodal("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", qwen35Body)
