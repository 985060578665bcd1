package quantised_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/lora"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

func adapter(t *testing.T, name string) string { return fixtures.Path(t, "lora/"+name) }

func merging(adapters ...string) options { return options{Edits: edits{Adapters: adapters}} }

// wantMerged allows a few values to be one BF16 step off, as another order of summing leaves them.
func wantMerged(t *testing.T, what string, got, want tensors) {
	t.Helper()
	off, total := 0, 0
	for name, block := range want {
		if !got[name].Shape.Equal(block.Shape) || got[name].DType != block.DType {
			t.Fatalf("%s: %s is %v %v", what, name, got[name].DType, got[name].Shape)
		}
		own := floats(got[name])
		for i, v := range floats(block) {
			if total++; own[i] != v {
				off++
			}
			if math.Abs(float64(own[i]-v)) > math.Abs(float64(v))/128 {
				t.Fatalf("%s: %s has %v at %d, want %v", what, name, own[i], i, v)
			}
		}
	}
	if len(got) != len(want) || off*1000 >= total {
		t.Errorf("%s: %d tensors of %d, and %d of %d values are off", what, len(got), len(want), off, total)
	}
}

func TestPeftAdapters(t *testing.T) {
	base := adapter(t, "qwen3_moe")
	twins, stranger := must.Get(filepath.Glob(base+"-*-merged")), unknown(t, base)
	if len(twins) < 9 {
		t.Fatalf("only %d fixtures", len(twins))
	}
	for _, twin := range twins {
		path, want := strings.TrimSuffix(twin, "-merged"), load(twin)
		o := merging(path)
		wantMerged(t, path, load(convert(t, base, o)), want)
		wantMerged(t, path+" on an unknown family", load(convert(t, stranger, o)), want)
		o.To, o.Grid, o.Verify = "megatron", layouts.Grid{TP: 2, EP: 2, ETP: 2}, strings.HasSuffix(path, "saved-modules")
		wantMerged(t, path+" through Megatron", load(convert(t, convert(t, base, o), options{})), want)
	}
}

func TestBridgeAdapters(t *testing.T) {
	for name, twin := range map[string]string{"lora": "merged", "lora-perexpert": "merged-perexpert"} {
		path := adapter(t, "bridge/qwen3_moe-"+name+"-tp2-ep2-etp1")
		for _, base := range []string{"bridge/qwen3_moe-import", "hf/qwen3_moe"} {
			o := merging(path)
			o.Verify, o.Config = base == "hf/qwen3_moe", fixtures.Path(t, "hf/qwen3_moe")
			wantMerged(t, name+" on "+base, load(convert(t, fixtures.Path(t, base), o)), load(adapter(t, "bridge/qwen3_moe-"+twin)))
		}
		_, _, err := try(t, adapter(t, "qwen3_moe"), merging(path))
		must.Fail(t, err, "for another model")
	}
}

// made returns an adapter of rank 2 and scale 3, with random factors of the given A's and B's shapes.
func made(t *testing.T, settings object, shapes map[string][2]tensor.Shape) string {
	r := rand.New(rand.NewPCG(1, 2))
	return altered(t, adapter(t, "qwen3_moe-attention"), func(config object, all tensors) {
		clear(all)
		config["r"], config["lora_alpha"] = 2, 6
		for key, value := range settings {
			config[key] = value
		}
		for module, pair := range shapes {
			for i, factor := range []string{".lora_A.weight", ".lora_B.weight"} {
				values := make([]float32, pair[i].Elements())
				for j := range values {
					values[j] = float32(r.IntN(9)-4) / 16
				}
				all["base_model.model."+module+factor] = kernels.FloatBlock(values, pair[i])
			}
		}
	})
}

func TestStackedExpertsOfAQuantisedGptOss(t *testing.T) {
	const experts, rank, hidden, width = 8, 2, 64, 32
	release, module := fixtures.Path(t, "hf/gpt_oss-mxfp4"), "model.layers.1.mlp.experts"
	path := made(t, object{"target_parameters": []string{"1.mlp.experts.gate_up_proj"}},
		map[string][2]tensor.Shape{module: {{experts * rank, hidden}, {2 * width, rank * experts}}})
	factors, want := load(path), load(release+"-dequantised")
	a, b := floats(factors["base_model.model."+module+".lora_A.weight"]), floats(factors["base_model.model."+module+".lora_B.weight"])
	stack := want[module+".gate_up_proj"] // [E, in, out], and square
	values := floats(stack)
	for i := range values {
		e, in, out := i/(hidden*2*width), i/(2*width)%hidden, i%(2*width)
		for k := range rank {
			values[i] += 3 * b[out*rank*experts+k*experts+e] * a[(e*rank+k)*hidden+in]
		}
	}
	setFloats(t, stack, values)
	o := merging(path)
	o.Verify = true
	wantMerged(t, "decoded", load(convert(t, release, o)), want)

	o.QuantizeLike = release
	got, stored := load(convert(t, release, o)), load(release)
	for name := range stored {
		if changed := string(got[name].Data) != string(stored[name].Data); changed != strings.HasPrefix(name, module+".gate_up_proj_") && !strings.HasSuffix(name, "bias") {
			t.Errorf("%s changed: %v", name, changed)
		}
	}
}

func TestAnAdaptedHeadIsUntied(t *testing.T) {
	base := fixtures.Path(t, "hf/qwen3_moe-tied-yarn")
	embedding := load(base)["model.embed_tokens.weight"]
	o := merging(made(t, nil, map[string][2]tensor.Shape{"lm_head": {{2, embedding.Shape[1]}, {embedding.Shape[0], 2}}}))
	o.Verify = true
	dst := convert(t, base, o)
	got := load(dst)
	if tied := readJSON(t, filepath.Join(dst, "config.json"))["tie_word_embeddings"]; tied != false ||
		string(got["model.embed_tokens.weight"].Data) != string(embedding.Data) || string(got["lm_head.weight"].Data) == string(embedding.Data) {
		t.Errorf("tied: %v, or the wrong matrix changed", tied)
	}
}

func TestAdaptersAreRefusedByName(t *testing.T) {
	const module = "base_model.model.model.layers.0.self_attn.q_proj"
	set := func(key string, value any) func(object, tensors) {
		return func(config object, _ tensors) { config[key] = value }
	}
	for want, change := range map[string]func(object, tensors){
		"lora_bias": set("lora_bias", true), "trainable_token_indices": set("trainable_token_indices", []int{1}),
		"layer_replication": set("layer_replication", [][]int{{0, 1}}), "alora_invocation_tokens": set("alora_invocation_tokens", []int{3}),
		"pissa_niter_4": set("init_lora_weights", "pissa_niter_4"), "IA3": set("peft_type", "IA3"),
		"factors of rank 3": set("r", 4), "use_dora": set("use_dora", true), "rank_pattern": set("rank_pattern", object{"(?<=a)b": 2}),
		"do not fit experts":    set("peft_version", "0.18.0"),
		"lacks its lora_A":      func(_ object, all tensors) { delete(all, module+".lora_B.weight") },
		"has no use in a merge": func(_ object, all tensors) { all[module+".lora_E"] = all[module+".lora_A.weight"] },
		"has no score.weight":   func(_ object, all tensors) { all["base_model.model.score.weight"] = all[module+".lora_A.weight"] },
		"NaN":                   func(_ object, all tensors) { copy(all[module+".lora_A.weight"].Data, "\x00\x00\xc0\x7f") },
	} {
		_, _, err := try(t, adapter(t, "qwen3_moe"), merging(altered(t, adapter(t, "qwen3_moe-stacked"), change)))
		must.Fail(t, err, want)
	}
	_, _, err := try(t, quantised(t, "qwen3_moe"), merging(adapter(t, "qwen3_moe-attention")))
	must.Fail(t, err, "for another model")
	_, _, err = try(t, adapter(t, "qwen3_moe"), merging(adapter(t, "qwen3_moe")))
	must.Fail(t, err, "is no LoRA adapter")
}

func TestAnAdapterAlone(t *testing.T) {
	for name, rank := range map[string]int{"qwen3_moe-dora": 3, "bridge/qwen3_moe-lora-tp2-ep2-etp1": 4} {
		in := must.Get(moeckpt.Inspect(t.Context(), adapter(t, name), moeckpt.OpenOptions{}))
		if in.Adapter == nil || in.Adapter.Rank != rank || len(in.Adapter.Modules) == 0 || in.Parameters == 0 || len(in.Problems) > 0 {
			t.Errorf("%s: %+v", name, in)
		}
		if _, _, err := try(t, adapter(t, name), options{}); !errors.Is(err, lora.ErrAdapter) || !strings.Contains(err.Error(), "--adapter") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzPeftConfig(f *testing.F) {
	f.Add([]byte(`{"peft_type": "LORA", "r": 2, "lora_alpha": 1, "rank_pattern": {"q": 3}, "peft_version": "0.18.1", "target_parameters": ["a"]}`))
	f.Fuzz(func(t *testing.T, config []byte) {
		if a, err := lora.Peft(config, nil); err == nil && a.Rank < 1 {
			t.Errorf("rank %d", a.Rank)
		}
	})
}
