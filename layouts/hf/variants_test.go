package hf_test

import (
	"maps"
	"strings"
	"testing"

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
