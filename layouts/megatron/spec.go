package megatron

import (
	"cmp"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	quickGELUAlpha = 1.702
	// latentNormEps is what transformers gives the latent norms, whatever the config says.
	latentNormEps = 1e-6
)

// A shapeFinder returns the shape of a tensor whose name ends in suffix, or nil.
type shapeFinder func(suffix string) tensor.Shape

// spec returns the architecture that Megatron builds from the args, less its vocabulary. The stored
// tensors tell what a custom layer spec would have changed.
func (a *args) spec(stored shapeFinder) *model.Spec {
	spec := &model.Spec{
		Hidden:       a.need("hidden_size", maxSize),
		Tied:         !a.on("untie_embeddings_and_output_weights"),
		NormEps:      a.number("layernorm_epsilon", a.number("norm_epsilon", 0)),
		MaxPositions: a.size("max_position_embeddings", 0, maxLength),
		Layers:       make([]model.Layer, a.need("num_layers", maxLayers)),
	}
	count := len(spec.Layers)
	attention, moe := a.attention(spec.Hidden, stored), a.moe()
	double := stored(".self_attention_1.linear_proj.weight") != nil
	sparse := a.pattern("moe_layer_freq", count, true, func(layer, period int) bool { return layer%period == 0 })
	noRope := a.pattern("no_rope_freq", count, false, func(layer, period int) bool { return (layer+1)%period == 0 })
	windowed := a.pattern("window_attn_skip_freq", count, true, func(layer, period int) bool { return (layer+1)%period != 0 })
	for i := range spec.Layers {
		layer := &spec.Layers[i]
		layer.Attention, layer.Double = attention, double
		if !windowed[i] {
			layer.Attention.Window = 0
		}
		if noRope[i] {
			layer.Attention.Rope = model.Rope{}
		} else if a.on("qk_l2_norm") {
			layer.Attention.QKNorm = model.QKNormWeightless
		}
		if sparse[i] && i >= a.size("first_k_dense_replace", 0, maxSize) {
			layer.MoE = moe
		}
		if layer.MoE.Experts == 0 || double {
			layer.Dense = a.need("ffn_hidden_size", maxSize)
		}
		if (layer.Dense > 0 || moe.Shared > 0) && (moe.Bias || moe.Activation.Kind != model.SwiGLU) {
			a.failf("dense layers and shared experts need swiglu and no add_bias_linear; moeckpt cannot convert others")
		}
	}
	a.addMTP(spec)
	return spec
}

// addMTP gives the Spec the MTP layers that were saved, each built like the last layer.
func (a *args) addMTP(spec *model.Spec) {
	spec.MTP = nil
	for range a.size("mtp_num_layers", 0, maxLayers) {
		spec.MTP = append(spec.MTP, spec.Layers[len(spec.Layers)-1])
	}
}

func (a *args) attention(hidden int, stored shapeFinder) model.Attention {
	heads := a.need("num_attention_heads", maxHeads)
	at := model.Attention{Heads: heads, KVHeads: heads, Window: a.window()}
	switch a.text("softmax_type", "vanilla") {
	case "vanilla":
	case "learnable":
		at.Sinks = true
	default:
		a.reject("softmax_type", "vanilla or learnable")
	}
	if a.on("multi_latent_attention") {
		at.Rope = a.rope(a.need("qk_pos_emb_head_dim", maxSize))
		at.HeadDim = a.need("qk_head_dim", maxSize) + at.Rope.Dim
		at.Latent = model.Latent{
			QRank: a.size("q_lora_rank", 0, maxSize), KVRank: a.need("kv_lora_rank", maxSize),
			ValueDim: a.need("v_head_dim", maxSize), NormEps: latentNormEps, Rescale: a.on("enable_mla_scale_q_lora"),
		}
		if a.on("enable_mla_scale_kv_lora") != at.Latent.Rescale {
			a.reject("enable_mla_scale_kv_lora", "the same as enable_mla_scale_q_lora")
		}
		return at
	}
	if a.on("group_query_attention") {
		at.KVHeads = a.size("num_query_groups", heads, heads)
	}
	if heads%at.KVHeads != 0 {
		a.reject("num_query_groups", "a divisor of num_attention_heads")
	}
	at.HeadDim = a.size("kv_channels", hidden/heads, maxSize)
	at.Rope = a.rope(int(float64(at.HeadDim) * min(a.number("rotary_percent", 1), 1)))
	at.OutBias = a.on("add_bias_linear")
	at.QKVBias = at.OutBias || a.on("add_qkv_bias")
	if a.on("qk_layernorm") {
		at.QKNorm = model.QKNormPerHead
		if shape := stored(".q_layernorm.weight"); heads > 1 && len(shape) > 0 && shape[len(shape)-1] == heads*at.HeadDim {
			at.QKNorm = model.QKNormAllHeads
		}
	}
	return at
}

// window counts the token itself, which Megatron's (left, right) does not.
func (a *args) window() int {
	if !a.on("window_size") {
		if a.on("sliding_window") && !a.knows("qkv_type") { // MindSpeed's flag, not a config's key
			a.reject("sliding_window", "None; moeckpt reads a window from window_size only")
		}
		return 0
	}
	sides, _ := pickle.AsInts(a.values["window_size"])
	if len(sides) != 2 || sides[0] < -1 || sides[0] > maxLength || sides[1] != 0 {
		a.reject("window_size", "(n, 0)")
		return 0
	}
	return sides[0] + 1
}

func (a *args) moe() model.MoE {
	if !a.on("num_experts") {
		a.failf("num_experts is not set; moeckpt converts Mixture-of-Experts models only")
	}
	m := model.MoE{
		Experts:     a.size("num_experts", 1, maxExperts),
		ZeroExperts: a.size("num_zero_experts", 0, maxExperts),
		Width:       a.size("moe_ffn_hidden_size", 0, maxSize),
		Activation:  a.activation(),
		Bias:        a.on("add_bias_linear"),
		Shared:      a.size("moe_shared_expert_intermediate_size", 0, maxSize),
	}
	if m.Width == 0 {
		m.Width = a.need("ffn_hidden_size", maxSize)
	}
	m.Shared = cmp.Or(m.Shared, m.Width*a.size("n_shared_experts", 0, maxHeads))
	m.SharedScale = m.Shared > 0 && (a.on("moe_shared_expert_gate") || a.on("shared_expert_gate"))
	m.Router = a.router(m.Experts + m.ZeroExperts)
	return m
}

func (a *args) activation() model.Activation {
	limit, offset := a.number("activation_func_clamp_value", 0), a.number("glu_linear_offset", 0)
	switch {
	case a.on("quick_geglu") && offset == 1 && limit > 0:
		return model.Activation{Kind: model.ClampedSwiGLU, Alpha: quickGELUAlpha, Limit: limit}
	case a.on("quick_geglu") || offset != 0 || limit != 0:
		a.failf("quick_geglu, glu_linear_offset 1 and activation_func_clamp_value must come together; moeckpt cannot convert other mixtures")
	case !a.on("swiglu"):
		return model.Activation{Kind: model.GELU}
	}
	return model.Activation{Kind: model.SwiGLU}
}

func (a *args) router(experts int) model.Router {
	r := model.Router{
		TopK:          a.need("moe_router_topk", experts),
		LogitBias:     a.on("add_bias_linear"),
		SelectionBias: a.on("moe_router_enable_expert_bias"),
		Renormalise:   !a.on("moe_router_pre_softmax"),
		Scale:         cmp.Or(a.number("moe_router_topk_scaling_factor", 1), 1),
		ScaleInput:    a.on("moe_apply_probs_on_input"),
	}
	switch a.text("moe_router_score_function", "softmax") {
	case "softmax":
	case "sigmoid":
		r.Sigmoid, r.Renormalise = true, r.TopK > 1
	default:
		a.reject("moe_router_score_function", "softmax or sigmoid")
	}
	// Some kinds of load balancing change the routing. A list of kinds can hold only losses.
	balancing, _ := a.values[balancingKey].(string)
	if balancing == softmaxTopK {
		r.Sigmoid, r.Renormalise = false, a.on("norm_topk_prob")
		return r
	}
	if !slices.Contains([]string{"", "none", "aux_loss", "seq_aux_loss", "global_aux_loss"}, balancing) {
		a.reject("moe_router_load_balancing_type", "one that leaves the choice of experts alone, such as aux_loss")
	}
	groups := a.size("moe_router_num_groups", 0, experts)
	if top := a.size("moe_router_group_topk", groups, maxExperts); top < groups {
		r.Groups, r.TopGroups = groups, top
		if experts%groups != 0 {
			a.reject("moe_router_num_groups", "a divisor of the number of experts")
		}
		if !r.Sigmoid && r.Renormalise {
			a.failf("moe_router_num_groups without moe_router_pre_softmax ranks groups by their logits; moeckpt cannot convert such a router")
		}
	}
	return r
}
