package hf_test

import (
	"maps"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/tensor"
)

func export(config string, dtype tensor.DType) moeckpt.ConvertOptions {
	return moeckpt.ConvertOptions{To: "hf", OpenOptions: moeckpt.OpenOptions{Config: config}, Edits: moeckpt.Edits{DType: dtype}}
}

func TestWarnsWhereAServerWouldMisread(t *testing.T) {
	for _, c := range []struct {
		path   string
		layout layouts.Layout
		want   []string
	}{
		{synth(t, "mixtral", 32, 128), hf.Published, nil},
		{synth(t, fixtures.Path(t, "dense/hf/llama"), 32, 128), hf.Fused, nil},
		{fixture(t, "mixtral"), hf.Fused, []string{"ignores their scales", "SGLang"}},
		{fixture(t, "deepseek_v3"), hf.Published, []string{"vLLM", "dense width", "shared width", "expert width"}},
		{fixture(t, "llama4_text"), hf.Published, []string{"no FP8 form"}},
		{fixture(t, "gpt_oss"), hf.Fused, []string{"cannot load"}},
	} {
		quantised := must.Get(must.Get(open(t, c.path)).Model.Cast(tensor.F8E4M3))
		warnings := strings.Join(must.Get(c.layout.Place(quantised, layouts.Target{})).Warnings, "\n")
		if wantWords(t, warnings, c.want...); c.want == nil && warnings != "" {
			t.Errorf("%s: %s", c.path, warnings)
		}
	}
}

func TestExportSaysWhatServingLacks(t *testing.T) {
	release := variant(t, fixture(t, "mixtral"), func(_ stateDict, config keys) { config["eos_token_id"] = nil })
	trained := convert(t, release, "megatron-dist")
	_, warnings := warned(t, trained, export("", 0))
	wantWords(t, warnings, "no tokenizer and no eos_token_id", "--config")

	writeFile(filepath.Join(release, "tokenizer.json"), "{}")
	_, warnings = warned(t, trained, export(release, 0))
	wantWords(t, warnings, "has no eos_token_id")

	writeFile(filepath.Join(release, "generation_config.json"), `{"eos_token_id": [1, 2]}`)
	for _, src := range []string{trained, fixture(t, "mixtral")} {
		if _, warnings = warned(t, src, export(map[string]string{trained: release}[src], 0)); warnings != "" {
			t.Errorf("%s: %s", src, warnings)
		}
	}
}

func TestQuantiserFilesStayWithTheirWeights(t *testing.T) {
	withFiles := func(name string) string {
		dir := fixtures.Copy(t, name)
		writeFile(filepath.Join(dir, "hf_quant_config.json"), "{}")
		writeFile(filepath.Join(dir, "recipe.yaml"), "stage: {modifiers: {QuantizationModifier: {}}}")
		writeFile(filepath.Join(dir, "tokenizer.json"), "{}")
		return dir
	}
	release, plain := withFiles("hf/deepseek_v3-fp8"), fixture(t, "deepseek_v3-fp8-dequantised")
	trained := convert(t, plain, "megatron-dist")
	for name, c := range map[string]struct {
		src  string
		o    moeckpt.ConvertOptions
		kept bool
	}{
		"as stored":         {release, export("", 0), true},
		"dequantised":       {release, export("", tensor.BF16), false},
		"quantised again":   {release, export("", tensor.F8E4M3), false},
		"side files":        {convert(t, release, "megatron-dist"), export("", 0), false},
		"left over":         {withFiles("hf/mixtral"), export("", 0), false},
		"--config":          {trained, export(release, 0), false},
		"--config, fp8":     {trained, export(release, tensor.F8E4M3), false},
		"another's release": {fixture(t, "deepseek_v3-fp8"), export(release, 0), false},
	} {
		out := must.Get(convertWith(t, c.src, c.o))
		for file, want := range map[string]bool{"hf_quant_config.json": c.kept, "recipe.yaml": c.kept, "tokenizer.json": true} {
			if _, err := os.Stat(filepath.Join(out, file)); (err == nil) != want {
				t.Errorf("%s: %s: %v", name, file, err)
			}
		}
	}
}

func TestPowerOfTwoScalesFollowTheConfig(t *testing.T) {
	promise := func(_ stateDict, config keys) {
		settings, _ := config["quantization_config"].(keys)
		config["quantization_config"] = keys{"quant_method": "fp8", "scale_fmt": "ue8m0"}
		maps.Copy(config["quantization_config"].(keys), settings)
	}
	plain := fixture(t, "deepseek_v3-fp8-dequantised")
	release := variant(t, fixture(t, "deepseek_v3-fp8"), promise)
	trained := convert(t, convert(t, release, "megatron"), "megatron-dist")
	ordinary := must.Get(convertWith(t, plain, export("", tensor.F8E4M3)))
	for name, c := range map[string][2]string{
		"release": {release}, "left over": {variant(t, plain, promise)}, "side file": {trained}, "--config": {convert(t, plain, "megatron"), release},
	} {
		o := export(c[1], tensor.F8E4M3)
		o.Verify = true
		out, _ := warned(t, c[0], o)
		settings := configOf(out)["quantization_config"].(keys)
		if settings["scale_fmt"] != "ue8m0" || settings["ignored_layers"] == nil || !reflect.DeepEqual(settings["ignored_layers"], settings["modules_to_not_convert"]) {
			t.Errorf("%s: %v", name, settings)
		}
		got, checked := readDict(out), 0
		for tensorName, block := range readDict(ordinary) {
			if strings.HasSuffix(tensorName, "_scale_inv") {
				for i, scale := range kernels.Floats(block) {
					if checked++; float64(kernels.Floats(got[tensorName])[i]) != math.Exp2(math.Ceil(math.Log2(float64(scale)))) {
						t.Fatalf("%s: %s is not %v rounded up to a power of two", name, tensorName, scale)
					}
				}
			}
		}
		if checked == 0 {
			t.Fatal("no scales")
		}
	}
	if configOf(ordinary)["quantization_config"].(keys)["scale_fmt"] != nil || configOf(convert(t, trained, "hf"))["quantization_config"] != nil {
		t.Error("a config promises what its weights do not keep")
	}
}
