package model_test

import (
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
)

func configOfType(modelType, keys string) *model.Config {
	return must.Get(model.ParseConfig([]byte(`{"model_type": "` + modelType + `", "num_hidden_layers": 4, ` + keys + `}`)))
}

func TestGLM52HasThePublishedTensors(t *testing.T) {
	config := must.Get(model.Preset("glm-5.2"))
	if n := len(slices.Collect(must.Get(config.Names()).Tensors(must.Get(config.Spec())))); n != 59585 {
		t.Errorf("%d tensors, want 59585", n)
	}
}

// Each spelling says the same, draws no warning, and can be cut to another depth.
func TestSpellingsOfSparseLayers(t *testing.T) {
	for modelType, spellings := range map[string][]string{
		"glm_moe_dsa": {
			`"index_topk_freq": 3, "index_skip_topk_offset": 1`,
			`"index_topk_pattern": "FSSF", "index_topk_freq": 2`,
			`"index_topk_pattern": ["full", "shared", "shared", "full"]`,
			`"indexer_types": ["full", "shared", "shared", "full"], "index_topk_pattern": "FFFF"`,
		},
		"deepseek_v4": {
			`"compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 1, "qk_rope_head_dim": 32, "rope_theta": 100, "compress_rope_theta": 900,
			"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}`,
			// as transformers saves it
			`"layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention", "compressed_sparse_attention"],
			"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
			"mlp_layer_types": ["hash_moe", "moe", "moe", "moe"], "partial_rotary_factor": 0.0625, "rope_theta": 100, "compress_rope_theta": 900,
			"rope_parameters": {"main": {"rope_type": "default", "rope_theta": 100, "partial_rotary_factor": 0.0625},
				"compress": {"rope_type": "yarn", "type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "attention_factor": 1.0,
					"rope_theta": 900, "partial_rotary_factor": 0.0625}}`,
		},
	} {
		want := must.Get(configOfType(modelType, spellings[0]).Spec())
		for _, keys := range spellings {
			config := configOfType(modelType, keys)
			if differences := must.Get(config.Spec()).Differences(want); len(differences)+len(config.Warnings()) > 0 {
				t.Errorf("%s: %q, warnings %q", keys, differences, config.Warnings())
			}
			for _, depth := range []int{1, 3, 6} {
				other := want.Clone()
				other.Layers = slices.Concat(want.Layers, want.Layers[1:])[:depth]
				if _, err := model.ConfigFor(other, config); err != nil {
					t.Errorf("%s at depth %d: %v", keys, depth, err)
				}
			}
		}
	}
}

func TestImpossibleSparseLayersAreRefused(t *testing.T) {
	const pools = `"compress_ratios": [0, 4, 128, 4], `
	for _, c := range [][3]string{
		{"glm_moe_dsa", `"index_topk_pattern": "SFFF"`, "shares an indexer"},
		{"glm_moe_dsa", `"index_topk_pattern": "FXFF"`, "index_topk_pattern"},
		{"glm_moe_dsa", `"indexer_rope_interleave": false`, "indexer_rope_interleave"},
		{"deepseek_v32", `"q_lora_rank": null`, "query rank"},
		{"deepseek_v32", `"index_head_dim": 32`, "the indexer's head size"},
		{"deepseek_v32", `"layer_types": ["full_attention", "full_attention", "full_attention", "full_attention"]`, "layer_types"},
		{"deepseek_v4", `"compress_ratios": [0, 4]`, "lists 2 layers"},
		{"deepseek_v4", `"compress_ratios": [0, 4, 8, 4]`, "want 0, 4 or 128"},
		{"deepseek_v4", pools + `"compress_rates": {"heavily_compressed_attention": 64}`, "heavily_compressed_attention"},
		{"deepseek_v4", pools + `"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]`, "mlp_layer_types"},
		{"deepseek_v4", pools + `"o_groups": 7`, "7 output groups"},
	} {
		_, err := configOfType(c[0], c[1]).Spec()
		must.Fail(t, err, c[2])
	}
}
