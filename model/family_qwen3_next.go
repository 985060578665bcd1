package model

import "slices"

var qwen3Next = Family{
	Name:         "qwen3_next",
	Architecture: "Qwen3NextForCausalLM",
	Defaults: `{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 2, "intermediate_size": 5632,
		"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10,
		"norm_topk_prob": true, "num_nextn_predict_layers": 1, ` + deltaNetDefaults + `}`,
	Describe: func(k *Keys, b *Blueprint) {
		deltaNetDecoder(k, b, "num_nextn_predict_layers")
		k.SparseStepRouter(b)
		scaledSharedExpert(k, b)
	},
	Names: Names{
		Shared: "shared_expert", MTP: MTPNames{Layers: qwenMTP.Layers, Paths: qwenMTP.Paths, NoCopies: true, Unannounced: true}, ByKeyHead: true,
		Roles: map[Role]string{
			DeltaQKV: "in_proj_qkvz.weight", DeltaGate: "in_proj_qkvz.weight", DeltaBeta: "in_proj_ba.weight", DeltaAlpha: "in_proj_ba.weight",
		},
	},
	Lenient: true, outranks: "qwen3_5_moe_text",
}

const deltaNetDefaults = `"num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
	"rope_theta": 1e4, "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
	"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32`

// deltaNetDecoder ties the keys of a model in which some layers have a delta net, and the others gated attention.
func deltaNetDecoder(k *Keys, b *Blueprint, mtpKey string) {
	k.Decoder(b, "num_hidden_layers")
	bind(k, mtpKey, &b.MTP, integers(0, MaxLayers, true))
	k.Require("hidden_act", "silu", "swish")
	b.ZeroCentredNorms = true

	k.GroupedAttention(b)
	k.Bool("attention_bias", &b.Attention.QKVBias, &b.Attention.OutBias)
	b.Attention.QKNorm, b.Attention.Gated = QKNormPerHead, true

	d := &b.DeltaNet
	k.Size("linear_num_key_heads", &d.KeyHeads)
	k.Size("linear_num_value_heads", &d.ValueHeads)
	k.Size("linear_key_head_dim", &d.KeyDim)
	k.Size("linear_value_head_dim", &d.ValueDim)
	k.Size("linear_conv_kernel_dim", &d.Kernel)

	interval, full := max(get(k, "full_attention_interval", integers(1, maxSize, false)), 1), b.Without[DeltaNetBlock]
	layerFlags(k, b, "layer_types", &full, [2]string{"linear_attention", "full_attention"}, texts, func(i int) bool { return (i+1)%interval == 0 })
	for i := range b.MTP {
		full = append(full, b.Depth+i)
	}
	b.Without = map[BlockKind][]int{DeltaNetBlock: full, AttentionBlock: b.layersWhere(func(i int) bool { return !slices.Contains(full, i) })}
}

func scaledSharedExpert(k *Keys, b *Blueprint) {
	k.Size("shared_expert_intermediate_size", &b.MoE.Shared)
	b.MoE.SharedScale = true
}
