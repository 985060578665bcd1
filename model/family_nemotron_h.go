package model

import (
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/pyjson"
)

var nemotronH = Family{
	Name:         "nemotron_h",
	Architecture: "NemotronHForCausalLM",
	Defaults: `{"vocab_size": 131072, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
		"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "intermediate_size": 21504, "hybrid_override_pattern": "ME*-",
		"mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4,
		"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688,
		"norm_topk_prob": true, "routed_scaling_factor": 1}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Size("vocab_size", &b.Vocab)
		k.Size("hidden_size", &b.Hidden)
		bind(k, "max_position_embeddings", &b.MaxPositions, integers(0, maxLength, false))
		k.Float("layer_norm_epsilon", &b.NormEps)
		k.Bool("tie_word_embeddings", &b.Tied)
		for _, key := range []string{"attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"} {
			k.Require(key, false)
		}
		nemotronLayers(k, b)
		nemotronMixers(k, b)
		nemotronMLPs(k, b)
		k.Harmless("num_logits_to_keep", "rescale_prenorm_residual", "residual_in_fp32", "norm_eps", "rms_norm_eps")
	},
	Names:   nemotronNames("backbone.", nemotronNames("model.")),
	Lenient: true,
}

// nemotronNames takes the module that holds the layers, which transformers 5 renames in memory.
func nemotronNames(body string, variants ...Names) Names {
	return Names{
		Body: body, MoE: "mixer", Dense: "mixer", Variants: variants,
		Modules: map[string]string{"self_attn": "mixer", "input_layernorm": "norm", "post_attention_layernorm": "norm"},
		Paths:   map[Role]string{Embedding: body + "embeddings.weight", FinalNorm: body + "norm_f.weight", MTPFinalNorm: "final_layernorm.weight"},
		MTP:     MTPNames{Layers: "mtp.layers.", Split: true, NoCopies: true},
	}
}

func nemotronMixers(k *Keys, b *Blueprint) {
	a, m := &b.Attention, &b.Mamba
	k.causal(&a.Bidirectional)
	k.Size("num_attention_heads", &a.Heads)
	k.sizeOr("num_key_value_heads", &a.KVHeads, a.Heads)
	k.Size("head_dim|attention_head_dim", &a.HeadDim)
	k.Harmless("rope_theta", "partial_rotary_factor") // some configs have them, but there is no RoPE

	k.Size("mamba_num_heads", &m.Heads)
	k.Size("mamba_head_dim", &m.HeadDim)
	k.Size("n_groups|mamba_n_groups", &m.Groups)
	k.Size("ssm_state_size", &m.State)
	k.Size("conv_kernel|mamba_d_conv", &m.Kernel)
	k.Require("mamba_hidden_act", "silu", "swish")
	k.Require("use_conv_bias", true)
	k.refuseOthers("mamba_conv_bias", true)
	k.Harmless("expand", "chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "time_step_min", "time_step_max", "time_step_floor",
		"time_step_limit", "time_step_rank")
}

func nemotronMLPs(k *Keys, b *Blueprint) {
	moe, router := &b.MoE, &b.MoE.Router
	k.Require("mlp_hidden_act", "relu2")
	b.DenseActivation, moe.Activation.Kind = SquaredReLU, SquaredReLU
	k.Size("intermediate_size", &b.Dense)
	k.Size("moe_intermediate_size", &moe.Width)
	k.Size("moe_shared_expert_intermediate_size", &moe.Shared)
	k.Optional("moe_latent_size", &moe.Latent)
	k.Size("n_routed_experts|num_local_experts", &moe.Experts)
	k.Size("num_experts_per_tok", &router.TopK)
	k.Bool("norm_topk_prob", &router.Renormalise)
	k.Float("routed_scaling_factor", &router.Scale)
	k.groups(router)
	router.Sigmoid, router.SelectionBias = true, true
	k.Harmless("n_shared_experts", "moe_shared_expert_overlap")
}

// nemotronBlocks spells each kind of layer: by its letter in a pattern, and by its words in a list, the newest first.
var nemotronBlocks = []struct {
	kind   BlockKind
	letter string
	words  []string
}{
	{MambaBlock, "M", []string{"linear_attention", "mamba"}},
	{AttentionBlock, "*", []string{"full_attention", "attention"}},
	{MLPBlock, "-", []string{"mlp"}},
	{MoEBlock, "E", []string{"moe"}},
}

// nemotronLayers ties the kinds of the layers, which have one block each. An MTP layer has attention and experts.
func nemotronLayers(k *Keys, b *Blueprint) {
	const patternKey, listKey, mtpLetters = "hybrid_override_pattern", "layers_block_type", "*E"
	letters := k.blockLetters(patternKey, listKey)
	if k.mode != reading {
		var wanted string
		var words []string
		for i := range b.Depth {
			for _, block := range nemotronBlocks {
				if !slices.Contains(b.Without[block.kind], i) {
					wanted, words = wanted+block.letter, append(words, block.words[0])
				}
			}
		}
		if listed := k.object.Value(listKey) != nil; wanted != letters || k.mode == creating {
			if listed {
				k.put(listKey, words)
			}
			if !listed || k.object.Has(patternKey) {
				k.put(patternKey, wanted)
			}
		}
		letters = wanted
	}
	b.Depth = len(letters)
	k.Harmless("num_hidden_layers")
	k.Derived("num_hidden_layers", b.Depth)

	if k.predictionLayers(&b.MTP); k.mode == creating && b.MTP > 0 {
		k.put("mtp_"+patternKey, mtpLetters)
	}
	if inMTP := k.blockLetters("mtp_"+patternKey, "mtp_"+listKey); b.MTP > 0 && inMTP != "" && inMTP != mtpLetters {
		k.fail("mtp_%s is %q; want %q", patternKey, inMTP, mtpLetters)
	}
	b.Without = map[BlockKind][]int{}
	for _, block := range nemotronBlocks {
		for i := range min(b.Depth, MaxLayers) + b.MTP {
			if i < b.Depth && letters[i:i+1] != block.letter || i >= b.Depth && !strings.Contains(mtpLetters, block.letter) {
				b.Without[block.kind] = append(b.Without[block.kind], i)
			}
		}
	}
}

// blockLetters reads kinds of layer from a list, which transformers 5 writes and prefers, or else from a pattern.
func (k *Keys) blockLetters(patternKey, listKey string) string {
	letters := get(k, patternKey, texts)
	if words, listed := list(k, listKey, texts); listed {
		letters = strings.Join(lists.Convert(words, func(word string) string {
			for _, block := range nemotronBlocks {
				if slices.Contains(block.words, word) {
					return block.letter
				}
			}
			k.fail("%s has %s; want linear_attention, full_attention, mlp or moe", listKey, pyjson.Show(word))
			return ""
		}), "")
	}
	if strings.Trim(letters, "M*-E") != "" {
		k.fail("%s is %s; want only M, *, - and E", patternKey, pyjson.Show(letters))
	}
	return letters
}
