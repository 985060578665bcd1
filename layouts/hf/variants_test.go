package hf_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
)

// A trainer saves the names of transformers' modules, which are not always the published ones.
func TestVariantNamesAreRead(t *testing.T) {
	for _, c := range []struct {
		twin    string
		renames []string
	}{
		{"families/hf/kimi_k25", []string{"language_model.model.layers.", "language_model.model.blocks."}},
		{"families/hf/kimi_k25", []string{"language_model.model.", "model.language_model.", "language_model.lm_head", "lm_head"}},
		{"families/hf/hy_v3", []string{"router.gate", "gate", "shared_mlp", "shared_experts", "expert_bias", "e_score_correction_bias"}},
		{"families/hf/minimax_m2", []string{"block_sparse_moe", "mlp"}},
		{"families/hf/exaone_moe", []string{"mlp.e_score", "mlp.gate.e_score"}},
		{"bridged/hf/ernie4_5_moe", []string{"moe_statics", "gate.moe_statics"}},
		{"bridged/hf/mimo_v2_flash", []string{"attention_sink_bias", "sinks"}},
		{"sparse/hf/deepseek_v4", []string{"indexer.weights_proj", "indexer.scorer.weights_proj"}},
	} {
		twin := fixtures.Path(t, c.twin)
		src := variant(t, twin, func(tensors stateDict, _ keys) {
			published := maps.Clone(tensors)
			clear(tensors)
			for name, stored := range published {
				tensors[strings.NewReplacer(c.renames...).Replace(name)] = stored
			}
		})
		wantSameTensors(t, readDict(convert(t, src, "hf")), readDict(twin))
	}
}

func TestTensorNamedLikeAnotherFamilysIsCarried(t *testing.T) {
	src := variant(t, fixture(t, "qwen3_moe"), func(tensors stateDict, _ keys) {
		for _, name := range []string{"layer_scalar", "post_feedforward_layernorm.weight", "mlp.gate.tid2eid", "self_attn.indexer.wk.weight"} {
			tensors["model.layers.1."+name] = tensors["model.norm.weight"]
		}
	})
	out, warnings := warned(t, src, moeckpt.ConvertOptions{To: "hf"})
	wantWords(t, warnings, "4 tensors in the layers", "no forward pass uses them")
	wantSameTensors(t, readDict(out), readDict(src))

	// In a family that has such tensors, one too many contradicts the config.
	src = variant(t, fixtures.Path(t, "sparse/hf/deepseek_v4"), func(tensors stateDict, _ keys) {
		tensors["layers.99.attn.attn_sink"] = tensors["norm.weight"]
	})
	_, warnings = warned(t, src, moeckpt.ConvertOptions{To: "hf"})
	wantWords(t, warnings, "attn_sink has no place")
}
