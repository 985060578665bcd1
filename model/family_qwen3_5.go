package model

var qwen35Text = Family{
	Name:         "qwen3_5_text",
	Architecture: "Qwen3_5ForCausalLM",
	Defaults: `{"vocab_size": 248320, "hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 4, "intermediate_size": 12288, ` +
		deltaNetDefaults + `}`,
	Describe: func(k *Keys, b *Blueprint) {
		qwen35Decoder(k, b)
		k.Size("intermediate_size", &b.Dense)
	},
	Names:   alsoWrapped(Names{MTP: qwenMTP}),
	Lenient: true,
}

var qwen35 = qwen35Text.multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", qwen35Body)

const qwen35Body = "model.language_model."

// alsoWrapped adds the names under which transformers saves a text model that it loaded from a multimodal one.
func alsoWrapped(names Names) Names {
	wrapped := names
	wrapped.Body = qwen35Body
	names.Variants = []Names{wrapped, names}
	return names
}

func qwen35Decoder(k *Keys, b *Blueprint) {
	deltaNetDecoder(k, b, "mtp_num_hidden_layers")
	k.multimodalRope()
	k.Require("attn_output_gate", true)
	k.refuseOthers("output_gate_type", "silu", "swish")
	k.refuseOthers("mtp_use_dedicated_embeddings", false)
	k.Harmless("mamba_ssm_dtype")
}
