package model

var qwen2 = Family{
	Name:         "qwen2",
	Architecture: "Qwen2ForCausalLM",
	Defaults:     `{` + denseQwenDefaults + `}`,
	Describe: func(k *Keys, b *Blueprint) {
		denseQwen(k, b)
		b.Attention.QKVBias = true
	},
	Lenient: true,
}

const denseQwenDefaults = `"vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
	"num_key_value_heads": 32, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
	"sliding_window": 4096, "max_window_layers": 28, "intermediate_size": 22016`

func denseQwen(k *Keys, b *Blueprint) {
	k.Decoder(b, "num_hidden_layers")
	k.GroupedAttention(b)
	windowed, fullLayers := k.SwitchedWindow(b), get(k, "max_window_layers", integers(0, maxSize, true))
	k.LayerTypes(b, "sliding_attention", func(i int) bool { return !windowed || i < fullLayers })
	k.Require("hidden_act", "silu", "swish")
	k.Size("intermediate_size", &b.Dense)
}
