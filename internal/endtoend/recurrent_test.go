package endtoend

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// changedConfig returns a fixture's config with some keys changed, and without those that are set to nil.
func changedConfig(t *testing.T, twin string, changes map[string]any) []byte {
	settings := config(t, fixtures.Path(t, "linear/hf/"+twin))
	maps.Copy(settings, changes)
	maps.DeleteFunc(settings, func(_ string, value any) bool { return value == nil })
	return must.Get(json.Marshal(settings))
}

func TestDeltaNetModelsInFP8(t *testing.T) {
	for twin, changes := range map[string]map[string]any{
		"qwen3_5_moe_text": nil,
		"qwen3_next":       {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
	} {
		like, src := filepath.Join(t.TempDir(), "config.json"), filepath.Join(t.TempDir(), "src")
		must.OK(t, os.WriteFile(like, changedConfig(t, twin, changes), 0o644))
		must.Get(moeckpt.Synth(t.Context(), src, moeckpt.SynthOptions{Like: like, Layers: 1}))
		o := to("hf", layouts.Grid{})
		o.DType = tensor.F8E4M3
		quantised := convert(t, src, o)
		if header := must.Get(os.ReadFile(filepath.Join(quantised, "model.safetensors"))); !strings.Contains(string(header), "experts.0.up_proj.weight_scale_inv") {
			t.Errorf("%s: the quantised experts are not stored singly", twin)
		}
		wantVerified(t, quantised, convert(t, quantised, to("megatron", layouts.Grid{TP: 2})), moeckpt.VerifyOptions{})
	}
}

func TestNemotronLayersInEitherSpelling(t *testing.T) {
	specOf := func(changes map[string]any) (*model.Spec, error) {
		return must.Get(model.ParseConfig(changedConfig(t, "nemotron_h", changes))).Spec()
	}
	listed := map[string]any{
		"hybrid_override_pattern": nil, "mtp_hybrid_override_pattern": nil, "num_hidden_layers": nil,
		"layers_block_type": []string{"mamba", "moe", "linear_attention", "full_attention", "moe"}, "mtp_layers_block_type": []string{"attention", "moe"},
	}
	want := must.Get(specOf(nil))
	if differences := want.Differences(must.Get(specOf(listed))); len(differences) > 0 {
		t.Error(differences)
	}
	want.Layers = want.Layers[1:]
	shorter := must.Get(model.ConfigFor(want, must.Get(model.ParseConfig(changedConfig(t, "nemotron_h", listed)))))
	if layers, _ := shorter.Get("layers_block_type"); len(layers.([]any)) != 4 {
		t.Errorf("layers_block_type is %v", layers)
	}
	for key, value := range map[string]any{"hybrid_override_pattern": "MXE", "mtp_hybrid_override_pattern": "ME", "use_conv_bias": false} {
		_, err := specOf(map[string]any{key: value})
		must.Fail(t, err, key)
	}
}
