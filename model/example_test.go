package model_test

import (
	"fmt"
	"log"

	"github.com/moeckpt/moeckpt/model"
)

// dots1 has Qwen3's attention and DeepSeek-V3's MoE block.
var dots1 = model.Family{
	Name:         "dots1",
	Architecture: "Dots1ForCausalLM",
	Defaults: `{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "num_key_value_heads": 32,
		"sliding_window": 4096, "max_window_layers": 62, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}`,
	Describe: func(k *model.Keys, b *model.Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.GroupedAttention(b)
		k.Bool("attention_bias", &b.Attention.QKVBias, &b.Attention.OutBias)
		b.Attention.QKNorm = model.QKNormPerHead

		fullLayers := b.Depth
		k.Count("max_window_layers", &fullLayers)
		k.Optional("sliding_window", &b.Attention.Window)
		k.LayerTypes(b, "sliding_attention", func(layer int) bool { return layer < fullLayers })

		k.Require("hidden_act", "silu")
		k.GroupedRouter(b)
	},
}

func init() { model.Register(dots1) }

func ExampleRegister() {
	config, err := model.ParseConfig([]byte(`{"model_type": "dots1", "vocab_size": 100, "hidden_size": 64,
		"num_hidden_layers": 2, "num_attention_heads": 32, "intermediate_size": 96, "moe_intermediate_size": 16,
		"n_routed_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 2, "first_k_dense_replace": 1}`))
	if err != nil {
		log.Fatal(err)
	}
	spec, err := config.Spec()
	if err != nil {
		log.Fatal(err)
	}
	names, _ := config.Names()
	shared := model.Param{Role: model.SharedUp, Layer: 1}
	fmt.Println(names.Of(spec, shared), spec.Shape(shared))
	// Output: model.layers.1.mlp.shared_experts.up_proj.weight [32 64]
}
