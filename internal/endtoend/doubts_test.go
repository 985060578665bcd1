package endtoend

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
)

func TestUnknownSettingsThatDifferAreNotCalledEquivalent(t *testing.T) {
	capped := editedConfig(t, "hf/qwen3_moe", map[string]any{"logit_cap_scale": 30})
	if verdict := wantVerified(t, fixtures.Path(t, "hf/qwen3_moe"), capped, moeckpt.VerifyOptions{}).Verdict; strings.Contains(verdict, "equivalent") ||
		!strings.Contains(verdict, "not shown: that the settings") {
		t.Error(verdict)
	}
	// MindSpeed's args repeat the config's keys.
	args := convert(t, capped, to("mindspeed", layouts.Grid{}))
	must.Do(os.Remove(filepath.Join(args, "moeckpt.json")))
	if problems := must.Get(moeckpt.Inspect(t.Context(), args, moeckpt.OpenOptions{})).Problems; !warningWith(problems, "does not know", "logit_cap_scale") {
		t.Errorf("problems: %q", problems)
	}
}

func TestMorePaddingRowsThatTakeMoreProbabilityAreNamed(t *testing.T) {
	src := fixtures.Path(t, "trained/qwen3_moe-torch_dist-ep2")
	for tp, warns := range map[int]bool{1: false, 2: true} {
		o := to("megatron", layouts.Grid{TP: tp})
		o.Verify = true
		_, summary, err := tryConvert(t, src, o)
		if must.OK(t, err); warningWith(summary.Verification.Warnings, "padding", "loss rises") != warns {
			t.Errorf("TP %d: %q", tp, summary.Verification.Warnings)
		}
	}
}

func TestAModelThatALenientFamilyCannotDescribeIsToldWhy(t *testing.T) {
	_, _, err := tryConvert(t, editedConfig(t, "dense/hf/llama", map[string]any{"mlp_bias": true}), to("megatron", layouts.Grid{}))
	must.Fail(t, err, "no llama language model", "mlp_bias")
}

func TestAnExportMayReplaceTheOutputThatGivesItsConfig(t *testing.T) {
	twin := fixtures.Copy(t, "hf/qwen3_moe")
	must.Do(os.Remove(filepath.Join(twin, "generation_config.json")))
	o := to("hf", layouts.Grid{})
	earlier := convert(t, twin, o)
	o.Config, o.Overwrite = earlier, true
	must.Get(moeckpt.Convert(t.Context(), fixtures.Path(t, "megatron/qwen3_moe-torch-tp1"), o.Config, o))
	wantSameWeights(t, twin, o.Config, nil)
}
