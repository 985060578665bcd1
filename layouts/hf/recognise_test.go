package hf_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

type keys = map[string]any

func TestNothingDisappearsUnnamed(t *testing.T) {
	const buffer, stranger = "model.layers.2.self_attn.rotary_emb.inv_freq", "model.layers.0.mlp.novelty"
	src := variant(t, fixture(t, "olmoe"), func(tensors stateDict, _ keys) {
		for _, name := range []string{buffer, stranger, "tower.weight"} {
			tensors[name] = tensors["model.norm.weight"]
		}
	})
	c := must.Get(open(t, src))
	if !slices.Equal(c.Model.Carried, []string{stranger, "tower.weight"}) || omissions(c)[buffer] != "rotary inv_freq buffer" {
		t.Errorf("carried %v, omitted %v", c.Model.Carried, c.Omitted)
	}
	wantWords(t, strings.Join(c.Warnings, "\n"), stranger)
	want := readDict(src)
	delete(want, buffer)
	wantSameTensors(t, readDict(convert(t, src, "hf")), want)

	delete(want, stranger)
	o := moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{Drop: []string{"*.inv_freq", "*.novelty", stranger}}}
	wantSameTensors(t, readDict(must.Get(convertWith(t, src, o))), want)
	o.Drop = []string{"model.layers.2.self_attn.*"}
	_, err := convertWith(t, src, o)
	wantWords(t, err, "which the model needs")
}

func TestTheWeightsSayWhetherThereIsMTP(t *testing.T) {
	for name, stored := range map[string]int{"deepseek_v3": 0, "deepseek_v3-mtp": 1} {
		src := variant(t, fixture(t, name), func(_ stateDict, config keys) { config["num_nextn_predict_layers"] = 1 - stored })
		wantWords(t, strings.Join(must.Get(open(t, src)).Warnings, "\n"), "multi-token-prediction")
		out := convert(t, src, "hf")
		wantSameTensors(t, readDict(out), readDict(src))
		if announced, _ := must.Get(open(t, out)).Model.Config.Get("num_nextn_predict_layers"); announced != stored {
			t.Errorf("%s: the config announces %v", name, announced)
		}
	}
}

func TestOtherWaysOfSavingTheSameModel(t *testing.T) {
	without := func(words ...string) func(stateDict, keys) {
		return func(tensors stateDict, _ keys) {
			maps.DeleteFunc(tensors, func(name string, _ tensor.Block) bool {
				return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(name, word) })
			})
		}
	}
	prefixed := func(old, prefix string) func(stateDict, keys) {
		return func(tensors stateDict, _ keys) {
			for name, block := range maps.Clone(tensors) {
				delete(tensors, name)
				tensors[prefix+strings.TrimPrefix(name, old)] = block
			}
		}
	}
	for _, c := range []struct {
		name string
		edit func(stateDict, keys)
	}{
		{"llama4-multimodal", prefixed("language_model.", "")},
		{"mixtral", prefixed("", "module.")},
		{"deepseek_v3-mtp", prefixed("", "_orig_mod.")},
		{"longcat_flash", without("experts.8.", "experts.9.", "experts.10.", "experts.11.")},
		{"qwen3_moe-tied-yarn", func(tensors stateDict, _ keys) { tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] }},
		{"qwen3_moe-tied-yarn", func(tensors stateDict, _ keys) {
			tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
			delete(tensors, "model.embed_tokens.weight")
		}},
	} {
		src := variant(t, fixture(t, c.name), c.edit)
		wantSameTensors(t, readDict(convert(t, src, "hf")), readDict(convert(t, fixture(t, c.name), "hf")))
		wantRecordedOutputs(t, src, fixture(t, c.name))
	}
}

func TestRecognise(t *testing.T) {
	dir := layouts.OpenDir(fixture(t, "gpt_oss"))
	defer dir.Close()
	plain, tensors := must.Get(hf.Published.Open(t.Context(), dir, layouts.Hints{Plain: true})), map[string]*shard.Stored{}
	for _, name := range plain.Model.Carried {
		tensors[name] = plain.Model.Values[name].(*shard.Stored)
	}
	found := must.Get(hf.Recognise(plain.Model.Config, tensors))
	if plain.Model.Spec != nil || found.Ranks == nil || found.Model.Carried != nil || found.Model.Values["layer 3 expert 7 up bias"] == nil {
		t.Errorf("plain: %v; recognised, with %v carried", plain.Model.Spec, found.Model.Carried)
	}
	if assets := must.Get(hf.Assets(dir)); len(assets) != 1 || assets[0].Path != "generation_config.json" {
		t.Errorf("assets: %v", assets)
	}
}

func TestLeftOverQuantisationConfig(t *testing.T) {
	for name, left := range map[string]keys{
		"fp8":        {"quantization_config": keys{"quant_method": "fp8"}, "expert_dtype": "fp4"},
		"static fp8": {"quantization_config": keys{"quant_method": "fp8", "activation_scheme": "static"}},
		"ct":         {"quantization_config": keys{"quant_method": "compressed-tensors", "format": "pack-quantized"}},
		"no method":  {"quantization_config": keys{"load_in_4bit": true}},
		"older key":  {"compression_config": keys{"quant_method": "compressed-tensors"}},
		"no family":  {"quantization_config": keys{"quant_method": "gptq"}, "model_type": "novel_moe"},
	} {
		src := variant(t, fixture(t, "deepseek_v3"), func(_ stateDict, config keys) { maps.Copy(config, left) })
		out, warnings := warned(t, src, moeckpt.ConvertOptions{To: "hf", Verify: true})
		wantWords(t, warnings, "not quantised")
		wantSameTensors(t, readDict(out), readDict(src))
		for key := range left {
			if kept := configOf(out)[key] != nil; kept != (key == "model_type") {
				t.Errorf("%s: %s was kept: %v", name, key, kept)
			}
		}
	}
}

func TestUnreadableQuantisationIsStillRefused(t *testing.T) {
	for _, edit := range []func(stateDict){
		func(d stateDict) {
			d["model.layers.0.self_attn.o_proj.weight_packed"] = tensor.NewBlock(tensor.I32, tensor.Shape{4, 4})
		},
		func(d stateDict) {
			d["model.layers.0.self_attn.k_scale"] = tensor.NewBlock(tensor.BF16, tensor.Shape{1})
		},
	} {
		_, err := open(t, variant(t, fixture(t, "olmoe"), func(tensors stateDict, config keys) {
			edit(tensors)
			config["quantization_config"] = keys{"quant_method": "compressed-tensors"}
		}))
		wantWords(t, err, "compressed-tensors", "cannot be read")
	}
}

func TestLeftOverScalesAreNotApplied(t *testing.T) {
	const scales = "model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"
	twin := fixture(t, "deepseek_v3-fp8-dequantised")
	src := variant(t, twin, func(tensors stateDict, _ keys) { tensors[scales] = readDict(fixture(t, "deepseek_v3-fp8"))[scales] })
	out, warnings := warned(t, src, moeckpt.ConvertOptions{To: "hf"})
	wantWords(t, warnings, scales)
	wantSameTensors(t, readDict(out), readDict(src))
	wantRecordedOutputs(t, src, twin)
}

func TestTensorsThatContradictTheConfig(t *testing.T) {
	const up = "model.layers.1.mlp.experts.2.up_proj.weight"
	add := func(name string) func(stateDict, keys) {
		return func(tensors stateDict, _ keys) { tensors[name] = tensors[up] }
	}
	set := func(key string, value any) func(stateDict, keys) {
		return func(_ stateDict, config keys) { config[key] = value }
	}
	for _, c := range []struct {
		name string
		edit func(stateDict, keys)
		want string
	}{
		{"qwen3_moe", func(tensors stateDict, _ keys) { delete(tensors, up) }, up + " is missing"},
		{"qwen3_moe", set("num_hidden_layers", 3), "model.layers.3.input_layernorm.weight has no place"},
		{"qwen3_moe", set("num_hidden_layers", 1000), "model.layers.4.input_layernorm.weight is missing"},
		{"qwen3_moe", set("moe_intermediate_size", 16), "shape [24 32], want [16 32]"},
		{"qwen3_moe", set("hidden_act", "relu"), "config.json: hidden_act"},
		{"qwen3_moe", add("model.layers.1.mlp.experts.8.up_proj.weight"), "experts.8.up_proj.weight has no place"},
		{"qwen3_moe", add("model.layers.1.self_attn.q_proj.bias"), "q_proj.bias has no place"},
		{"qwen3_moe", add("base_model.model.q_proj.lora_A.weight"), "LoRA adapter"},
		{"qwen3_moe", add("model.layers.0.self_attn.q_proj.qweight"), "AWQ or GPTQ"},
		{"deepseek_v3-fp8", set("quantization_config", keys{"quant_method": "gptq"}), "GPTQ checkpoints cannot be read"},
		{"deepseek_v3-fp8", func(tensors stateDict, _ keys) { delete(tensors, up+"_scale_inv") }, "its scales " + up + "_scale_inv are missing"},
		{"deepseek_v3-fp8", set("quantization_config", nil), "no such quantization_config"},
		{"deepseek_v3-fp8", set("quantization_config", keys{"quant_method": "fp8", "weight_block_size": []int{8, 8}}), "scale_inv: shape"},
		{"deepseek_v3-fp8", func(tensors stateDict, _ keys) { tensors[up] = tensor.NewBlock(tensor.BF16, tensors[up].Shape) }, "has been dequantised"},
		{"gpt_oss-mxfp4", set("quantization_config", nil), "is MXFP4"},
		{"gpt_oss-mxfp4", func(tensors stateDict, _ keys) { delete(tensors, "model.layers.1.mlp.experts.down_proj_scales") }, "down_proj_scales is missing"},
	} {
		_, err := open(t, variant(t, fixture(t, c.name), c.edit))
		wantWords(t, err, c.want)
	}
}

func TestDenseModelsThatTheFamilyCannotExplainAreStateDicts(t *testing.T) {
	for reason, edit := range map[string]func(stateDict, keys){
		"mlp_bias": func(_ stateDict, config keys) { config["mlp_bias"] = true },
		"is missing": func(tensors stateDict, config keys) { // a classifier
			config["tie_word_embeddings"], tensors["score.weight"] = false, tensors["model.norm.weight"]
			delete(tensors, "lm_head.weight")
		},
		"embed_tokens": func(tensors stateDict, _ keys) { // a base model
			for name, block := range maps.Clone(tensors) {
				delete(tensors, name)
				tensors[strings.TrimPrefix(name, "model.")] = block
			}
		},
	} {
		src := variant(t, fixtures.Path(t, "dense/hf/llama"), edit)
		out, warnings := warned(t, src, moeckpt.ConvertOptions{To: "hf", Verify: true})
		wantWords(t, warnings, "plain state dict", reason)
		wantSameTensors(t, readDict(out), readDict(src))
	}
}
