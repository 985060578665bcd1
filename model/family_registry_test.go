package model

import (
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
)

func restoreRegistry(t *testing.T) {
	original, registered, later := registry.original, registry.registered, registry.later
	t.Cleanup(func() { registry.original, registry.registered, registry.later = original, registered, later })
}

// familyFor returns the family of a config made for the default architecture of a model type.
func familyFor(t *testing.T, keys string) string {
	t.Helper()
	config, err := ParseConfig([]byte("{" + keys + "}"))
	var spec *Spec
	if err == nil {
		spec, err = config.Spec()
	}
	if err == nil {
		config, err = ConfigFor(spec, nil)
	}
	if err != nil {
		t.Fatal(err)
	}
	return config.Family()
}

func renamed(family Family, name string, modelTypes ...string) Family {
	family.Name, family.ModelTypes = name, modelTypes
	return family
}

func TestPrecedence(t *testing.T) {
	restoreRegistry(t)
	Register(renamed(qwen3MoE, "a_qwen3_moe"))
	Register(renamed(llama, "z_llama"))
	for keys, want := range map[string]string{
		`"model_type": "a_qwen3_moe"`: "qwen3_moe",
		`"model_type": "llama"`:       "z_llama",
		`"model_type": "qwen3_moe", "num_hidden_layers": 1, "mlp_only_layers": [0]`:                                  "qwen3",
		`"model_type": "deepseek_v3", "num_hidden_layers": 1`:                                                        "deepseek_v3",
		`"model_type": "qwen2_moe", "qkv_bias": false, "norm_topk_prob": true, "shared_expert_intermediate_size": 0`: "mixtral",
	} {
		if got := familyFor(t, keys); got != want {
			t.Errorf("%s gives %s, want %s", keys, got, want)
		}
	}
}

func TestTheVocabularyTellsFamiliesApart(t *testing.T) {
	for keys, want := range map[string][]string{
		`"model_type": "qwen3_next", "vocab_size": 152064`: {"qwen3_next"},
		`"model_type": "qwen3_5_moe_text"`:                 {"qwen3_5_moe_text"},
		`"model_type": "qwen3_next", "vocab_size": 1000`:   {"qwen3_5_moe_text", "qwen3_next"},
		`"model_type": "deepseek_v3"`:                      {"deepseek_v3"},
		`"model_type": "glm4_moe_lite"`:                    {"deepseek_v3", "glm4_moe_lite"},
	} {
		config := must.Get(ConfigFor(must.Get(must.Get(ParseConfig([]byte("{"+keys+"}"))).Spec()), nil))
		if got := append([]string{config.Family()}, config.OtherFamilies()...); !slices.Equal(got, want) {
			t.Errorf("%s gives %q, want %q", keys, got, want)
		}
	}
}

func TestARegisteredFamilyOverridesABuiltInOne(t *testing.T) {
	restoreRegistry(t)
	count := len(Families())
	Register(renamed(olmoe, "mixtral"))
	Register(renamed(deepseekV3, "kimi", "kimi_k2"))
	for modelType, want := range map[string]string{"mixtral": "OlmoeForCausalLM", "kimi_k2": "kimi", "deepseek_v3": "deepseek_v3"} {
		config, _ := ParseConfig([]byte(`{"model_type": "` + modelType + `"}`))
		if family, err := config.family(); err != nil || !slices.Contains([]string{family.Name, family.Architecture}, want) {
			t.Errorf("%s is of %+v (%v), want %s", modelType, family, err, want)
		}
	}
	if got := len(Families()); got != count+1 {
		t.Errorf("%d families, want %d", got, count+1)
	}
	defer func() {
		if recover() == nil {
			t.Error("a family was registered twice")
		}
	}()
	Register(renamed(olmoe, "mixtral"))
}
