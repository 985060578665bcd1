package endtoend

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

func editedConfig(t *testing.T, fixture string, edits map[string]any) string {
	dir := fixtures.Copy(t, fixture)
	keys := config(t, dir)
	for key, value := range edits {
		keys[key] = value
	}
	writeConfig(t, dir, keys)
	return dir
}

func warningWith(warnings []string, words ...string) bool {
	return slices.ContainsFunc(warnings, func(warning string) bool {
		return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(warning, word) })
	})
}

func TestEveryKeyThatTheCheckpointOverrulesIsNamed(t *testing.T) {
	src, o := fixtures.Path(t, "megatron/qwen3_moe-torch-tp1"), to("hf", layouts.Grid{})
	o.Config = editedConfig(t, "hf/qwen3_moe", map[string]any{
		"norm_topk_prob": false, "num_experts_per_tok": 1, "rms_norm_eps": 0.01, "tie_word_embeddings": true, "rope_parameters": map[string]any{"rope_theta": 5},
	})
	_, summary, err := tryConvert(t, src, o)
	must.OK(t, err)
	for _, change := range []string{"norm_topk_prob is true, not false", "num_experts_per_tok is", "rms_norm_eps is", "tie_word_embeddings is false", "rope_theta is"} {
		if !warningWith(summary.Warnings, "overrules", change) {
			t.Errorf("no warning that %s: %q", change, summary.Warnings)
		}
	}
	o.Config = fixtures.Path(t, "hf/qwen3_moe")
	if _, summary, err = tryConvert(t, src, o); err != nil || warningWith(summary.Warnings, "overrules") {
		t.Errorf("with its own config: %v, %+v", err, summary)
	}
}

func TestAnUnknownSettingIsNamed(t *testing.T) {
	src := editedConfig(t, "hf/mixtral", map[string]any{"final_logit_softcapping": 30})
	_, summary, err := tryConvert(t, src, to("megatron", layouts.Grid{}))
	if must.OK(t, err); !warningWith(summary.Warnings, "final_logit_softcapping 30") {
		t.Errorf("warnings: %q", summary.Warnings)
	}
}

func TestBidirectionalAttentionGoesOnlyWhereItCanBeSaid(t *testing.T) {
	for _, fixture := range []string{"hf/qwen3_moe", "nanotron/qwen2moe-tied-hf"} {
		src := editedConfig(t, fixture, map[string]any{"is_causal": false})
		for _, layout := range builtinLayouts {
			dst, _, err := tryConvert(t, src, to(layout.Name(), layouts.Grid{}))
			if published := layout.Traits().Published; published != (err == nil) || published && config(t, dst)["is_causal"] != false {
				t.Errorf("%s to %s: %v", fixture, layout.Name(), err)
			}
		}
		if report := must.Get(moeckpt.Verify(t.Context(), src, fixtures.Path(t, fixture), moeckpt.VerifyOptions{Device: "cpu"})); report.OK() {
			t.Errorf("%s: %s", fixture, text(report))
		}
	}
}

func TestAnUnknownFamilyIsTyped(t *testing.T) {
	bloom, withBloomConfig := fixtures.Path(t, "hf/bloom"), to("hf", layouts.Grid{})
	withBloomConfig.Config = bloom
	_, _, errTarget := tryConvert(t, bloom, to("megatron", layouts.Grid{}))
	_, _, errConfig := tryConvert(t, fixtures.Path(t, "megatron/qwen3_moe-torch-tp1"), withBloomConfig)
	_, errSynth := moeckpt.Synth(t.Context(), t.TempDir()+"/out", moeckpt.SynthOptions{Like: bloom})
	for _, err := range []error{errTarget, errConfig, errSynth} {
		if unknown, is := errors.AsType[*model.UnknownFamilyError](err); !is || unknown.ModelType != "bloom" || !errors.Is(err, model.ErrUnknownFamily) {
			t.Errorf("got %v", err)
		}
	}
}
