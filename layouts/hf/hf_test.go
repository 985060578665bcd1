package hf_test

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func wantRecordedOutputs(t *testing.T, path, twin string) {
	t.Helper()
	o := moeckpt.VerifyOptions{Device: "cpu"}
	o.Expect = filepath.Join(twin, "expected.safetensors")
	if report := must.Get(moeckpt.Verify(t.Context(), path, "", o)); !report.OK() {
		t.Errorf("%s does not give the recorded outputs: %+v", path, report.Findings)
	}
}

func TestFixturesSurviveFusing(t *testing.T) {
	for _, name := range append(fixtures.Glob(t, "hf/*"), "nanotron/llamoe-logical") {
		if name == "hf/bloom" || strings.HasSuffix(name, "-fused") {
			continue
		}
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			src := fixtures.Path(t, name)
			fused := convert(t, src, "hf-fused")
			back := convert(t, fused, "hf")
			if a, b := must.Get(open(t, fused)).Layout, must.Get(open(t, back)).Layout; a != "hf-fused" || b != "hf" {
				t.Errorf("found the layouts %s and %s", a, b)
			}
			want := readDict(src)
			for unused, rule := range omissions(must.Get(open(t, src))) {
				if strings.Contains(rule, "never read") {
					clear(want[unused].Data)
				}
			}
			wantSameTensors(t, readDict(back), want)
			for _, file := range []string{"config.json", "generation_config.json"} {
				if original, err := os.ReadFile(filepath.Join(src, file)); err == nil && !bytes.Equal(must.Get(os.ReadFile(filepath.Join(back, file))), original) {
					t.Errorf("%s changed", file)
				}
			}
			twin := src
			if strings.HasSuffix(name, "-fp8") || strings.HasSuffix(name, "-mxfp4") {
				twin += "-dequantised"
			}
			wantRecordedOutputs(t, src, twin)
			wantRecordedOutputs(t, fused, twin)
		})
	}
}

func TestFusedAsOthersWriteIt(t *testing.T) {
	for fused, twin := range map[string]string{"hf/mixtral-fused": "mixtral", "hf/qwen3_moe-fused": "qwen3_moe", "grouped/llama4_text": "llama4_text"} {
		fused, twin := fixtures.Path(t, fused), fixture(t, twin)
		wantSameTensors(t, readDict(convert(t, twin, "hf-fused")), readDict(fused))
		wantSameTensors(t, readDict(convert(t, fused, "hf")), readDict(twin))
	}
}

func TestDequantisesAsTransformersDoes(t *testing.T) {
	for _, name := range []string{"deepseek_v3-fp8", "gpt_oss-mxfp4"} {
		for _, src := range []string{fixture(t, name), convert(t, fixture(t, name), "hf-fused")} {
			out := must.Get(convertWith(t, src, moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{DType: tensor.BF16}}))
			got, want := readDict(out), readDict(fixture(t, name+"-dequantised"))
			for _, dict := range []stateDict{got, want} { // ours are F32
				maps.DeleteFunc(dict, func(name string, _ tensor.Block) bool { return strings.HasSuffix(name, "correction_bias") })
			}
			wantSameTensors(t, got, want)
			if config := must.Get(os.ReadFile(filepath.Join(out, "config.json"))); bytes.Contains(config, []byte("quantization_config")) {
				t.Errorf("%s: the config still says quantised", name)
			}
		}
	}
}

// synth writes a random model like a fixture, with another hidden size and expert width.
func synth(t *testing.T, like string, hidden, width int) string {
	if !filepath.IsAbs(like) {
		like = fixture(t, like)
	}
	config := filepath.Join(variant(t, like, func(_ stateDict, config map[string]any) {
		config["hidden_size"], config["intermediate_size"] = hidden, width
	}), "config.json")
	dst, o := filepath.Join(t.TempDir(), "out"), moeckpt.SynthOptions{Like: config, Layers: 2}
	o.NoSync = true
	must.Get(moeckpt.Synth(t.Context(), dst, o))
	return dst
}

func unmarked(t *testing.T, path string) string {
	return variant(t, path, func(stateDict, map[string]any) {})
}

func TestOrientationIsNeverGuessedFromOneShape(t *testing.T) {
	for _, hidden := range []int{32, 64} { // down is square, then gate_up
		src := synth(t, "llama4_text", hidden, 32)
		fused := unmarked(t, convert(t, src, "hf-fused"))
		if a, b := must.Get(open(t, src)).Layout, must.Get(open(t, fused)).Layout; a != "hf" || b != "hf-fused" {
			t.Errorf("hidden %d: found the layouts %s and %s", hidden, a, b)
		}
		wantSameTensors(t, readDict(convert(t, fused, "hf")), readDict(src))

		src = synth(t, "gpt_oss", hidden, 32)
		fused = unmarked(t, convert(t, src, "hf-fused"))
		_, err := open(t, fused)
		wantWords(t, err, "gate_up_proj is ambiguous", "interleaved", "--from hf-fused")
		vouched := moeckpt.ConvertOptions{OpenOptions: moeckpt.OpenOptions{From: "hf-fused"}, To: "hf"}
		wantSameTensors(t, readDict(must.Get(convertWith(t, fused, vouched))), readDict(src))
	}
	const down = "model.layers.1.feed_forward.experts.down_proj"
	_, err := open(t, variant(t, fixtures.Path(t, "grouped/llama4_text"), func(tensors stateDict, _ map[string]any) {
		tensors[down] = readDict(fixture(t, "llama4_text"))[down]
	}))
	wantWords(t, err, "gate_up_proj", "shape")
}

func TestSquareExpertsLieAsTransformersMultipliesThem(t *testing.T) {
	src := synth(t, "gpt_oss", 32, 32)
	published, fused := readDict(src), readDict(convert(t, src, "hf-fused"))
	at := func(dict stateDict, name string, row, column int) string {
		block := dict["model.layers.0.mlp.experts."+name]
		return string(block.Slice(tensor.Box{Start: []int{5, row, column}, Size: tensor.Shape{1, 1, 1}}).Bytes())
	}
	for i := range 32 {
		if at(fused, "down_proj", 3, i) != at(published, "down_proj", i, 3) ||
			at(fused, "gate_up_proj", i, 3) != at(published, "gate_up_proj", 3, 2*i) ||
			at(fused, "gate_up_proj", 32+i, 3) != at(published, "gate_up_proj", 3, 2*i+1) {
			t.Fatalf("channel %d is misplaced", i)
		}
	}
}

func TestFP8Output(t *testing.T) {
	fp8 := moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{DType: tensor.F8E4M3}, Verify: true, Device: "cpu"}
	for _, like := range []string{"mixtral", "llama4_text"} {
		out := must.Get(convertWith(t, synth(t, like, 136, 200), fp8))
		fused := convert(t, out, "hf-fused")
		wantSameTensors(t, readDict(convert(t, fused, "hf")), readDict(out))
		_, err := open(t, unmarked(t, fused))
		wantWords(t, err, "ambiguous", "FP8 block")
	}
	_, err := convertWith(t, fixture(t, "gpt_oss"), fp8)
	wantWords(t, err, "interleaved", "hf-fused")
}

func TestUnknownFamilyIsFusedByItsNames(t *testing.T) {
	for _, name := range []string{"mixtral", "qwen2_moe", "deepseek_v3-fp8", "llama4-multimodal"} {
		rename := func(_ stateDict, config map[string]any) { config["model_type"] = "novel_moe" }
		src := variant(t, fixture(t, name), rename)
		fused := convert(t, src, "hf-fused")
		if name != "mixtral" { // whose module transformers renames
			wantSameTensors(t, readDict(fused), readDict(convert(t, fixture(t, name), "hf-fused")))
		}
		wantSameTensors(t, readDict(convert(t, fused, "hf")), readDict(src))
		if report := must.Get(moeckpt.Diff(t.Context(), src, fused, moeckpt.OpenOptions{})); !report.OK() {
			t.Errorf("%s: %+v", name, report.Findings)
		}
	}
	foreign := variant(t, fixture(t, "qwen3_moe-fused"), func(_ stateDict, config map[string]any) { clear(config) })
	wantSameTensors(t, readDict(convert(t, foreign, "hf")), readDict(fixture(t, "qwen3_moe")))

	for src, want := range map[string]string{
		fixture(t, "bloom"): "nothing to fuse",
		variant(t, fixture(t, "gpt_oss"), func(_ stateDict, config map[string]any) { clear(config) }): "only a known family",
		variant(t, fixture(t, "olmoe"), func(tensors stateDict, config map[string]any) {
			clear(config)
			delete(tensors, "model.layers.1.mlp.experts.3.down_proj.weight")
		}): "model.layers.1.mlp.experts.3",
	} {
		_, err := convertWith(t, src, moeckpt.ConvertOptions{To: "hf-fused"})
		wantWords(t, err, want)
	}
}

func TestUndecodableTensorsAreComparedButNotCast(t *testing.T) {
	for _, name := range []string{"gpt_oss-mxfp4", "deepseek_v3-fp8"} {
		src := variant(t, fixture(t, name), func(_ stateDict, config map[string]any) { clear(config) })
		if report := must.Get(moeckpt.Diff(t.Context(), src, convert(t, src, "hf"), moeckpt.OpenOptions{})); !report.OK() {
			t.Errorf("%s: %+v", name, report.Findings)
		}
		_, err := convertWith(t, src, moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{DType: tensor.BF16}})
		wantWords(t, err, "quantization_config", "--config")
	}
}

func TestShards(t *testing.T) {
	const limit = 20_000
	out := must.Get(convertWith(t, fixture(t, "mixtral"), moeckpt.ConvertOptions{To: "hf", Dialect: layouts.Dialect{MaxShardSize: limit}}))
	wantSameTensors(t, readDict(out), readDict(fixture(t, "mixtral")))
	sizes := map[string]int64{}
	for _, view := range must.Get(open(t, out)).Tensors {
		sizes[view.File.Name()] += view.Size()
	}
	first := filepath.Join(out, fmt.Sprintf("model-00001-of-%05d.safetensors", len(sizes)))
	if sizes[first] == 0 || slices.Max(slices.Collect(maps.Values(sizes))) > limit {
		t.Errorf("shards: %v", sizes)
	}

	for name, wanted := range map[string][2]int{"tiny": {1, 1}, "qwen3-30b-a3b": {16, 40}} {
		output := must.Get(hf.Published.Place(must.Get(model.Random(must.Get(model.Preset(name)), 2, 0)), layouts.Target{}))
		shards := len(slices.DeleteFunc(output.Files, func(f shard.File) bool { return f.Tensors == nil }))
		if shards < wanted[0] || shards > wanted[1] {
			t.Errorf("%s has %d shards by default, want %v", name, shards, wanted)
		}
	}
	_, err := convertWith(t, out, moeckpt.ConvertOptions{To: "hf", Grid: layouts.Grid{TP: 2}})
	wantWords(t, err, "--tp does not apply")
}

// transformers builds a shared expert of width 0, and reports its tensors missing if they are not stored.
func TestNoSharedExpertIsStoredEmpty(t *testing.T) {
	for _, family := range []string{"deepseek_v3", "glm4_moe"} {
		src := variant(t, fixture(t, family), func(tensors stateDict, config map[string]any) {
			maps.DeleteFunc(tensors, func(name string, _ tensor.Block) bool { return strings.Contains(name, "shared_experts") })
			config["n_shared_experts"] = 0
		})
		out := convert(t, convert(t, src, "hf-fused"), "hf")
		down, ok := readDict(out)["model.layers.2.mlp.shared_experts.down_proj.weight"]
		if !ok || down.Shape.Elements() != 0 {
			t.Errorf("%s: stored: %v, with shape %v", family, ok, down.Shape)
		}
	}
}
