package model

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// presets gives the figures in which each published model differs from its family's defaults.
var presets = map[string]string{
	"tiny": `"model_type": "qwen3_moe", "vocab_size": 1000, "hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 8,
		"head_dim": 16, "max_position_embeddings": 512, "intermediate_size": 192, "moe_intermediate_size": 96, "num_experts": 8,
		"num_experts_per_tok": 2, "norm_topk_prob": true`,

	"qwen3-30b-a3b": qwen3Figures + `"num_hidden_layers": 48`,
	"qwen3-235b-a22b": qwen3Figures + `"num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64,
		"intermediate_size": 12288, "moe_intermediate_size": 1536`,
	"qwen1.5-moe-a2.7b": `"model_type": "qwen2_moe", "max_position_embeddings": 8192, "rope_theta": 1e6`,

	"qwen3-next-80b-a3b": `"model_type": "qwen3_next", "intermediate_size": 5120, "max_position_embeddings": 262144, "rope_theta": 1e7,
		"num_nextn_predict_layers": 1`,
	"qwen3.5-35b-a3b": qwen35Figures + `"num_hidden_layers": 40`,
	"qwen3.5-397b-a17b": qwen35Figures + `"num_hidden_layers": 60, "hidden_size": 4096, "num_attention_heads": 32, "linear_num_value_heads": 64,
		"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024`,

	"mixtral-8x7b": `"model_type": "mixtral", "max_position_embeddings": 32768`,
	"mixtral-8x22b": `"model_type": "mixtral", "max_position_embeddings": 65536, "hidden_size": 6144, "num_hidden_layers": 56,
		"num_attention_heads": 48, "intermediate_size": 16384`,
	"olmoe-1b-7b": `"model_type": "olmoe", "intermediate_size": 1024`,

	"deepseek-v3": `"model_type": "deepseek_v3", "max_position_embeddings": 163840, "num_nextn_predict_layers": 1,
		"rope_scaling": {"rope_type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096}`,
	"kimi-k2": `"model_type": "deepseek_v3", ` + kimiFigures + `"max_position_embeddings": 131072,
		"rope_scaling": {"rope_type": "yarn", "factor": 32, "beta_fast": 1, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096}`,
	"kimi-k2.5": `"model_type": "kimi_k25", "text_config": {` + kimiFigures + `"max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
		"rope_scaling": {"rope_type": "yarn", "factor": 64, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096}}`,

	"glm-4.5": glmFigures + `"hidden_size": 5120, "num_hidden_layers": 92, "intermediate_size": 12288, "moe_intermediate_size": 1536,
		"n_routed_experts": 160, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "use_qk_norm": true`,
	"glm-4.5-air": glmFigures + `"num_hidden_layers": 46`,

	"glm-5.2": `"model_type": "glm_moe_dsa", "max_position_embeddings": 1048576, "rope_theta": 8e6, "num_nextn_predict_layers": 1,
		"index_topk_freq": 4, "index_skip_topk_offset": 3`,

	"deepseek-v4-flash": `"model_type": "deepseek_v4", "compress_ratios": [0, 0, ` + strings.Repeat("4, 128, ", 20) + `4, 0],
		"rope_scaling": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}`,

	"gpt-oss-20b":  `"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32`,
	"gpt-oss-120b": `"model_type": "gpt_oss"`,

	"llama4-scout": `"model_type": "llama4_text", "max_position_embeddings": 10485760,
		"rope_scaling": {"rope_type": "llama3", "factor": 16, "low_freq_factor": 1, "high_freq_factor": 1, "original_max_position_embeddings": 8192}`,
	"llama4-maverick": `"model_type": "llama4_text", "max_position_embeddings": 1048576, "num_local_experts": 128,
		"interleave_moe_layer_step": 2, "use_qk_norm": false`,

	"longcat-flash": `"model_type": "longcat_flash"`,
}

const (
	kimiFigures = `"vocab_size": 163840, "num_attention_heads": 64, "n_routed_experts": 384, "n_group": 1, "topk_group": 1,
		"routed_scaling_factor": 2.827, "first_k_dense_replace": 1, "rope_theta": 5e4, `
	qwen3Figures  = `"model_type": "qwen3_moe", "head_dim": 128, "max_position_embeddings": 40960, "rope_theta": 1e6, "norm_topk_prob": true, `
	glmFigures    = `"model_type": "glm4_moe", "head_dim": 128, "rope_theta": 1e6, "attention_bias": true, "num_nextn_predict_layers": 1, `
	qwen35Figures = `"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144, "rope_theta": 1e7, "mtp_num_hidden_layers": 1, `
)

// PresetNames returns the names that Preset takes, sorted.
func PresetNames() []string { return slices.Sorted(maps.Keys(presets)) }

// Preset returns a config with the architecture of a published model's text part, in BF16.
func Preset(name string) (*Config, error) {
	figures, ok := presets[strings.ToLower(name)]
	if !ok {
		return nil, fmt.Errorf("unknown model %q; valid: %s", name, strings.Join(PresetNames(), " "))
	}
	brief, err := ParseConfig([]byte("{" + figures + "}"))
	if err != nil {
		return nil, err
	}
	spec, err := brief.Spec()
	if err != nil {
		return nil, err
	}
	family, _ := brief.family()
	return family.write(spec, nil), nil // spelled out, for readers that know other defaults
}
