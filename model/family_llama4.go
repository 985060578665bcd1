package model

import "slices"

var llama4 = Family{
	Name:         "llama4",
	ModelTypes:   []string{"llama4_text", "llama4"},
	Architecture: "Llama4ForCausalLM",
	Defaults: `{"vocab_size": 202048, "hidden_size": 5120, "num_hidden_layers": 48, "num_attention_heads": 40,
		"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
		"use_qk_norm": true, "no_rope_layer_interval": 4, "attention_chunk_size": 8192, "attn_temperature_tuning": true,
		"floor_scale": 8192, "attn_scale": 0.1, "intermediate_size": 8192, "intermediate_size_mlp": 16384,
		"num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		llama4Attention(k, b)
		k.Require("hidden_act", "silu", "swish")
		k.Size("intermediate_size_mlp", &b.Dense)
		k.Size("intermediate_size", &b.MoE.Width)
		k.Size("num_local_experts", &b.MoE.Experts)
		k.Size("num_experts_per_tok", &b.MoE.Router.TopK)
		llama4DenseLayers(k, b)
		b.MoE.Shared = b.MoE.Width
		b.MoE.Router.Sigmoid, b.MoE.Router.ScaleInput = true, true
	},
	Names: Names{MoE: "feed_forward", Dense: "feed_forward", Router: "router", Shared: "shared_expert", Experts: Transposed},
}

func llama4Attention(k *Keys, b *Blueprint) {
	a := &b.Attention
	k.GroupedAttention(b)
	a.Rope.Interleaved = true
	k.Bool("attention_bias", &a.QKVBias, &a.OutBias)
	toggle(k, "use_qk_norm", &a.QKNorm, QKNormWeightless)

	// Despite its name, the list has a 1 for each layer that does have RoPE.
	interval := max(get(k, "no_rope_layer_interval", integers(1, maxSize, false)), 1)
	layerFlags(k, b, "no_rope_layers", &b.NoRopeLayers, [2]int{1, 0}, integers(0, 1, false), func(i int) bool { return (i+1)%interval == 0 })
	k.Optional("attention_chunk_size", &a.Chunk)
	k.LayerTypes(b, "chunked_attention", func(i int) bool { return slices.Contains(b.NoRopeLayers, i) })

	k.Harmless("floor_scale", "attn_scale", "for_llm_compressor")
	tuned, floor := a.Temperature.Scale != 0, int(a.Temperature.Floor)
	if k.Bool("attn_temperature_tuning", &tuned); tuned {
		bind(k, "floor_scale", &floor, integers(1, maxLength, false))
		bind(k, "attn_scale", &a.Temperature.Scale, floats(true))
		a.Temperature.Floor = float64(floor)
	}
}

// llama4DenseLayers ties moe_layers, and the step that stands for it when it is absent.
func llama4DenseLayers(k *Keys, b *Blueprint) {
	step := max(get(k, "interleave_moe_layer_step", integers(1, maxSize, false)), 1)
	stepped := b.layersWhere(func(i int) bool { return (i+1)%step == 0 })
	listed, isListed := list(k, "moe_layers", integers(0, maxSize, false))
	if k.mode == reading {
		if !isListed {
			listed = stepped
		}
		b.DenseLayers = b.layersWhere(func(i int) bool { return !slices.Contains(listed, i) })
		return
	}
	sparse := b.layersWhere(func(i int) bool { return !slices.Contains(b.DenseLayers, i) })
	changed := k.mode == creating || !slices.Equal(sparse, stepped)
	if changed && len(sparse) > 0 { // some engines read the step alone
		k.put("interleave_moe_layer_step", sparse[0]+1)
	}
	if changed || isListed {
		k.put("moe_layers", sparse)
	}
}
