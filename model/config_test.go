package model_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
)

func knownFixtures(t testing.TB) []string {
	names := slices.DeleteFunc(append(fixtures.Glob(t, "hf/*"), fixtures.Glob(t, "dense/hf/*")...), func(name string) bool { return name == "hf/bloom" })
	return append(names, "nanotron/llamoe-logical")
}

func TestEachSpecFindsItsFamily(t *testing.T) {
	for _, name := range knownFixtures(t) {
		t.Run(name, func(t *testing.T) {
			original := fixtureBytes(t, name)
			config := must.Get(model.ParseConfig(original))
			spec := must.Get(config.Spec())
			if kept := must.Get(model.ConfigFor(spec, config)); !bytes.Equal(kept.Bytes(), original) {
				t.Errorf("an unchanged config was rewritten:\n%s", kept.Bytes())
			}
			made := must.Get(model.ParseConfig(must.Get(model.ConfigFor(spec, nil)).Bytes()))
			if made.Family() != config.Family() || !must.Get(made.Spec()).Equal(spec) {
				t.Errorf("a new config says something else:\n%s", made.Bytes())
			}
			if _, ok := made.Get("rope_theta"); !ok {
				t.Error("transformers 4 would not find rope_theta")
			}
		})
	}
}

func TestSpellingsMeanTheSame(t *testing.T) {
	for _, c := range []struct{ family, edits string }{
		{"qwen3_moe", `"num_local_experts": "(absent)", "num_experts": 8`},
		{"qwen3_moe", `"num_experts": 8.0, "mlp_only_layers": null, "decoder_sparse_step": "(absent)", "quantization_config": null`},
		{"qwen3_moe", `"rope_parameters": "(absent)", "rope_theta": 10000, "rope_scaling": null, "sliding_window": 4096`},
		{"qwen3_moe", `"rope_parameters": null, "rms_norm_eps": "(absent)", "hidden_act": null, "tie_word_embeddings": null`},
		{"qwen3_moe", `"model_type": "(absent)"`},
		{"qwen3_moe-tied-yarn", `"rope_parameters": "(absent)", "rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}`},
		{"qwen2_moe", `"layer_types": "(absent)", "qkv_bias": "(absent)", "head_dim": null, "sliding_window": 32768`},
		{"olmoe", `"num_key_value_heads": null, "clip_qkv": "(absent)"`},
		{"deepseek_v3", `"model_type": "kimi_k2", "topk_method": "noaux_tc", "rope_interleave": "(absent)", "num_nextn_predict_layers": "(absent)"`},
		{"glm4_moe", `"rope_parameters": "(absent)", "partial_rotary_factor": "(absent)"`},
		{"gpt_oss", `"rope_parameters": "(absent)", "layer_types": "(absent)", "swiglu_limit": 7`},
		{"llama4_text", `"moe_layers": "(absent)", "no_rope_layers": [], "layer_types": "(absent)", "attn_temperature_tuning": 4`},
	} {
		got, want := must.Get(fixtureConfig(t, c.family, c.edits).Spec()), must.Get(fixtureConfig(t, c.family, "").Spec())
		if !got.Equal(want) {
			t.Errorf("%s with %s: %v", c.family, c.edits, got.Differences(want))
		}
	}
}

func TestPythonsJSONSurvivesAnEdit(t *testing.T) {
	text := string(fixtureBytes(t, "hf/mixtral"))
	const extras = `"zeta": [Infinity, -Infinity, NaN, 1.50], "alpha": {"word": "NaN <é> \" Infinity", "none": {}},`
	config := must.Get(model.ParseConfig([]byte("\uFEFF" + strings.ReplaceAll(strings.Replace(text, "{", "{"+extras, 1), "\n", "\r\n"))))
	if zeta, _ := config.Get("zeta"); zeta.([]any)[1] != math.Inf(-1) {
		t.Errorf("zeta = %v", zeta)
	}
	spec := must.Get(config.Spec())
	spec.Vocab = 500
	squeeze := func(s string) string { return strings.Join(strings.Fields(s), "") }
	want := strings.Replace(strings.Replace(text, "{", "{"+extras, 1), "203", "500", 1)
	if got := string(must.Get(model.ConfigFor(spec, config)).Bytes()); squeeze(got) != squeeze(want) {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func eachLayer(edit func(*model.Layer)) func(*model.Spec) {
	return func(s *model.Spec) {
		for i := range s.Layers {
			edit(&s.Layers[i])
		}
	}
}

func TestConfigForChangesOnlyWhatDiffers(t *testing.T) {
	type keys = map[string]any
	shorten := func(s *model.Spec) { s.Layers = s.Layers[:len(s.Layers)/2] }
	for _, c := range []struct {
		family string
		edit   func(*model.Spec)
		want   keys
	}{
		{"deepseek_v3-mtp", func(s *model.Spec) { s.MTP = nil }, keys{"num_nextn_predict_layers": 0, "num_mtp_layers": 0}},
		{"qwen3_moe", eachLayer(func(l *model.Layer) { l.MoE.Experts = 16 }), keys{"num_local_experts": 16}},
		{"qwen3_moe", func(s *model.Spec) { s.Layers[2].MoE, s.Layers[2].Dense = model.MoE{}, 64 }, keys{"mlp_only_layers": []any{2}, "intermediate_size": 64}},
		{"mixtral", eachLayer(func(l *model.Layer) { l.Attention.Rope.Theta = 5 }), keys{"rope_parameters": keys{"rope_theta": 5.0, "rope_type": "default"}}},
		{"gpt_oss", shorten, keys{"num_hidden_layers": 2, "layer_types": []any{"sliding_attention", "full_attention"}}},
		{
			"gpt_oss", eachLayer(func(l *model.Layer) { l.Attention.Rope.Scaling = model.RopeScaling{} }),
			keys{"rope_parameters": keys{"rope_theta": 150000.0, "rope_type": "default"}},
		},
		{"longcat_flash", shorten, keys{"num_layers": 1, "num_hidden_layers": 2}},
		{"llama4-multimodal", func(s *model.Spec) { s.Tied = true }, keys{"tie_word_embeddings": true}},
		{
			"llama4_text", shorten,
			keys{"num_hidden_layers": 2, "moe_layers": []any{1}, "no_rope_layers": []any{1, 1}, "layer_types": []any{"chunked_attention", "chunked_attention"}},
		},
		{"mixtral", func(s *model.Spec) { s.VocabPadded = true }, keys{}},
	} {
		base := must.Get(model.ParseConfig(fixtureBytes(t, "hf/"+c.family)))
		spec := must.Get(base.Spec())
		c.edit(spec)
		want := maps.Collect(base.All())
		maps.Copy(want, c.want)
		if diff := cmp.Diff(want, maps.Collect(must.Get(model.ConfigFor(spec, base)).All())); diff != "" {
			t.Errorf("%s: %s", c.family, diff)
		}
	}
}

func TestConfigForNeverGuesses(t *testing.T) {
	base := fixtureConfig(t, "qwen3_moe", "")
	spec := must.Get(base.Spec())
	spec.Layers[1].MoE.Width *= 2
	_, err := model.ConfigFor(spec, base)
	must.Fail(t, err, "qwen3_moe", "Layers[1].MoE.Width is 48, not 24")
	_, err = model.ConfigFor(spec, nil)
	must.Fail(t, err, "qwen3_moe is the nearest", "--config")
}

func TestRefusedSettingsAreNamed(t *testing.T) {
	for _, c := range []struct{ family, edits, want string }{
		{"mixtral", `"hidden_act": "gelu"`, `hidden_act is "gelu"`},
		{"mixtral", `"num_hidden_layers": 1e9`, "num_hidden_layers is 1000000000"},
		{"mixtral", `"num_local_experts": 1e9`, "num_local_experts is 1000000000"},
		{"mixtral", `"num_local_experts": 200000`, "experts in all layers"},
		{"mixtral", `"hidden_size": "32"`, `hidden_size is "32"`},
		{"mixtral", `"hidden_size": 0`, "hidden_size is 0"},
		{"mixtral", `"num_experts": 4`, "other spelling"},
		{"mixtral", `"num_experts_per_tok": 9`, "want 1 to 8"},
		{"mixtral", `"num_key_value_heads": 3`, "do not divide"},
		{"mixtral", `"partial_rotary_factor": 0.5`, "partial_rotary_factor"},
		{"mixtral", `"rope_scaling": {"type": "linear"}`, "no factor"},
		{"deepseek_v3", `"topk_method": "greedy"`, `topk_method is "greedy"`},
		{"deepseek_v3", `"scoring_func": "softmax"`, "scoring_func"},
		{"deepseek_v3", `"attention_bias": true`, "attention_bias"},
		{"deepseek_v3", `"n_group": 3`, "3 equal groups"},
		{"gpt_oss", `"layer_types": ["linear_attention", "full_attention", "full_attention", "full_attention"]`, "linear_attention"},
		{"gpt_oss", `"layer_types": ["full_attention"]`, "lists 1 layers"},
		{"longcat_flash", `"zero_expert_type": "constant"`, "zero_expert_type"},
	} {
		_, err := fixtureConfig(t, c.family, c.edits).Spec()
		must.Fail(t, err, c.want)
	}
}

func TestUnknownFamily(t *testing.T) {
	config := fixtureConfig(t, "bloom", "")
	_, err := config.Spec()
	if !errors.Is(err, model.ErrUnknownFamily) || config.Family() != "bloom" {
		t.Errorf("family %q, error %v", config.Family(), err)
	}
	must.Fail(t, err, "mixtral", "qwen3_moe")
}

func TestNotAConfig(t *testing.T) {
	for text, want := range map[string]string{
		"": "cut short", `{"a": [1`: "cut short", "[]": "one JSON object", "{} {}": "one JSON object", "{\n\n'a': 1}": "line 3",
		`{1: 2}`: "not valid", `{"a"}`: "not valid", "<!DOCTYPE html>": "HTML", "version https://git-lfs.github.com/spec/v1": "Git LFS",
		`{"a":` + strings.Repeat("[", 1000): "deep", strings.Repeat(" ", 17<<20): "limit",
		`{"a": [` + strings.Repeat("{},", 1<<20) + "{}]}": "limit",
	} {
		_, err := model.ParseConfig([]byte(text))
		must.Fail(t, err, want)
	}
}

func TestConfigThatListsEveryExpert(t *testing.T) {
	var modules []string
	for i := range 30_000 {
		modules = append(modules, fmt.Sprintf(`"language_model.model.layers.%d.mlp.experts.%d.up_proj": {"quant_algo": "NVFP4", "group_size": 16}`, i/512, i%512))
	}
	text := `{"quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {` + strings.Join(modules, ",") + `}}}`
	if set := must.Get(must.Get(model.ParseConfig([]byte(text))).Schemes()); len(set) != 1 || !strings.Contains(fmt.Sprint(set[0]), "NVFP4") {
		t.Errorf("the schemes are %v, want NVFP4", set)
	}
}

func FuzzConfig(f *testing.F) {
	for _, name := range knownFixtures(f) {
		f.Add(fixtureBytes(f, name))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		config, err := model.ParseConfig(data)
		if err != nil {
			return
		}
		_, _ = config.Quantisation()
		spec, err := config.Spec()
		if err != nil {
			return
		}
		spec.Vocab = spec.Vocab%1000 + 1
		edited, err := model.ConfigFor(spec, config)
		if err != nil {
			t.Fatal(err)
		}
		if reread := must.Get(must.Get(model.ParseConfig(edited.Bytes())).Spec()); !reread.Equal(spec) {
			t.Fatal(reread.Differences(spec))
		}
	})
}
