package model

import (
	"bytes"
	"cmp"
	"slices"
	"strconv"
)

var gemma4 = gemma4Text.multimodal("gemma4", "Gemma4ForConditionalGeneration", "gemma4_text", "model.language_model.")

// Only the models with experts are described. Their dense MLP is the Spec's shared expert.
var gemma4Text = Family{
	Name:         "gemma4_text",
	Architecture: "Gemma4ForCausalLM",
	Defaults: `{"vocab_size": 262144, "hidden_size": 2304, "num_hidden_layers": 30, "num_attention_heads": 8,
		"num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512, "max_position_embeddings": 131072,
		"rms_norm_eps": 1e-6, "tie_word_embeddings": true, "intermediate_size": 9216, "hidden_size_per_layer_input": 256,
		"rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 10000},
			"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}}}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.Require("enable_moe_block", true)
		k.Require("hidden_size_per_layer_input", 0)
		if !get(k, "enable_moe_block", booleans) || get(k, "hidden_size_per_layer_input", integers(0, maxSize, true)) > 0 {
			k.fail("enable_moe_block must be true and hidden_size_per_layer_input 0; dense Gemma 4 models are not supported")
		}
		k.Require("num_kv_shared_layers", 0)
		k.Harmless("vocab_size_per_layer_input", "use_double_wide_mlp") // of the two features that are refused above
		gemma4Attention(k, b)
		k.Require("hidden_activation", "gelu_pytorch_tanh")
		k.Size("intermediate_size", &b.MoE.Shared)
		k.Size("moe_intermediate_size", &b.MoE.Width)
		k.Size("num_experts", &b.MoE.Experts)
		k.Size("top_k_experts", &b.MoE.Router.TopK)
		bindOptional(k, "final_logit_softcapping", &b.LogitCap, floats(true))
		b.MoE.Activation.Kind, b.MoE.Router.Renormalise, b.Sandwich, b.ScaledEmbedding = GeGLU, true, true, true
	},
	Names: Names{
		Experts: Fused, SinglyIfQuantised: true, Modules: map[string]string{"mlp.experts": "experts", "mlp.shared_experts": "mlp"},
		Paths: map[Role]string{
			RouterWeight: "router.proj.weight", MLPNorm: "pre_feedforward_layernorm_2.weight", PostAttentionNorm: "post_attention_layernorm.weight",
		},
	},
	Lenient: true,
}

func gemma4Attention(k *Keys, b *Blueprint) {
	a, global := &b.Attention, b.global
	k.Size("head_dim", &a.HeadDim)
	k.Size("num_key_value_heads", &a.KVHeads)
	k.Size("sliding_window", &a.Window)
	k.Require("attention_bias", false)
	k.refuseOthers("use_bidirectional_attention", "vision")
	k.LayerTypes(b, "sliding_attention", func(i int) bool { return (i+1)%6 == 0 || i == b.Depth-1 })
	if last := b.Depth - 1; !slices.Contains(b.GlobalLayers, last) { // transformers makes it so
		b.GlobalLayers = append(b.GlobalLayers, last)
	}
	k.Bool("attention_k_eq_v", &global.Hybrid.ValueFromKey)
	gemma4GlobalHeads(k, b, &global)

	rotated := global.HeadDim - 2*global.Hybrid.StillPairs
	k.ropeByLayerType(func(windowed, full *Keys) {
		windowed.ropeType("default")
		windowed.Float("rope_theta", &a.Rope.Theta)
		full.ropeType("proportional")
		full.Float("rope_theta", &global.Rope.Theta)
		full.rotatedShare(&rotated, global.HeadDim, 2)
	})
	global.Heads, global.Bidirectional, global.Hybrid.StillPairs = a.Heads, a.Bidirectional, (global.HeadDim-rotated)/2
	for _, a := range []*Attention{a, &global} {
		a.QKNorm, a.Rope.Dim = QKNormPerHead, a.HeadDim
		a.Hybrid.ValueDim, a.Hybrid.ValueNorm, a.Hybrid.Unscaled = a.HeadDim, true, true
	}
	b.global = global
}

// gemma4GlobalHeads ties the heads of the layers without a window. transformers 5.17 saves them for each such layer.
func gemma4GlobalHeads(k *Keys, b *Blueprint, global *Attention) {
	const key = "per_layer_config"
	k.Harmless("global_head_dim", "num_global_key_value_heads")
	if k.mode != reading {
		k.object.Delete(key)
	}
	layers := k.object.Child(key)
	if layers == nil {
		if k.Size("global_head_dim", &global.HeadDim); global.Hybrid.ValueFromKey {
			k.sizeOr("num_global_key_value_heads", &global.KVHeads, b.Attention.KVHeads)
		} else {
			global.KVHeads = b.Attention.KVHeads
		}
		return
	}
	first := layers.Child(layers.Keys()[0])
	unlike := func(number string) bool {
		layer, err := strconv.Atoi(number)
		own := layers.Child(number)
		return err != nil || !slices.Contains(b.GlobalLayers, layer) || own == nil || first == nil || !bytes.Equal(own.Bytes(), first.Bytes()) ||
			slices.ContainsFunc(own.Keys(), func(key string) bool { return key != "head_dim" && key != "num_key_value_heads" })
	}
	if len(layers.Keys()) != len(b.GlobalLayers) || slices.ContainsFunc(layers.Keys(), unlike) {
		k.fail("%s must give all full_attention layers the same head_dim and num_key_value_heads, and nothing else", key)
		return
	}
	sizes := integers(1, maxSize, true)
	global.HeadDim = cmp.Or(get(k.within(first), "head_dim", sizes), b.Attention.HeadDim)
	global.KVHeads = cmp.Or(get(k.within(first), "num_key_value_heads", sizes), b.Attention.KVHeads)
}
