package model

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// This file holds the groups of keys that several families share.

// Decoder ties the keys that every family has. depthKey is usually "num_hidden_layers".
func (k *Keys) Decoder(b *Blueprint, depthKey string) {
	k.Size("vocab_size", &b.Vocab)
	k.Size("hidden_size", &b.Hidden)
	bind(k, depthKey, &b.Depth, integers(1, MaxLayers, false))
	k.Size("num_attention_heads", &b.Attention.Heads)
	bind(k, "max_position_embeddings", &b.MaxPositions, integers(0, maxLength, false))
	k.Float("rms_norm_eps", &b.NormEps)

	k.causal(&b.Attention.Bidirectional)

	const tied = "tie_word_embeddings"
	outer := *k
	outer.object = k.root
	if !k.object.Has(tied) {
		outer.Bool(tied, &b.Tied)
	} else if bind(k, tied, &b.Tied, booleans) {
		outer.put(tied, b.Tied)
	}
}

// causal ties is_causal, which transformers obeys in every family and saves only when it was set.
func (k *Keys) causal(bidirectional *bool) {
	const key = "is_causal"
	stated := k.object.Has(key) && !get(k, key, booleans)
	if k.mode == reading {
		*bidirectional = stated
	} else if stated != *bidirectional {
		k.put(key, !*bidirectional)
	}
}

// GroupedAttention ties the keys of grouped-query attention and its RoPE. The family has partial
// RoPE if its defaults give a partial_rotary_factor.
func (k *Keys) GroupedAttention(b *Blueprint) {
	a := &b.Attention
	k.sizeOr("num_key_value_heads", &a.KVHeads, a.Heads)
	k.sizeOr("head_dim", &a.HeadDim, b.Hidden/max(a.Heads, 1))
	k.rope(b)
	k.rotatedChannels(a.HeadDim, &a.Rope.Dim)
}

// LatentAttention ties the keys of multi-head latent attention and its RoPE.
func (k *Keys) LatentAttention(b *Blueprint) {
	a := &b.Attention
	unrotated := a.HeadDim - a.Rope.Dim
	k.Optional("q_lora_rank", &a.Latent.QRank)
	k.Size("kv_lora_rank", &a.Latent.KVRank)
	k.Size("qk_nope_head_dim", &unrotated)
	k.Size("qk_rope_head_dim", &a.Rope.Dim)
	k.Size("v_head_dim", &a.Latent.ValueDim)
	a.HeadDim = unrotated + a.Rope.Dim
	a.Latent.NormEps = 1e-6 // whatever rms_norm_eps says
	k.Derived("num_key_value_heads", a.Heads)
	k.Derived("head_dim", a.Rope.Dim)
	k.Derived("qk_head_dim", a.HeadDim)
	k.Require("attention_bias", false)
	k.rope(b)
	k.rotatedChannels(a.Rope.Dim, &a.Rope.Dim)
}

// SlidingWindow ties the key of an attention window that all layers have, or none.
func (k *Keys) SlidingWindow(b *Blueprint) {
	if len(b.GlobalLayers) == b.Depth {
		b.Attention.Window = 0
	}
	k.Optional("sliding_window", &b.Attention.Window)
}

// SwitchedWindow ties Qwen's attention window, which counts only if a flag says so, and returns the flag.
func (k *Keys) SwitchedWindow(b *Blueprint) bool {
	k.Harmless("sliding_window", "max_window_layers")
	on := len(b.GlobalLayers) < b.Depth
	if k.Bool("use_sliding_window", &on); on {
		k.Optional("sliding_window", &b.Attention.Window)
	}
	return on
}

// GroupedRouter ties the keys of DeepSeek-V3's MoE block: sigmoid scores, a selection bias, groups,
// shared experts, dense first layers and multi-token prediction.
func (k *Keys) GroupedRouter(b *Blueprint) {
	k.groupedExperts(b, "n_routed_experts|num_local_experts", "n_shared_experts")
	k.firstDenseLayers(b)
	k.predictionLayers(&b.MTP)
}

// groupedExperts is GroupedRouter less the keys that say which layers have the block.
func (k *Keys) groupedExperts(b *Blueprint, expertsKey, sharedKey string) {
	k.sigmoidRouter(&b.MoE.Router)
	k.Require("moe_layer_freq", 1)
	k.expertSizes(b, expertsKey, sharedKey)
}

func (k *Keys) sigmoidRouter(router *Router) {
	router.Sigmoid, router.SelectionBias = true, true
	k.Require("scoring_func", "sigmoid")
	k.Require("topk_method", "noaux_tc")
	k.Bool("norm_topk_prob", &router.Renormalise)
	k.Float("routed_scaling_factor", &router.Scale)
	k.groups(router)
}

// expertSizes ties the widths, and the numbers of routed, chosen and shared experts.
func (k *Keys) expertSizes(b *Blueprint, expertsKey, sharedKey string) {
	moe := &b.MoE
	k.Size("intermediate_size", &b.Dense)
	k.Size("moe_intermediate_size", &moe.Width)
	k.Size(expertsKey, &moe.Experts)
	k.Size("num_experts_per_tok", &moe.Router.TopK)
	k.sharedExperts(sharedKey, moe)
}

func (k *Keys) sharedExperts(key string, moe *MoE) {
	shared := moe.Shared / max(moe.Width, 1)
	k.Count(key, &shared)
	moe.Shared = shared * moe.Width
}

const firstDenseKey, mtpCountKey = "first_k_dense_replace", "num_nextn_predict_layers"

func (k *Keys) firstDenseLayers(b *Blueprint) {
	dense := get(k, firstDenseKey, integers(0, maxSize, true))
	if k.mode != reading && min(dense, b.Depth) != len(b.DenseLayers) {
		dense = len(b.DenseLayers)
	}
	k.Count(firstDenseKey, &dense)
	b.DenseLayers = b.layersWhere(func(i int) bool { return i < dense })
}

// mlpLayerTypes ties the list of dense and sparse layers. A config without one counts its first dense layers.
func (k *Keys) mlpLayerTypes(b *Blueprint) {
	first := get(k, firstDenseKey, integers(0, maxSize, true))
	layerFlags(k, b, "mlp_layer_types", &b.DenseLayers, [2]string{"sparse", "dense"}, texts, func(i int) bool { return i < first })
	leading := 0
	for slices.Contains(b.DenseLayers, leading) {
		leading++
	}
	if k.mode == creating || k.mode == updating && leading != min(first, b.Depth) {
		k.put(firstDenseKey, leading)
	}
}

// predictionLayers lets the two spellings disagree, since the stored tensors have the last word.
func (k *Keys) predictionLayers(count *int) {
	const key, alias = mtpCountKey, "num_mtp_layers"
	k.Harmless(alias)
	spelling := key
	if !k.object.Has(key) && k.object.Has(alias) {
		spelling = alias
	}
	if bind(k, spelling, count, integers(0, MaxLayers, true)) {
		k.put(key+"|"+alias, *count)
	}
}

func (k *Keys) groups(router *Router) {
	counts := integers(0, maxSize, true)
	groups, top := groupLimit(get(k, "n_group", counts), get(k, "topk_group", counts))
	if k.mode == reading {
		router.Groups, router.TopGroups = groups, top
	} else if k.mode == creating || groups != router.Groups || top != router.TopGroups {
		k.put("n_group", max(router.Groups, 1))
		k.put("topk_group", max(router.TopGroups, 1))
	}
}

// SparseStepRouter ties the keys of Qwen's MoE block: softmax scores, and dense layers by step or by list.
func (k *Keys) SparseStepRouter(b *Blueprint) {
	k.Size("intermediate_size", &b.Dense)
	k.Size("moe_intermediate_size", &b.MoE.Width)
	k.Size("num_experts|num_local_experts", &b.MoE.Experts)
	k.Size("num_experts_per_tok", &b.MoE.Router.TopK)
	k.Bool("norm_topk_prob", &b.MoE.Router.Renormalise)

	step := max(get(k, "decoder_sparse_step", integers(1, maxSize, true)), 1)
	listed, _ := list(k, "mlp_only_layers", integers(-maxSize, maxSize, false))
	dense := b.layersWhere(func(i int) bool { return (i+1)%step != 0 || slices.Contains(listed, i) })
	if k.mode == reading {
		b.DenseLayers = dense
	} else if k.mode == creating || !slices.Equal(dense, b.DenseLayers) {
		k.put("decoder_sparse_step", 1)
		k.put("mlp_only_layers", b.DenseLayers)
	}
}

// LayerTypes ties layer_types to GlobalLayers. local is the name of the other type, and isGlobal
// gives the pattern of a config without the key.
func (k *Keys) LayerTypes(b *Blueprint, local string, isGlobal func(layer int) bool) {
	layerFlags(k, b, "layer_types", &b.GlobalLayers, [2]string{local, "full_attention"}, texts, isGlobal)
}

// layerFlags ties a list with one word for each layer to the layers that have the second word.
func layerFlags[T comparable](k *Keys, b *Blueprint, key string, layers *[]int, words [2]T, c codec[T], usual func(layer int) bool) {
	listed, _ := list(k, key, c)
	switch {
	case k.mode != reading:
		if k.mode == creating || len(listed) > 0 || !slices.Equal(*layers, b.layersWhere(usual)) {
			flags := slices.Repeat([]any{pyjson.From(words[0])}, b.Depth)
			for _, layer := range *layers {
				flags[layer] = pyjson.From(words[1])
			}
			k.put(key, flags)
		}
	case len(listed) == 0:
		*layers = b.layersWhere(usual)
	case len(listed) < b.Depth:
		k.fail("%s lists %d layers, but there are %d", key, len(listed), b.Depth)
	default:
		*layers = b.layersWhere(func(i int) bool {
			if !slices.Contains(words[:], listed[i]) {
				k.fail("%s has %s, which is not supported for this family; want %s or %s", key, pyjson.Show(listed[i]), pyjson.Show(words[0]), pyjson.Show(words[1]))
			}
			return listed[i] == words[1]
		})
	}
}
