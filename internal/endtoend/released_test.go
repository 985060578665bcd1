package endtoend

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// releasedOutputs lists what commit 0cd5e2a wrote: from which source, and the checkpoint that
// an export must equal, if that is not the source.
var releasedOutputs = []struct {
	name, source, twin string
	layout             string
	grid               layouts.Grid
}{
	{"hf", "hf/qwen3_moe-fused", "hf/qwen3_moe", "hf", layouts.Grid{}},
	{"hf-fused", "hf/qwen3_moe", "", "hf-fused", layouts.Grid{}},
	{"hf-fp8", "hf/deepseek_v3-fp8-dequantised", "", "hf", layouts.Grid{}},
	{"hf-mxfp4", "hf/gpt_oss-mxfp4", "", "hf", layouts.Grid{}},
	{"megatron", "hf/qwen3_moe", "", "megatron", layouts.Grid{TP: 2, PP: 2, EP: 2}},
	{"megatron-carried", "hf/llama4-multimodal", "", "megatron", layouts.Grid{}},
	{"megatron-dist", "hf/deepseek_v3-mtp", "", "megatron-dist", layouts.Grid{}},
	{"mindspeed", "hf/longcat_flash", "", "mindspeed", layouts.Grid{TP: 2, EP: 2}},
	{"nanotron", "hf/qwen2_moe", "", "nanotron", layouts.Grid{TP: 2}},
	{"nanotron-1.2", "nanotron/llamoe-logical", "", "nanotron", layouts.Grid{TP: 2, EP: 2}},
	{"rules", "hf/qwen3_moe", "", "docs/examples/qwen3-moe.yaml", layouts.Grid{TP: 2, EP: 2}},
	{"popxl-2d", "hf/bloom", "", "popxl-2d", layouts.Grid{TP: 2, TP2: 2}},
}

func TestReleasedOutputsStillOpen(t *testing.T) {
	if found := fixtures.Glob(t, "released/outputs/*"); len(found) != len(releasedOutputs) {
		t.Fatalf("the archive holds %v; list them all", found)
	}
	for _, c := range releasedOutputs {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			output, source := fixtures.Path(t, "released/outputs/"+c.name), fixtures.Path(t, c.source)
			if report := must.Get(moeckpt.Check(t.Context(), output, nil)); len(report.Problems) > 0 {
				t.Errorf("check: %+v", report)
			}
			twin := source
			if c.twin != "" {
				twin = fixtures.Path(t, c.twin)
			} else if c.name == "hf-fp8" {
				encode := to("hf", layouts.Grid{})
				encode.DType = tensor.F8E4M3
				twin = convert(t, source, encode)
			}
			exported := convert(t, output, to("hf", layouts.Grid{}))
			for _, dir := range []string{output, exported} {
				if report := must.Get(moeckpt.Diff(t.Context(), twin, dir, moeckpt.OpenOptions{})); !report.OK() {
					t.Error(text(report))
				}
			}
			if got, want := tree(t, exported)["generation_config.json"], tree(t, source)["generation_config.json"]; got != want {
				t.Errorf("generation_config.json is %q, want %q", got, want)
			}
			if got, want := config(t, exported)["eos_token_id"], config(t, source)["eos_token_id"]; fmt.Sprint(got) != fmt.Sprint(want) {
				t.Errorf("eos_token_id is %v, want %v", got, want)
			}
		})
	}
}

func TestReleasedOutputsCanBeOverwritten(t *testing.T) {
	for _, c := range releasedOutputs {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			dst, source, o := fixtures.Copy(t, "released/outputs/"+c.name), fixtures.Path(t, c.source), to(c.layout, c.grid)
			fresh := convert(t, source, o)
			o.Overwrite = true
			must.Get(moeckpt.Convert(t.Context(), source, dst, o))
			wantSameTree(t, fresh, dst)
		})
	}
}

// Megatron's args have changed since the release, so those stagings were begun with another plan.
func TestReleasedStagingsCanBeFinished(t *testing.T) {
	sharded := to("hf", layouts.Grid{})
	sharded.Dialect.MaxShardSize = 100_000
	for _, c := range []struct {
		name    string
		options moeckpt.ConvertOptions
		part    string
	}{
		{"hf-killed", sharded, ""},
		{"hf-part0", sharded, "1/2"},
		{"megatron-killed", to("megatron", layouts.Grid{TP: 2, EP: 2}), ""},
		{"megatron-part0", to("megatron", layouts.Grid{TP: 2, EP: 2}), "1/2"},
		{"megatron-dist-part0", to("megatron-dist", layouts.Grid{}), "1/2"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			source, staging, o := stagedSource(t), fixtures.Copy(t, "released/stagings/"+c.name+".partial"), c.options
			dst, fresh := filepath.Join(filepath.Dir(staging), c.name), convert(t, source, o)
			o.Resume, o.Part = true, c.part
			summary := must.Get(moeckpt.Convert(t.Context(), source, dst, o))
			if slices.Equal(summary.Waiting, []int{0}) { // what part 0 wrote could not be reused
				o.Part = "0/2"
				summary = must.Get(moeckpt.Convert(t.Context(), source, dst, o))
			}
			if _, err := os.Stat(staging); !summary.Published || err == nil {
				t.Fatalf("published: %v, waiting for %v; the staging is left: %v", summary.Published, summary.Waiting, err == nil)
			}
			wantSameTree(t, fresh, dst)
		})
	}
}

// stagedSource returns the source of the released stagings, which know it by its files' names, sizes and times.
func stagedSource(t *testing.T) string {
	t.Helper()
	source, then := fixtures.Copy(t, "hf/qwen3_moe"), time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC)
	for name := range tree(t, source) {
		must.OK(t, os.Chtimes(filepath.Join(source, name), then, then))
	}
	return source
}

func wantSameTree(t *testing.T, wantDir, gotDir string) {
	t.Helper()
	want, got := tree(t, wantDir), tree(t, gotDir)
	if want, got := slices.Sorted(maps.Keys(want)), slices.Sorted(maps.Keys(got)); !slices.Equal(want, got) {
		t.Fatalf("the files are %v, want %v", got, want)
	}
	for name := range want {
		if got[name] != want[name] {
			t.Errorf("%s differs", name)
		}
	}
}
