package quantised_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

func quantised(t *testing.T, name string) string { return fixtures.Path(t, "quantised/"+name) }

func judge(t *testing.T, a, b string, checks ...verify.Check) *verify.Report {
	return must.Get(moeckpt.Verify(t.Context(), a, b, moeckpt.VerifyOptions{Quantized: true, Checks: checks, Device: "cpu", Tokens: 32, Jobs: 1}))
}

const expert = "model.layers.1.mlp.experts."

// decoded returns a fixture in BF16, having held it to the library's own decoding. To save room, the fixtures
// have only the SHA-256 of that: of the name and the bytes of each BF16 matrix, in the order of the names.
func decoded(t *testing.T, src string) string {
	t.Helper()
	dst := convert(t, src, options{Edits: edits{DType: tensor.BF16}})
	all, hash := load(dst), sha256.New()
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if b := all[name]; b.DType == tensor.BF16 && len(b.Shape) == 2 {
			hash.Write(append([]byte(name), b.Data...))
		}
	}
	if hex.EncodeToString(hash.Sum(nil)) != string(must.Get(os.ReadFile(src+".sha256"))) {
		t.Fatalf("%s does not decode as in its library", src)
	}
	return dst
}

func TestEveryForm(t *testing.T) {
	digests := must.Get(filepath.Glob(quantised(t, "qwen3_moe") + "/../*.sha256"))
	if len(digests) < 16 {
		t.Fatalf("only %d fixtures", len(digests))
	}
	for _, digest := range digests {
		src := strings.TrimSuffix(digest, ".sha256")
		family, form, _ := strings.Cut(filepath.Base(src), "-")
		t.Run(family+"-"+form, func(t *testing.T) {
			twin := decoded(t, src)
			stored, plain, original := load(src), load(twin), quantised(t, family)
			wantSame(t, "fused and back", load(convert(t, convert(t, src, options{To: "hf-fused"}), options{})), stored)
			wantSame(t, "unchanged weights", load(convert(t, twin, options{Edits: edits{QuantizeLike: src}})), stored)
			if form != "fp8-tensor" { // transformers multiplies by a factor that its stored scale does not determine
				wantSame(t, "encoded", load(convert(t, original, options{Edits: edits{QuantizeLike: src}})), stored)
			}
			report := judge(t, original, src)
			if !report.OK() || report.Rounding.Tensors == 0 {
				t.Errorf("an honest quantisation: %+v", report.Findings)
			}
			if form == "ct-int4" && report.Forward.Routing.Rerouted == 0 {
				t.Error("four bits moved no token to another expert")
			}
			stranger := convert(t, unknown(t, src), options{To: "hf-fused"})
			wantSame(t, "unknown, decoded", load(convert(t, stranger, options{Edits: edits{DType: tensor.BF16}})), plain)
		})
	}
}

func TestQuantisedRanksAreVerified(t *testing.T) {
	for _, name := range []string{"ct-int4-asymmetric", "modelopt-nvfp4"} {
		src := quantised(t, "qwen3_moe-"+name)
		convert(t, src, options{To: "hf-fused", Verify: true})
		_, summary, err := try(t, src, options{To: "megatron", Grid: layouts.Grid{TP: 2, EP: 2, ETP: 2}, Verify: true})
		must.OK(t, err)
		calibrated := slices.ContainsFunc(summary.Omitted, func(o layouts.Omission) bool { return strings.HasSuffix(o.Name, ".k_scale") })
		if calibrated != (name == "modelopt-nvfp4") || len(summary.Carried) > 0 {
			t.Errorf("%s: carried %v, omitted %v", name, summary.Carried, summary.Omitted)
		}
	}
}

func TestQuantizeGivesTheLibrarysBitsAndConfig(t *testing.T) {
	original := quantised(t, "qwen3_moe")
	for _, format := range []string{"fp8-channel", "int4", "nvfp4", "mxfp4", "mxfp8"} {
		theirs := quantised(t, "qwen3_moe-ct-"+format)
		want := load(theirs)
		maps.DeleteFunc(want, func(name string, _ tensor.Block) bool { return schemes.IsCalibration(name) })
		ours, summary, err := try(t, original, options{Edits: edits{Quantize: format}, Verify: true})
		must.OK(t, err)
		wantSame(t, format, load(ours), want)
		wantSame(t, format+" of an unknown family", load(convert(t, unknown(t, original), options{Edits: edits{Quantize: format}})), want)

		worst := slices.MaxFunc(summary.Rounding, func(a, b moeckpt.Rounding) int { return int(1e6 * (a.WorstError - b.WorstError)) })
		if apart := worst.WorstError / float64(summary.Verification.Rounding.WorstError); len(summary.Rounding) != 7 || apart < 0.999 || apart > 1.001 {
			t.Errorf("%s: the summary has %+v, but verify measured %+v", format, summary.Rounding, summary.Verification.Rounding)
		}
		settings := func(dir string) (object, []any) {
			config := readJSON(t, filepath.Join(dir, "config.json"))["quantization_config"].(object)
			return config["config_groups"].(object)["group_0"].(object), config["ignore"].([]any)
		}
		got, gotIgnored := settings(ours)
		library, ignored := settings(theirs)
		for _, side := range []string{"weights", "input_activations"} {
			own, _ := got[side].(object)
			for key, value := range own {
				if !reflect.DeepEqual(value, library[side].(object)[key]) {
					t.Errorf("%s: %s of the %s is %v", format, key, side, value)
				}
			}
		}
		if got["format"] != library["format"] || len(gotIgnored) != len(ignored) || (format == "nvfp4") != (len(summary.Warnings) > 0) {
			t.Errorf("%s: %v, ignoring %v, with warnings %q", format, got, gotIgnored, summary.Warnings)
		}
	}
}

func TestModelOptsOwnFileSuffices(t *testing.T) {
	src := quantised(t, "qwen3_moe-modelopt-nvfp4")
	bare := altered(t, src, func(config object, _ tensors) { delete(config, "quantization_config") })
	must.OK(t, os.WriteFile(filepath.Join(bare, "hf_quant_config.json"), must.Get(os.ReadFile(filepath.Join(src, "hf_quant_config.json"))), 0o600))
	wantSame(t, "decoded", load(convert(t, bare, options{Edits: edits{DType: tensor.BF16}})), load(decoded(t, src)))
}

func TestKeep(t *testing.T) {
	original := quantised(t, "qwen3_moe")
	dst, summary, err := try(t, original, options{Edits: edits{Quantize: "int4", Keep: []string{"*.1.self_attn.q_proj", "model.layers.0"}}})
	must.OK(t, err)
	all, ignored := load(dst), readJSON(t, filepath.Join(dst, "config.json"))["quantization_config"].(object)["ignore"].([]any)
	for module, kept := range map[string]bool{
		"model.layers.1.self_attn.v_proj": true, "model.layers.0.mlp.experts.2.up_proj": true, "model.layers.1.self_attn.o_proj": false,
	} {
		if (all[module+".weight"].DType == tensor.BF16) != kept || slices.Contains(ignored, any(module)) != kept {
			t.Errorf("%s: want kept to be %v; ignored: %v", module, kept, ignored)
		}
	}
	if len(summary.Warnings) != 1 || !strings.Contains(summary.Warnings[0], "also keeps 2 other modules") {
		t.Errorf("warnings: %q", summary.Warnings)
	}
}

func TestReturnToTheRelease(t *testing.T) {
	for _, name := range []string{"hf/gpt_oss-mxfp4", "hf/deepseek_v3-fp8", "quantised/releases/kimi_k25-int4", "quantised/releases/deepseek_v4-fp4"} {
		release := fixtures.Path(t, name)
		twin := release + "-dequantised"
		if !strings.HasPrefix(name, "hf/") {
			twin = decoded(t, release)
		}
		back := convert(t, twin, options{Edits: edits{QuantizeLike: release}})
		wantSame(t, name, load(back), load(release))
		got, want := readJSON(t, filepath.Join(back, "config.json")), readJSON(t, filepath.Join(release, "config.json"))
		for _, key := range []string{"quantization_config", "expert_dtype", "text_config"} {
			if !reflect.DeepEqual(got[key], want[key]) {
				t.Errorf("%s: %s is %v, want %v", name, key, got[key], want[key])
			}
		}
	}
}

func TestOneTrainedWeightLeavesTheOthers(t *testing.T) {
	for _, form := range []string{"ct-int4", "ct-nvfp4"} {
		release := quantised(t, "qwen3_moe-"+form)
		name, twin := expert+"1.up_proj.weight", decoded(t, release)
		trained := altered(t, twin, func(_ object, all tensors) { all[name].Data[1] ^= 0x80; all[name].Data[0] ^= 0x11 })
		back := convert(t, trained, options{Edits: edits{QuantizeLike: release}, Verify: true})
		got, want := load(convert(t, back, options{Edits: edits{DType: tensor.BF16}})), load(twin)
		if copy(got[name].Data, want[name].Data[:64]); judge(t, twin, back, verify.CheckTensors).OK() {
			t.Errorf("%s: the trained weight was lost", form)
		}
		wantSame(t, form, got, want)
	}
}

func TestVerifyFailsAWrongQuantisation(t *testing.T) {
	original, packed, scale := quantised(t, "qwen3_moe"), expert+"0.up_proj.weight_packed", expert+"0.up_proj.weight_scale"
	for fault, change := range map[string]func(object, tensors){
		"swapped experts": func(_ object, all tensors) {
			for name := range all {
				if other := strings.Replace(name, expert+"0.", expert+"1.", 1); other != name {
					all[name], all[other] = all[other], all[name]
				}
			}
		},
		"one code":  func(_ object, all tensors) { all[packed].Data[70] ^= 4 },
		"one scale": func(_ object, all tensors) { all[scale].Data[11]++ },
		"a group wiped under a huge scale": func(_ object, all tensors) {
			codes, scales, zero := all[packed].Data, all[scale], byte(0)
			if all[packed].DType == tensor.I32 {
				zero = 0x88
			}
			copy(codes[len(codes)-len(codes)/scales.Shape.Elements():], bytes.Repeat([]byte{zero}, 16))
			scales.Data[len(scales.Data)-1] = map[tensor.DType]byte{tensor.BF16: 0x42, tensor.F8E4M3: 0x7e, tensor.U8: 133}[scales.DType]
		},
		"a router":         func(_ object, all tensors) { all["model.layers.0.mlp.gate.weight"].Data[0] ^= 1 },
		"a changed config": func(config object, _ tensors) { config["num_experts_per_tok"] = 1 },
	} {
		for _, form := range []string{"ct-int4", "ct-nvfp4", "ct-mxfp4"} {
			checks := []verify.Check{verify.CheckTensors, verify.CheckMoE}
			if fault != "a changed config" {
				checks = checks[:1]
			}
			if judge(t, original, altered(t, quantised(t, "qwen3_moe-"+form), change), checks...).OK() {
				t.Errorf("%s passes with %s", form, fault)
			}
		}
	}
	blank := altered(t, quantised(t, "qwen3_moe-ct-mxfp4"), func(_ object, all tensors) {
		clear(all[packed].Data)
		copy(all[scale].Data, strings.Repeat("\xa0", 1000))
	})
	if judge(t, original, blank, verify.CheckTensors).OK() {
		t.Error("zeros under huge scales pass")
	}
	half := convert(t, original, options{Edits: edits{DType: tensor.F16}})
	if report := judge(t, original, half); !report.OK() {
		t.Errorf("a cast: %+v", report.Findings)
	}
}

func TestRefusals(t *testing.T) {
	int4, original, module := quantised(t, "qwen3_moe-ct-int4"), quantised(t, "qwen3_moe"), expert+"0.up_proj."
	decode := edits{DType: tensor.BF16}
	for _, c := range []struct {
		src    string
		change func(object, tensors)
		edits  edits
		want   string
	}{
		{quantised(t, "qwen3_moe-ct-fp8-channel"), func(_ object, all tensors) { delete(all, module+"weight_scale") }, decode, module + "weight_scale are missing"},
		{int4, func(_ object, all tensors) { delete(all, module+"weight_scale") }, decode, module + "weight_scale"},
		{int4, func(_ object, all tensors) {
			all[module+"weight_scale"] = tensor.NewBlock(tensor.BF16, tensor.Shape{32, 1})
		}, decode, "[32 1], want"},
		{int4, func(_ object, all tensors) { all[module+"weight_g_idx"] = all[module+"weight_shape"] }, decode, "weight_g_idx"},
		{int4, func(_ object, all tensors) { all[module+"weight_shape"].Data[8] = 60 }, decode, "weight_shape is [32 60]"},
		{quantised(t, "qwen3_moe-ct-int4-asymmetric"), func(_ object, all tensors) { delete(all, module+"weight_zero_point") }, decode, "weight_zero_point"},
		{quantised(t, "qwen3_moe-modelopt-nvfp4"), func(_ object, all tensors) { delete(all, module+"weight_scale_2") }, decode, "weight_scale_2"},
		{fixtures.Path(t, "hf/mixtral"), nil, edits{Quantize: "int4"}, "do not divide the width"},
		{original, nil, edits{Quantize: "int4", Keep: []string{"nothing"}}, "matches no module"},
		{original, nil, edits{QuantizeLike: original}, "not quantised"},
		{original, nil, edits{QuantizeLike: quantised(t, "deepseek_v3-kimi-int4")}, "not this model's base"},
		{original, func(_ object, all tensors) {
			copy(all[module+"weight"].Data, "\xc0\x7f")
		}, edits{Quantize: "nvfp4"}, "NaN cannot be quantised"},
	} {
		src := c.src
		if c.change != nil {
			src = altered(t, src, c.change)
			_, _, err := try(t, unknown(t, src), options{Edits: c.edits})
			must.Fail(t, err, c.want)
		}
		_, _, err := try(t, src, options{Edits: c.edits})
		must.Fail(t, err, c.want)
	}
}
