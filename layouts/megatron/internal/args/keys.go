package args

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
)

// This file classes the keys of args and run_config.yaml in Megatron-LM 0.13 to 0.20, Megatron-Bridge
// and MindSpeed-LLM. A key is mapped if the code that reads it says so, refused or warned of if it is
// named here, and harmless if it fits a pattern or a word. What is left is unknown.

var mapped = map[string]bool{}

// Map declares keys that are read into the Spec, the grid or the dialect, or handed on as flags. It lifts
// any refusal of them. Call it from an init function.
func Map(keys string) {
	for key := range strings.FieldsSeq(keys) {
		mapped[key] = true
	}
}

// mappedWith gives, for keys that are read only in some checkpoints, the key that those have.
var mappedWith = map[string]string{}

// MapWith lifts the refusal of some keys in the args that have a marker.
func MapWith(marker, keys string) {
	for key := range strings.FieldsSeq(keys) {
		mappedWith[key] = marker
	}
}

// refusedKeys change the layout or the function in a way that no Spec can say. "key=value" names the
// one value that does not; for the others that is None, False or 0.
var refusedKeys = []keyGroup{
	{"gate and up rows that alternate in blocks", "moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size"},
	{"another kind of norm", "normalization=RMSNorm input_embeds_norm no_post_layer_norm"},
	{"norm weights stored less one", "layernorm_zero_centered_gamma apply_layernorm_1p add_rmsnorm_offset"},
	{"another kind of residual connection", `apply_residual_connection_post_layernorm post_norm moe_shortcut_connection
		enable_mhc_connections enable_hyper_connections enable_mhc`},
	{"another kind of attention", `attention_output_gate head_wise_attn_gate experimental_attention_variant linear_attention_freq
		linear_attention_type full_attention_interval interleave_sliding_window softmax_scale query_pre_attn_scalar attention_value_scale
		enable_dsa_indexer csa_compress_ratios kv_compress share_kvstates cla_share_factor=1`},
	{"another kind of positions", "mrope_section rotary_base_per_layer use_glm_rope yarn_scaling_factor=1"},
	{"capped attention scores or logits", "attn_logit_softcapping output_logit_softcapping final_logit_softcapping"},
	{"layers of other kinds", `is_hybrid_model hybrid_layer_pattern hybrid_override_pattern heterogeneous_layers_config_path
		heterogeneous_layers_config_encoded_json heterogeneous_block_specs n_hash_layers moe_n_hash_layers mtp_use_repeated_layer`},
	{"another activation function", `squared_relu geglu gelu_tanh swiglu_limit
		activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear`},
	{"groups of experts that follow the grid", "moe_router_topk_limited_devices"},
	{"another kind of experts", "moe_latent_size moe_use_sinkhorn moe_model_type=megatron_moe"},
	{"scaled embeddings or logits", "use_mup scale_emb scale_depth dim_model_base output_multiplier_scale embedding_multiplier_scale=1"},
	{"another order of layers in the pipeline", "noop_layers schedules_method encoder_pipeline_model_parallel_size"},
	{"another way of splitting weights", "moe_extended_tp mla_mm_split tp_2d use_nd_matmul unaligned_linear"},
}

// warnedKeys made the run compute something else than the model that its weights are.
var warnedKeys = []keyGroup{
	{"the run replaced its router's choices, as benchmarks do", "moe_router_force_load_balancing fix_router"},
	{"the run added a random bias to its router's logits, as benchmarks do", "moe_router_force_biased"},
	{"the run dropped the tokens over an expert's capacity", "moe_expert_capacity_factor moe_expert_rank_capacity_factor"},
}

type keyGroup struct{ meaning, keys string }

// harmlessKeys are patterns for the settings that leave the function and the stored weights alone.
const harmlessKeys = "" +
	// Parts of a feature that is refused above, or that shows in the tensors.
	`dsa_* index_* csa_* compress_* o_groups o_lora_rank sliding_window_size original_seq_len rope_theta rope_factor scale_fmt
	linear_*_dim linear_num_*_heads gdn_* gdp_* mamba_* hybrid_*_ratio hybrid_stack_spec mtp_hybrid_override_pattern mhc_* hc_*
	num_residual_streams mup_* mrope_interleaved relative_attention_* *alibi* fill_neg_inf longrope_* *_freq_factor long_* short_*
	dynamic_factor expert_interval noisy_gate_policy moe_train_capacity_factor shared_expert_gate_output_dimension lora_* lu_lora_*
	spec *_spec add_position_embedding add_dense_bias add_output_layer_bias skip_bias_add openai_gelu fc_type no_enable_linear_qkv
	multi_head_latent_attention qk_*_head_dim moe_no_drop moe_dynamic_padding use_rts enable_token_rearrange_opt ` +
	// Other models, and their data.
	`encoder_num_layers decoder_num_layers retro_* retriever_* biencoder_* bert_* ict_* dino_* vision_* swin_* img_? patch_dim num_channels num_classes
	classes_fraction mask_* query_in_block_prob use_one_sent_docs indexer_* output_bert_embeddings ` +
	// How the run trained.
	`qk_clip* mtp_detach_heads mtp_hsm mtp_enabled mtp_standalone input_jitter seq_aux moe_router_quantile_balancing_ema moe_token_dropping
	moe_pad_* moe_*upcycling* moe_enable_routing_replay moe_routing_trace_* freeze_* apply_wd_to_qk_layernorm wd_incr_steps wsd_decay_steps logits_load_* variable_seq_lengths *weight_decay*
	hysteresis use_ema ema_decay kl_* pref_ftx ref_model refer_model_iter reset_* sft* finetune stage split sample_rate *seq_length
	fix_sub_seq_length *attention_mask* *_tockens sparse_mode shape_order ` +
	// Precision and kernels.
	`*_dtype apply_query_key_layer_scaling fp32_residual_connection moe_revert_type_after_topk attention_backend *persist_layer_norm
	memory_efficient_layer_norm use_te_* te_* use_transformer_engine_* *grouped_gemm* moe_use_grouped_tensor use_gmm_* mlp_chunks_*
	fallback_to_eager_attn use_legacy_* use_flashinfer_* moe_router_padding_* mla_fa_* padded_base_length *_absorb output_layer_slice_num
	apply_rope_no_in_complex no_use_sparse_c8_indexer *clone_scatter* disable_jit_fuser jit_compile onnx_safe o2_* optimization_level ` +
	// Where layers and ranks lie.
	`num_layers_*_stage num_layer_list tp_? nd?_dim1_size pp_schedule_list optimized_mbs_* mbs_idx ampipe_* *pipe_experts* use_nanopipe*
	layerzero* enable_zero3 *expert_placement* balanced_moe_* trans_hot_* *_num_weight_shards kv_head_repeat_before_uly_alltoall
	ulysses_* use_ulysses_* moe_*alltoall* moe_bmm_mc2 moe_enable_deepep moe_hybridep_* moe_deepep_* moe_ncclep_* moe_paged_stash* use_ascend_* coc_*
	use_layer_wise_param_layout use_tp_pp_dp_mapping suggested_communication_unit_size dualpipev_dw_detach ` +
	// What MindSpeed's converter notes of the tensors.
	`mlp_experts_flag qkv_type transformerlayer_type moe_intermediate_size ` +
	// The rest.
	`load load_* *_load no_load_* *_func *_hooks _* hf_model_* model_type* *_token_id should_pad_vocab pad_* padded_samples merge_file vocab_*
	special_tokens *_template prompt_type num_speculative_tokens max_tokens_to_oom do_* test_mode enable_experimental yaml_cfg builder transformer
	log_max_attention_logit most_recent_k verify_integrity num_floating_point_operations_so_far iter_per_epoch refit_method high_priority_* fake_process_group
	create_all_gather_group *symmetric* use_sharp sharp_* enable_msc lazy_mpu_init restore_modelopt_state *_window_size timers
	task top_? temperature max_length max_new_tokens add_eos_token history_turns ai_framework master_* *nnodes nproc_per_node auto_settings*
	aiqos* ttp_* qad_* qat_* enable_high_availability enable_hbmfault_repair enable_worker_reboot no_shared_storage no_shuffle no_cut_token
	barrier_with_L1_time filter_warnings modules_to_filter result_rejected_tracker_filename runtime_time_unit set_level_for_all_loggers op_cal_tflops additional_config
	append_eod broadcast chain_of_thought cut_max_seqlen greedy handler_name interleave_probs keep_newlines mix_strategy n_subs
	origin_postprocess output_prefix reasoning_effort reward_tokens split_sentences streaming`

// harmlessWords mark a key as one about the run and not the model, wherever they stand in it.
const harmlessWords = `
	logs logging logger tensorboard wandb otel timing profile profiling profiler nvtx record recorder straggler inspector app
	save checkpoint checkpoints ckpt async replication exit autoresume inprocess ft fault rerun injection check deprecated dump
	data dataset dataloader mmap fim tokenizer tiktoken gigatoken remote samples workers path dir file batch microbatch microbatches
	train training eval evaluation validation iteration iterations iters seed rng initialization deterministic
	optimizer optim lr adam sgd muon lion warmup scheduler grad grads gradient wgrad loss entropy rl grpo dpo langrl inference prefill
	pipeline rank ranks world distributed dist ddp fsdp fsdp2 hsdp gtp cp sharding nccl hccl gloo comm p2p overlap gather amax
	dispatcher dispatch packed packing varlen thd fp16 bf16 fp32 fp8 fp4 autocast precision quant kitchen fusion fused flash triton
	cuda cpu gpu npu memory mem gc cache buffer offload offloading offloaded recompute swap activations pad
	datasets keys prompt thinking pack convert`

// doubtfulWords are harmless too, except beside one of blockWords, as in "use_parallel_residual".
var doubtfulWords, blockWords = strings.Fields("log init parallel"), strings.Fields("attention attn residual gate rope scale scaling")

// modelWords mark an unknown key of args as one about the model. Forks add hundreds of other kinds.
const modelWords = `attention attn qk qkv kv head heads mla rope rotary yarn window position positions norm layernorm rmsnorm
	activation act glu swiglu mlp ffn moe expert experts router gate residual embedding embeddings logit logits softmax softcap softcapping
	hidden layer layers mtp bias scale scaling multiplier factor clamp model`

// IsMapped reports whether Map has declared a key.
func IsMapped(key string) bool { return mapped[key] }

var runWordList, modelWordList = strings.Fields(harmlessWords), strings.Fields(modelWords)

// knownPatterns lists the harmless, the refused and the warned keys.
var knownPatterns = sync.OnceValue(func() []string {
	patterns := strings.Fields(harmlessKeys)
	for _, group := range slices.Concat(refusedKeys, warnedKeys) {
		for entry := range strings.FieldsSeq(group.keys) {
			key, _, _ := strings.Cut(entry, "=")
			patterns = append(patterns, key)
		}
	}
	return patterns
})

// IsKnown reports whether a key has a class.
func IsKnown(key string) bool {
	if mapped[key] || hasWord(key, runWordList) || hasWord(key, doubtfulWords) && !hasWord(key, blockWords) {
		return true
	}
	return slices.ContainsFunc(knownPatterns(), func(pattern string) bool {
		if !strings.ContainsAny(pattern, "*?") { // Most are plain names, for which path.Match is slow.
			return pattern == key
		}
		matched, _ := path.Match(pattern, key)
		return matched
	})
}

func hasWord(key string, words []string) bool {
	return slices.ContainsFunc(strings.Split(key, "_"), func(word string) bool { return slices.Contains(words, word) })
}

// switchedOn calls found for each key of the groups that does not have its neutral value.
func (a *Args) switchedOn(groups []keyGroup, found func(key, neutral, meaning string)) {
	for _, group := range groups {
		for entry := range strings.FieldsSeq(group.keys) {
			key, neutral, _ := strings.Cut(entry, "=")
			if cond.Pick(neutral == "", a.On(key), a.Has(key) && strings.Trim(Show(a.Values[key]), `"`) != neutral) {
				found(key, neutral, group.meaning)
			}
		}
	}
}

// RefuseKeys fails on the first refused key that is on.
func (a *Args) RefuseKeys() {
	a.switchedOn(refusedKeys, func(key, neutral, meaning string) {
		if advice := cond.Pick(neutral == "", "moeckpt cannot convert such a checkpoint", "want "+neutral); !mapped[key] && !a.Has(mappedWith[key]) {
			a.Failf("%s is %s, which means %s; %s", key, Show(a.Values[key]), meaning, advice)
		}
	})
}

// DeleteRefused removes the refused keys that are on.
func (a *Args) DeleteRefused() {
	a.switchedOn(refusedKeys, func(key, _, _ string) { delete(a.Values, key) })
}

// WarnOfKeys names the warned keys and the unknown model settings that are on.
func (a *Args) WarnOfKeys() {
	a.switchedOn(warnedKeys, func(key, _, meaning string) {
		a.Warnf("%s is %s: %s, and no config says so", key, Show(a.Values[key]), meaning)
	})
	keys := slices.Sorted(maps.Keys(a.Values))
	if a.Origin == OfConfig {
		keys = nil
		if config, err := a.Config(); err == nil {
			keys = config.UnknownKeys()
		}
	}
	const most = 20
	var unknown []string
	for _, key := range keys {
		if a.On(key) && (a.Origin == OfModel || a.Values[key] == true || hasWord(key, modelWordList)) && !IsKnown(key) {
			unknown = append(unknown, fmt.Sprintf("%.60q is %s", key, Show(a.Values[key])))
		}
	}
	if len(unknown) > most {
		unknown = append(unknown[:most], fmt.Sprint("and ", len(unknown)-most, " more"))
	}
	if len(unknown) > 0 {
		a.Warnf("%s has settings that moeckpt does not know, and ignores; if they change the model, the result differs from it: %s",
			a.File, strings.Join(unknown, ", "))
	}
}
