package model_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/model"
)

func TestEveryKeyOfTheFixturesAndPresetsIsKnown(t *testing.T) {
	configs := map[string]*model.Config{}
	for _, name := range append(fixtures.Glob(t, "hf/*"), fixtures.Glob(t, "dense/hf/*")...) {
		configs[name] = must(model.ParseConfig(fixtureBytes(t, name)))
	}
	for _, name := range model.PresetNames() {
		configs[name] = must(model.Preset(name))
	}
	for name, config := range configs {
		if warnings := config.Warnings(); warnings != nil {
			t.Errorf("%s: %s", name, warnings)
		}
	}
}

func TestUnknownSettingsAreNamedIfSwitchedOn(t *testing.T) {
	config := fixtureConfig(t, "qwen3_moe", `"final_logit_softcapping": 30, "use_qk_norm": true, "mup": false, "clip": null, "extra": [],
		"temperature": 0.7, "image_token_id": 3, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [1, 2]}`)
	want := `: final_logit_softcapping 30, use_qk_norm true, rope_parameters.mrope_section [ 1, 2 ]`
	if got := config.Warnings(); len(got) != 1 || !strings.HasSuffix(got[0], want) {
		t.Errorf("got %q, want one that ends in %q", got, want)
	}
}

func TestIsCausalGoesBothWays(t *testing.T) {
	causal, open := fixtureConfig(t, "mixtral", ``), fixtureConfig(t, "mixtral", `"is_causal": false`)
	if differences := must(open.Spec()).Differences(must(causal.Spec())); len(differences) != 1 || !strings.Contains(differences[0], "is_causal") {
		t.Errorf("differences: %q", differences)
	}
	if !must(fixtureConfig(t, "mixtral", `"is_causal": true`).Spec()).Equal(must(causal.Spec())) {
		t.Error("is_causal: true is not the default")
	}
	if value, _ := must(model.ConfigFor(must(open.Spec()), causal)).Get("is_causal"); value != false {
		t.Errorf("is_causal was written as %v", value)
	}
}

func TestUnknownFamilyIsTyped(t *testing.T) {
	_, err := fixtureConfig(t, "bloom", ``).Spec()
	if unknown, ok := errors.AsType[*model.UnknownFamilyError](err); !ok || unknown.ModelType != "bloom" || !errors.Is(err, model.ErrUnknownFamily) {
		t.Errorf("got %#v", err)
	}
}
