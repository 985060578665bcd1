package model_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
)

func TestEveryKeyOfTheFixturesAndPresetsIsKnown(t *testing.T) {
	configs := map[string]*model.Config{}
	for _, name := range append(fixtures.Glob(t, "hf/*"), fixtures.Glob(t, "dense/hf/*")...) {
		configs[name] = must.Get(model.ParseConfig(fixtureBytes(t, name)))
	}
	for _, name := range model.PresetNames() {
		configs[name] = must.Get(model.Preset(name))
	}
	for name, config := range configs {
		if warnings := config.Warnings(); warnings != nil {
			t.Errorf("%s: %s", name, warnings)
		}
	}
}

func TestUnknownSettingsAreNamedIfSwitchedOn(t *testing.T) {
	config := fixtureConfig(t, "qwen3_moe", `"final_logit_softcapping": 30, "use_qk_norm": true, "clip_qkv": 8, "mup": false, "clip": null, "extra": [],
		"temperature": 0.7, "image_token_id": 3, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [1, 2]}`)
	want := `: clip_qkv 8, final_logit_softcapping 30, rope_parameters.mrope_section [ 1, 2 ]`
	if got := config.Warnings(); len(got) != 1 || !strings.HasSuffix(got[0], want) {
		t.Errorf("got %q, want one that ends in %q", got, want)
	}
}

func TestIsCausalGoesBothWays(t *testing.T) {
	causal, open := fixtureConfig(t, "mixtral", ``), fixtureConfig(t, "mixtral", `"is_causal": false`)
	if differences := must.Get(open.Spec()).Differences(must.Get(causal.Spec())); len(differences) != 1 || !strings.Contains(differences[0], "is_causal") {
		t.Errorf("differences: %q", differences)
	}
	if !must.Get(fixtureConfig(t, "mixtral", `"is_causal": true`).Spec()).Equal(must.Get(causal.Spec())) {
		t.Error("is_causal: true is not the default")
	}
	if value, _ := must.Get(model.ConfigFor(must.Get(open.Spec()), causal)).Get("is_causal"); value != false {
		t.Errorf("is_causal was written as %v", value)
	}
}

func TestUnknownFamilyIsTyped(t *testing.T) {
	_, err := fixtureConfig(t, "bloom", ``).Spec()
	if unknown, ok := errors.AsType[*model.UnknownFamilyError](err); !ok || unknown.ModelType != "bloom" || !errors.Is(err, model.ErrUnknownFamily) {
		t.Errorf("got %#v", err)
	}
}

func TestConfigDifferencesIgnoreSpelling(t *testing.T) {
	old := must.Get(model.ParseConfig([]byte(`{"top": 2, "rope_theta": 10000.0, "rope_scaling": null, "torch_dtype": "float32", "eos_token_id": 1}`)))
	same := must.Get(model.ParseConfig([]byte(`{"text_config": {"top": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 10000}}}`)))
	other := must.Get(model.ParseConfig([]byte(`{"top": 3, "rope_theta": 1e4, "rope_scaling": {"type": "dynamic"}}`)))
	if differences := old.Differences(same); differences != nil {
		t.Errorf("differences: %q", differences)
	}
	if got, want := strings.Join(other.Differences(old), "; "), `rope_scaling.rope_type is "dynamic", not unset; top is 3, not 2`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
