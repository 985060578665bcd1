package model

import "slices"

var exaoneMoE = Family{
	Name:         "exaone_moe",
	Architecture: "ExaoneMoeForCausalLM",
	Defaults: `{"vocab_size": 102400, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
		"num_key_value_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
		"sliding_window": 4096, "sliding_window_pattern": 4, "intermediate_size": 16384, "moe_intermediate_size": 1024,
		"num_experts": 64, "num_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
		"norm_topk_prob": true, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		b.Attention.QKNorm = QKNormPerHead
		k.SlidingWindow(b)
		k.Harmless("sliding_window_pattern")
		k.LayerTypes(b, "sliding_attention", func(i int) bool {
			if _, spelt := k.object.Value("sliding_window_pattern").(string); spelt && k.mode != reading {
				return false // such a config has layer_types
			}
			return (i+1)%max(get(k, "sliding_window_pattern", integers(0, maxSize, true)), 1) == 0
		})
		if b.Attention.Window > 0 {
			b.NoRopeLayers = b.GlobalLayers
		}
		k.Require("hidden_act", "silu", "swish")
		k.groupedExperts(b, "num_experts", "num_shared_experts")
		k.mlpLayerTypes(b)
		exaoneWindows(k, "sliding_windows", b.Depth, b.Attention.Window, func(i int) bool { return slices.Contains(b.GlobalLayers, i) })
		exaoneMTP(k, b)
	},
	Names: Names{
		EmptyShared: true, Paths: map[Role]string{SelectionBias: "mlp.e_score_correction_bias"}, MTP: qwenMTP,
	}.inMemory(func(n *Names) { n.Paths = nil }),
	Lenient: true,
}

// exaoneMTP ties the keys of the dense MTP layers. As in Megatron-Bridge, they have no window unless the config lists their types.
func exaoneMTP(k *Keys, b *Blueprint) {
	const typesKey, windowsKey, sliding = "mtp_layer_types", "mtp_sliding_windows", "sliding_attention"
	k.predictionLayers(&b.MTP)
	k.Harmless("mtp_loss_scaling_factor", "mtp_num_speculative_steps", "mtp_share_layers") // for training and drafting
	types, listed := list(k, typesKey, texts)
	windowed := len(types) > 0 && types[0] == sliding
	if k.mode != reading {
		windowed = !b.mtpIs.global
	}
	kind := map[bool]string{false: "full_attention", true: sliding}[windowed]
	if k.mode == reading && slices.ContainsFunc(types, func(own string) bool { return own != kind }) {
		k.fail("%s must be all %s or all full_attention", typesKey, sliding)
	} else if k.mode != reading && (listed || windowed) {
		k.put(typesKey, slices.Repeat([]string{kind}, b.MTP))
		k.put(windowsKey, []int{}) // which is filled next
	}
	b.mtpIs.dense, b.mtpIs.global, b.mtpIs.noRope = true, !windowed, !windowed && b.Attention.Window > 0
	exaoneWindows(k, windowsKey, b.MTP, b.Attention.Window, func(int) bool { return !windowed })
}

// exaoneWindows ties a list of each layer's window, which vLLM and Megatron-Bridge read and transformers does not.
func exaoneWindows(k *Keys, key string, layers, window int, isGlobal func(layer int) bool) {
	windows := make([]int, layers)
	for i := range windows {
		if !isGlobal(i) {
			windows[i] = window
		}
	}
	stated, listed := list(k, key, integers(0, maxLength, false))
	if n := min(len(stated), layers); k.mode == reading && !slices.Equal(stated[:n], windows[:n]) {
		k.fail("%s must be sliding_window (%d) for each sliding_attention layer, and 0 for the others", key, window)
	} else if k.mode != reading && listed {
		k.put(key, windows)
	}
}
