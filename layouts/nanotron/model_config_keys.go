package nanotron

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A key of model_config is mapped (a field of modelConfig), harmless, refused or unknown.

// harmlessKeys are the other keys that nanotron defines. None changes the weights or the forward pass.
var harmlessKeys = strings.Fields(`
	bos_token_id eos_token_id pad_token_id initializer_range pretraining_tp use_cache rope_scaling
	moe_capacity_factor z_loss_enabled z_loss_coefficient log_attn_probs flex_attention_mask
	ring_attn_heads_k_stride _attn_implementation _fused_rotary_emb _fused_rms_norm _use_qkv_packed
	_use_doc_masking _is_using_mup router_aux_loss_coef token_dispatcher_type`)

// refusedKeys change the forward pass wherever they are known. Only a fork of nanotron would have them.
var refusedKeys = strings.Fields(`
	norm_topk_prob scoring_func topk_method routed_scaling_factor n_group topk_group
	head_dim partial_rotary_factor interleaved_rotary rope_seq_len_scaling_factor sliding_window use_sliding_window
	use_qk_norm qk_layernorm clip_qkv attn_logit_softcapping final_logit_softcapping`)

// checkKeys refuses or names the settings that are switched on and that nanotron does not define.
func (c *modelConfig) checkKeys() (warnings []string, err error) {
	others := c.Other
	if c.Qwen.MoE != nil {
		others = merged(others, c.Qwen.MoE.Other)
	}
	var unknown []string
	for _, key := range slices.Sorted(maps.Keys(others)) {
		switch value := others[key]; {
		case key == "is_causal" && value == false, switchedOn(value) && slices.Contains(refusedKeys, key):
			return nil, fmt.Errorf("%q is not a setting of nanotron's, and a fork that obeys it (%v) computes another function than the one that would be converted", key, value)
		case switchedOn(value) && !slices.Contains(harmlessKeys, key):
			unknown = append(unknown, fmt.Sprint(key, " ", value))
		}
	}
	if unknown != nil {
		warnings = append(warnings, "model_config has settings that nanotron does not define, so they are neither converted nor verified: "+strings.Join(unknown, ", "))
	}
	if c.Other["rope_scaling"] != nil {
		warnings = append(warnings, "rope_scaling is set, but nanotron ignores it; the model is read as it was trained, without")
	}
	return warnings, nil
}

func switchedOn(value any) bool {
	return !slices.Contains([]string{"<nil>", "false", "0", "", "[]", "map[]"}, fmt.Sprint(value))
}
