package model

import (
	"strings"
	"testing"
)

func specOfKeys(t *testing.T, keys string) (*Config, *Spec, error) {
	t.Helper()
	config, err := ParseConfig([]byte("{" + keys + "}"))
	if err != nil {
		t.Fatal(err)
	}
	spec, err := config.Spec()
	return config, spec, err
}

const (
	gemmaKeys = `"model_type": "gemma4_text", "num_hidden_layers": 12, "enable_moe_block": true, "hidden_size_per_layer_input": 0,
		"attention_k_eq_v": true, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64, `
	mimoKeys = `"model_type": "mimo_v2_flash", "num_hidden_layers": 3, `
)

// A model's makers and transformers may spell one setting differently. Neither spelling here is the default.
func TestTwoSpellingsGiveOneArchitecture(t *testing.T) {
	for _, pair := range [][2]string{
		{`"model_type": "minimax_m2", "rotary_dim": 64`, `"model_type": "minimax_m2", "partial_rotary_factor": 0.5`},
		{`"model_type": "glm4_moe_lite", "num_hidden_layers": 3, "first_k_dense_replace": 2`,
			`"model_type": "glm4_moe_lite", "num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"]`},
		{gemmaKeys + `"global_head_dim": 128, "num_global_key_value_heads": 1`,
			gemmaKeys + `"per_layer_config": {"05": {"head_dim": 128, "num_key_value_heads": 1}, "11": {"head_dim": 128, "num_key_value_heads": 1}}`},
		{mimoKeys + `"hybrid_layer_pattern": [1, 0, 1], "moe_layer_freq": [0, 0, 1], "layernorm_epsilon": 1e-6, "sliding_window_size": 64,
			"rope_theta": 2000, "swa_rope_theta": 300, "partial_rotary_factor": 0.5`,
			mimoKeys + `"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "mlp_layer_types": ["dense", "dense", "sparse"],
			"rms_norm_eps": 1e-6, "sliding_window": 64, "rope_parameters": {
			"full_attention": {"rope_type": "default", "rope_theta": 2000, "partial_rotary_factor": 0.5},
			"sliding_attention": {"rope_type": "default", "rope_theta": 300, "partial_rotary_factor": 0.5}}`},
	} {
		var specs [2]*Spec
		for i, keys := range pair {
			config, spec, err := specOfKeys(t, keys)
			if err != nil || len(config.Warnings()) > 0 {
				t.Fatal(keys, err, config.Warnings())
			}
			// A change that the checkpoint forces on the config must reach the spelling that it has.
			edited := spec.Clone()
			for i := range edited.Layers {
				edited.Layers[i].Attention.Rope.Theta *= 2
			}
			if _, err := ConfigFor(edited, config); err != nil {
				t.Error(keys, err)
			}
			specs[i] = spec
		}
		if differences := specs[0].Differences(specs[1]); len(differences) > 0 {
			t.Errorf("%s: %v", pair[0], differences)
		}
	}
}

func TestSettingsThatAFamilyCannotHaveAreNamed(t *testing.T) {
	for keys, want := range map[string]string{
		`"model_type": "minimax_m2", "rotary_dim": 32, "partial_rotary_factor": 0.5`:    "rotary_dim is 32",
		`"model_type": "deepseek_v2", "num_experts_per_tok": 2, "norm_topk_prob": true`: "norm_topk_prob",
		`"model_type": "kimi_k25", "text_config": {"model_type": "kimi_linear"}`:        "kimi_linear",
		`"model_type": "gemma4_text"`:                               "dense Gemma 4",
		gemmaKeys + `"per_layer_config": {"05": {"head_dim": 128}}`: "per_layer_config",
		gemmaKeys + `"num_kv_shared_layers": 2`:                     "num_kv_shared_layers",
		mimoKeys + `"swa_head_dim": 64`:                             "swa_head_dim",
	} {
		if _, _, err := specOfKeys(t, keys); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error about %s", keys, err, want)
		}
	}
}
