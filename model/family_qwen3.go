package model

var qwen3 = Family{
	Name:         "qwen3",
	Architecture: "Qwen3ForCausalLM",
	Defaults:     `{"head_dim": 128, ` + denseQwenDefaults + `}`,
	Describe: func(k *Keys, b *Blueprint) {
		denseQwen(k, b)
		k.Bool("attention_bias", &b.Attention.QKVBias, &b.Attention.OutBias)
		b.Attention.QKNorm = QKNormPerHead
	},
	Lenient: true,
}
