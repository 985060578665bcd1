package model

// Its configs have two sets of keys: transformers', and those of Xiaomi's own code and of Megatron-Bridge.
var mimoV2Flash = Family{
	Name:         "mimo_v2_flash",
	Architecture: "MiMoV2FlashForCausalLM",
	Defaults: `{"vocab_size": 152576, "hidden_size": 4096, "num_hidden_layers": 48, "num_attention_heads": 64,
		"num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "attention_value_scale": 0.707, "sliding_window": 128,
		"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_parameters": {
			"full_attention": {"rope_type": "default", "rope_theta": 5000000, "partial_rotary_factor": 0.334},
			"sliding_attention": {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.334}},
		"intermediate_size": 16384, "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8,
		"n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		alsoSpelt(k, "layernorm_epsilon", k.object.Has("rms_norm_eps"), &b.NormEps, floats(false))
		mimoAttention(k, b)
		k.Require("hidden_act", "silu", "swish")
		k.Size("intermediate_size", &b.Dense)
		k.Size("moe_intermediate_size", &b.MoE.Width)
		k.Size("n_routed_experts|num_local_experts", &b.MoE.Experts)
		k.Size("num_experts_per_tok", &b.MoE.Router.TopK)
		k.refuseOthers("n_shared_experts", 0)
		k.sigmoidRouter(&b.MoE.Router)
		k.listedTwice(b, "mlp_layer_types", "moe_layer_freq", &b.DenseLayers, [2]string{"sparse", "dense"}, func(i int) bool { return i == 0 })
		k.predictionLayers(&b.MTP)
		b.mtpIs.dense = true
	},
	Names: Names{
		Roles: map[Role]string{Sinks: "attention_sink_bias", MTPFinalNorm: "final_layernorm.weight"},
		MTP: MTPNames{
			Layers: "model.mtp.layers.", NoCopies: true, Unannounced: true,
			Paths: map[Role]string{MLPNorm: "model.mtp.layers.{n}.pre_mlp_layernorm.weight"},
		},
	}.inMemory(func(n *Names) { n.Roles = map[Role]string{MTPFinalNorm: n.Roles[MTPFinalNorm]} }),
	Lenient: true,
}

func mimoAttention(k *Keys, b *Blueprint) {
	a, globalHeads, globalRope := &b.Attention, b.global.KVHeads, b.global.Rope
	k.Size("head_dim", &a.HeadDim)
	k.Size("v_head_dim", &a.Hybrid.ValueDim)
	bind(k, "attention_value_scale", &a.Hybrid.ValueScale, floats(true))
	k.Size("num_key_value_heads", &globalHeads)
	k.sizeOr("swa_num_key_value_heads", &a.KVHeads, 2*globalHeads)
	k.Size("sliding_window", &a.Window)
	alsoSpelt(k, "sliding_window_size", k.object.Has("sliding_window"), &a.Window, integers(1, maxSize, false))
	k.Harmless("attention_chunk_size") // the window again, and no chunk
	for _, same := range []struct {
		key  string
		size int
	}{{"swa_num_attention_heads", a.Heads}, {"swa_head_dim", a.HeadDim}, {"swa_v_head_dim", a.Hybrid.ValueDim}} {
		k.Derived(same.key, same.size)
		k.refuseOthers(same.key, same.size)
	}
	k.Require("attention_bias", false)
	k.Require("add_swa_attention_sink_bias", true)
	k.Require("add_full_attention_sink_bias", false)
	k.listedTwice(b, "layer_types", "hybrid_layer_pattern", &b.GlobalLayers, [2]string{"sliding_attention", "full_attention"},
		func(i int) bool { return i == 0 || (i+1)%6 == 0 })

	nested := k.object.Child("rope_parameters") != nil
	k.ropeByLayerType(func(windowed, global *Keys) {
		for i, rope := range []*Rope{&a.Rope, &globalRope} {
			in := []*Keys{windowed, global}[i]
			in.ropeType("default")
			in.Float("rope_theta", &rope.Theta)
			in.rotatedShare(&rope.Dim, a.HeadDim, 1)
			alsoSpelt(k, []string{"swa_rope_theta", "rope_theta"}[i], nested, &rope.Theta, floats(false))
			if k.object.Has("partial_rotary_factor") && (k.mode != reading || !nested) || k.mode == creating {
				k.rotatedShare(&rope.Dim, a.HeadDim, 1)
			}
		}
	})
	a.Sinks, b.global = true, *a
	b.global.KVHeads, b.global.Rope, b.global.Sinks, b.global.Window = globalHeads, globalRope, false, 0
}
