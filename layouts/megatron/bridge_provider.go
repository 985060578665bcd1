package megatron

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
)

// This file says what goes into the model section of run_config.yaml, from which Megatron-Bridge builds
// its model provider. A key that is left out silently takes a default, so those that are off are written too.

// The args that a provider has too, under the same name or the one in bridgeNames. Reading the file
// back proves that no setting of the model is missing here.
const (
	// placeKeys say how the model is spread and stored, and so change when it is resharded.
	placeKeys = `tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size expert_tensor_parallel_size
		virtual_pipeline_model_parallel_size pipeline_model_parallel_layout decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers
		make_vocab_size_divisible_by moe_grouped_gemm bf16 fp16`
	architectureKeys = `num_layers hidden_size ffn_hidden_size normalization layernorm_epsilon layernorm_zero_centered_gamma add_bias_linear
		num_attention_heads num_query_groups kv_channels add_qkv_bias qk_layernorm qk_l2_norm softmax_type attention_output_gate
		no_rope_freq window_size window_attn_skip_freq mtp_layer_types mtp_sliding_windows
		position_embedding_type rotary_base rotary_percent rotary_interleaved use_rope_scaling rope_scaling_factor rotary_seq_len_interpolation_factor
		multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rope_type
		original_max_position_embeddings beta_fast beta_slow
		experimental_attention_variant linear_attention_freq linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim
		linear_num_key_heads linear_num_value_heads
		dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk dsa_indexer_topk_freq dsa_indexer_skip_topk_offset
		dsa_indexer_rope_interleaved dsa_indexer_k_norm_epsilon dsa_indexer_rotate_activation dsa_indexer_loss_coeff
		hybrid_attention_pattern full_attn_num_query_groups swa_num_query_groups attention_value_scale softmax_scale final_logit_softcapping
		interleaved_attn_pattern global_head_dim num_global_key_value_heads global_rotary_percent attention_k_eq_v
		num_experts moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size moe_shared_expert_gate
		glu_linear_offset activation_func_clamp_value moe_apply_probs_on_input
		moe_router_topk moe_router_score_function moe_router_pre_softmax moe_router_enable_expert_bias moe_router_num_groups
		moe_router_group_topk moe_router_topk_scaling_factor transformer_impl`
)

// settings is a section of run_config.yaml.
type settings = map[string]any

// function names a function or a constant that Bridge is to import, not call.
func function(name string) settings { return settings{"_target_": name, "_call_": false} }

func providerKey(arg string) string { return cmp.Or(bridgeNames[arg], arg) }

// placeSettings returns those that follow from the grid, the dialect and the edits.
func (p *plan) placeSettings() settings {
	g, dtype := p.grid, function("torch."+torchtype.Name(p.dtype()))
	s := settings{
		"vocab_size": p.arch.Vocab, "should_pad_vocab": p.vocabRows > p.arch.Vocab,
		"params_dtype": dtype, "pipeline_dtype": dtype, "autocast_dtype": dtype,
		"sequence_parallel":                  g.TP > 1 && p.arch.MoE.Experts > 0,
		"microbatch_group_size_per_vp_stage": g.PP,
		// The stages are given by their layers.
		"account_for_embedding_in_pipeline_split": false, "account_for_loss_in_pipeline_split": false,
	}
	for key := range strings.FieldsSeq(placeKeys) {
		s[providerKey(key)] = p.settings.Values[key]
	}
	s["virtual_pipeline_model_parallel_size"] = args.If(g.VPP > 1, g.VPP)
	return s
}

// providerSettings returns the whole model section.
func (p *plan) providerSettings(family bridgeFamily) settings {
	said, s, latent := p.settings.Values, p.placeSettings(), p.arch.Attention.IsLatent()
	keys := strings.Fields(architectureKeys)
	for _, setting := range trainingSettings {
		keys = append(keys, setting.key)
	}
	for _, key := range keys {
		if value, ok := said[key]; ok {
			s[providerKey(key)] = value
		}
	}
	for key, value := range said {
		switch isFactor := key == "rotary_scaling_factor" || key == "mscale" || key == "mscale_all_dim"; {
		case isFactor:
			s[cond.Pick(latent, key, "yarn_"+key)] = value
		case strings.HasPrefix(key, "yarn_") && !latent:
			s[key] = value
		}
	}
	activation := cond.Pick(said["quick_geglu"] == true, "megatron.core.fusions.fused_bias_geglu.quick_gelu", "torch.nn.functional.silu")
	maps.Copy(s, settings{
		"_target_":                            bridgeModels + cmp.Or(family.provider, cond.Pick(latent, "mla_provider.MLAModelProvider", "gpt_provider.GPTModelProvider")),
		"seq_length":                          p.arch.MaxPositions,
		"share_embeddings_and_output_weights": p.arch.Tied,
		"mtp_num_layers":                      args.If(len(p.arch.MTP) > 0, len(p.arch.MTP)),
		"gated_linear_unit":                   true,
		"activation_func":                     function(cmp.Or(family.activation, activation)),
		"hetereogenous_dist_checkpoint":       !p.layerAxis(),
	})
	if latent {
		s["kv_channels"], s["num_query_groups"] = said["qk_pos_emb_head_dim"], said["num_attention_heads"]
		if said["rope_type"] != "yarn" { // The default is 40, which some releases put into the softmax's scale regardless.
			s["rotary_scaling_factor"] = 1.0
		}
	}
	if p.arch.MoE.Experts > 0 {
		s["moe_token_dispatcher_type"] = "alltoall"
	}
	p.addLayerSpec(s, family)
	if p.model.Config != nil {
		p.addConfigSettings(s)
		p.addTowerSettings(s, family)
	}
	return s
}

func (p *plan) addLayerSpec(s settings, family bridgeFamily) {
	const key, specs = "transformer_layer_spec", "megatron.core.models.gpt."
	switch sparse := p.arch.Sparse(); {
	case family.layerSpec != "":
		s[key] = function(bridgeModels + family.layerSpec)
	case s["experimental_attention_variant"] != nil:
		s[key] = function(specs + "experimental_attention_variant_module_specs.get_transformer_block_with_experimental_attention_variant_spec")
	case family.numbered || p.arch.Attention.IsLatent() || !grid.AllEqual(sparse):
		s[key] = settings{"_target_": specs + "gpt_layer_specs.get_gpt_decoder_block_spec", "_partial_": true, "_args_": []any{}, "use_transformer_engine": p.dialect.TE}
	}
}

// addConfigSettings adds what leaves the function alone, but would come back as a default in the
// config.json that Bridge's export writes from this file.
func (p *plan) addConfigSettings(s settings) {
	take := func(key string, configKeys ...string) {
		for _, configKey := range configKeys {
			if value, _ := p.model.Config.Get(configKey); flagWords(value) != "" && s[key] == nil {
				s[key] = value
			}
		}
	}
	take("init_method_std", "initializer_range")
	if _, announced := p.model.Config.Get("num_nextn_predict_layers"); announced {
		s["mtp_num_layers"] = len(p.arch.MTP)
	}
	if p.arch.MoE.Experts == 0 {
		return
	}
	take(auxLossKey, "router_aux_loss_coef", "aux_loss_alpha")
	if scale, _ := p.configAmount("routed_scaling_factor"); scale != "" {
		s["moe_router_topk_scaling_factor"] = p.arch.MoE.Router.Scale
	}
	if groups, _ := p.model.Config.Get("n_group"); groups != nil && s["moe_router_num_groups"] == nil {
		s["moe_router_num_groups"], s["moe_router_group_topk"] = 1, 1 // Every expert can be chosen.
	}
	if width, _ := p.model.Config.Get("intermediate_size"); p.arch.Dense == 0 && flagWords(width) != "" {
		s["ffn_hidden_size"] = width
	}
}

// addTowerSettings adds the sections and token numbers of a multimodal config.
func (p *plan) addTowerSettings(s settings, family bridgeFamily) {
	if family.tower == nil {
		return
	}
	config := p.model.Config
	section := func(key, class string) any {
		value, _ := config.Get(key)
		fields, ok := value.(map[string]any)
		if !ok {
			return nil
		}
		// Bridge would call what a nested _target_ names.
		fields = withoutTargets(fields)
		fields["_target_"] = "transformers.models." + family.configClass + class
		return fields
	}
	s["vision_config"], s["scatter_embedding_sequence_parallel"] = section("vision_config", "VisionConfig"), false
	if family.headKey != "" {
		s[family.headKey] = p.arch.Attention.HeadDim
	}
	if family.tower == gemmaTower {
		text := withoutTargets(maps.Collect(config.All()))
		text["_target_"] = "transformers.models." + family.configClass + "TextConfig"
		s["text_config"], s["audio_config"] = text, section("audio_config", "AudioConfig")
		if count, _ := config.Get("vision_soft_tokens_per_image"); count != nil {
			s["vision_soft_tokens_per_image"] = count
		}
	}
	for token := range strings.FieldsSeq(family.tower.tokens) {
		if value, _ := config.Get(token + "_token_id"); value != nil {
			s[token+"_token_id"] = value
		}
	}
	if family.mropeSection == nil {
		return
	}
	s["position_embedding_type"], s["mrope_section"] = "mrope", family.mropeSection
	for _, key := range []string{"rope_scaling", "rope_parameters"} {
		value, _ := config.Get(key)
		if rope, _ := value.(map[string]any); rope["mrope_section"] != nil {
			s["mrope_section"] = rope["mrope_section"]
		}
	}
}

func withoutTargets(fields settings) settings {
	kept := settings{}
	for key, value := range fields {
		if !strings.HasPrefix(key, "_") {
			kept[key] = plainValue(value)
		}
	}
	return kept
}

func plainValue(value any) any {
	switch v := value.(type) {
	case settings:
		return withoutTargets(v)
	case []any:
		v = slices.Clone(v)
		for i := range v {
			v[i] = plainValue(v[i])
		}
		return v
	}
	return value
}
