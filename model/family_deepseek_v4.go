package model

import "maps"

var deepseekV4 = Family{
	Name:         "deepseek_v4",
	Architecture: "DeepseekV4ForCausalLM",
	Defaults: `{"vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43, "num_attention_heads": 64,
		"max_position_embeddings": 1048576, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "compress_rope_theta": 1.6e5,
		"head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
		"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
		"moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 6, "routed_scaling_factor": 1.5,
		"swiglu_limit": 10, "num_hash_layers": 3, "num_nextn_predict_layers": 1}`,
	Describe: func(k *Keys, b *Blueprint) {
		k.Decoder(b, "num_hidden_layers")
		k.predictionLayers(&b.MTP)
		k.Size("hc_mult", &b.Hyper.Streams)
		k.Size("hc_sinkhorn_iters", &b.Hyper.Iterations)
		k.Float("hc_eps", &b.Hyper.Eps)

		a := &b.Attention
		k.Require("num_key_value_heads", 1)
		k.Require("attention_bias", false)
		k.Size("head_dim", &a.HeadDim)
		k.Size("q_lora_rank", &a.Compressed.QRank)
		k.Size("o_groups", &a.Compressed.Groups)
		k.Size("o_lora_rank", &a.Compressed.GroupRank)
		k.Size("sliding_window", &a.Window)
		k.pools(b)
		k.pooledRope(b)
		k.indexer(b)

		moe, router := &b.MoE, &b.MoE.Router
		k.Require("hidden_act", "silu", "swish")
		k.Require("scoring_func", "sqrtsoftplus")
		k.Require("topk_method", "noaux_tc")
		k.Require("norm_topk_prob", true)
		k.Require("n_shared_experts", 1)
		k.refuseOthers("mlp_bias", false)
		k.Size("moe_intermediate_size", &moe.Width)
		k.Size("n_routed_experts|num_local_experts", &moe.Experts)
		k.Size("num_experts_per_tok", &router.TopK)
		k.Float("routed_scaling_factor", &router.Scale)
		k.Float("swiglu_limit", &moe.Activation.Limit)
		k.hashLayers(b)
		moe.Shared, moe.Activation.Kind = moe.Width, LimitedSwiGLU
		router.SqrtSoftplus, router.SelectionBias, router.Renormalise = true, true, true
	},
	Names:   deepseekV4Names(),
	Lenient: true,
}

// deepseekV4Names returns DeepSeek's own names. transformers reads them, but saves a mixture of those and its own.
func deepseekV4Names() Names {
	published := Names{
		Layers: "layers.", MoE: "ffn",
		Modules: map[string]string{"self_attn": "attn", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
		Paths:   map[Role]string{Embedding: "embed.weight", FinalNorm: "norm.weight", Head: "head.weight"},
		Roles: map[Role]string{
			Gate: "w1.weight", Up: "w3.weight", Down: "w2.weight", SharedGate: "w1.weight", SharedUp: "w3.weight", SharedDown: "w2.weight",
			SelectionBias: "bias", MTPFinalNorm: "norm.weight",
		},
		MTP: MTPNames{Layers: "mtp.", NoCopies: true},
	}
	saved := published
	saved.Layers, saved.Roles = "", maps.Clone(published.Roles)
	saved.Roles[KVLatentNorm] = "norm.weight"
	saved.Paths = map[Role]string{
		Head: "head.weight", CollapseWeight: "model.hc_head.hc_fn", CollapseBias: "model.hc_head.hc_base", CollapseScale: "model.hc_head.hc_scale",
	}
	published.Variants = []Names{saved, withScorer(published), withScorer(saved)}
	return published
}

// withScorer puts the weights of the indexer's heads in a module of their own, as Megatron-Bridge exports them.
func withScorer(n Names) Names {
	n.Roles = maps.Clone(n.Roles)
	n.Roles[IndexerHeadWeights] = "indexer.scorer.weights_proj.weight"
	return n
}
