package model

import "slices"

var ernie45MoE = Family{
	Name:         "ernie4_5_moe",
	Architecture: "Ernie4_5_MoeForCausalLM",
	Defaults: `{"vocab_size": 103424, "hidden_size": 2560, "num_hidden_layers": 28, "num_attention_heads": 20,
		"num_key_value_heads": 4, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": true,
		"intermediate_size": 12288, "moe_intermediate_size": 1536, "moe_num_experts": 64, "moe_num_shared_experts": 2, "moe_k": 6,
		"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		b.Attention.Rope.Interleaved = true
		k.Require("hidden_act", "silu", "swish")
		k.Require("use_bias", false)
		k.Size("intermediate_size", &b.Dense)
		k.Size("moe_intermediate_size", &b.MoE.Width)
		k.Size("moe_num_experts|num_experts", &b.MoE.Experts)
		k.Size("moe_k|num_experts_per_tok", &b.MoE.Router.TopK)
		k.sharedExperts("moe_num_shared_experts", &b.MoE)
		b.MoE.Router.SelectionBias, b.MoE.Router.Renormalise = true, true
		k.Harmless("moe_norm_min")
		ernieDenseLayers(k, b)
		k.predictionLayers(&b.MTP)
		b.mtpIs.dense, b.SharesFinalNorm = true, true
	},
	Names: Names{
		Paths: map[Role]string{SelectionBias: "mlp.moe_statics.e_score_correction_bias"}, SelectionBiasAsRow: true,
		MTP: MTPNames{Layers: "model.mtp_block.", NoCopies: true, Paths: map[Role]string{
			MTPEmbeddingNorm: "model.mtp_emb_norm.{n}.weight", MTPHiddenNorm: "model.mtp_hidden_norm.{n}.weight",
			MTPProjection: "model.mtp_linear_proj.{n}.weight",
		}},
	}.inMemory(func(n *Names) {
		n.Paths = map[Role]string{SelectionBias: "mlp.gate.moe_statics.e_score_correction_bias"}
	}),
	Lenient: true,
}

// ernieDenseLayers ties the first and the last layer with experts, and the step between them.
func ernieDenseLayers(k *Keys, b *Blueprint) {
	const firstKey, lastKey, stepKey = "moe_layer_start_index", "moe_layer_end_index", "moe_layer_interval"
	first, last := get(k, firstKey, integers(0, maxSize, false)), get(k, lastKey, integers(-1, maxSize, false))
	step := max(get(k, stepKey, integers(1, maxSize, false)), 1)
	dense := b.layersWhere(func(i int) bool { return (i+1)%step != 0 || i < first || last >= 0 && i > last })
	if k.mode == reading {
		b.DenseLayers = dense
		return
	}
	if k.mode == creating || !slices.Equal(dense, b.DenseLayers) {
		sparse := append(b.layersWhere(func(i int) bool { return !slices.Contains(b.DenseLayers, i) }), b.Depth)
		if step = 1; len(sparse) > 2 {
			step = sparse[1] - sparse[0]
		}
		k.put(firstKey, sparse[0])
		k.put(lastKey, sparse[max(len(sparse)-2, 0)])
		k.put(stepKey, step)
	}
}
