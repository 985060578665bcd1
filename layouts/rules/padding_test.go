package rules_test

import (
	"bytes"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// trainedPadding returns one rank's file whose tensor has three rows and then the padding 7, 8, and its rule file.
func trainedPadding(t *testing.T, size string) (dir, rules string) {
	dir = t.TempDir()
	writeSafetensors(t, filepath.Join(dir, "r0.safetensors"), stateDict{"w": floats(tensor.Shape{5, 1}, 1, 2, 6, 7, 8)})
	return dir, ruleFile(t, "format: 1\nfile: r{rank}.safetensors\nparams: {unit: 5, "+size+": 3}\nrules: [{match: w, split: {axis: 0, pad: unit, size: "+size+"}}]")
}

func TestVocabularyPaddingIsKeptAndRepeated(t *testing.T) {
	dir, rules := trainedPadding(t, "vocab_size")
	wider := route{from: rules, grid: layouts.Grid{TP: 2}}.run(t, dir)
	wantSame(t, read(t, wider, "r0.safetensors"), read(t, dir, "r0.safetensors"))
	wantSame(t, read(t, wider, "r1.safetensors"), stateDict{"w": floats(tensor.Shape{5, 1}, 7, 8, 7, 8, 7)})
	shorter := route{grid: layouts.Grid{TP: 1}, set: set{"unit": "2"}}.run(t, wider)
	wantSame(t, read(t, shorter, "r0.safetensors"), stateDict{"w": floats(tensor.Shape{4, 1}, 1, 2, 6, 7)})

	options, mean := moeckpt.ConvertOptions{To: rules, Dialect: layouts.Dialect{VocabPadding: "mean"}}, filepath.Join(t.TempDir(), "out")
	must.Get(moeckpt.Convert(t.Context(), route{to: "hf"}.run(t, wider), mean, options))
	wantSame(t, read(t, mean, "r0.safetensors"), stateDict{"w": floats(tensor.Shape{5, 1}, 1, 2, 6, 3, 3)})
}

func TestOtherPaddingIsZeroedWithAWarning(t *testing.T) {
	dir, rules := trainedPadding(t, "width")
	zeroed := route{from: rules}.run(t, dir)
	wantSame(t, read(t, zeroed, "r0.safetensors"), stateDict{"w": floats(tensor.Shape{5, 1}, 1, 2, 6, 0, 0)})
	for path, want := range map[string]bool{dir: true, zeroed: false} {
		checkpoint := must.Get(moeckpt.Open(t.Context(), path, moeckpt.OpenOptions{From: rules}))
		if strings.Contains(strings.Join(checkpoint.Warnings, ""), "the padding of w is not zero") != want {
			t.Errorf("warnings: %q", checkpoint.Warnings)
		}
		must.OK(t, checkpoint.Close())
	}
}

func TestTrainedPaddingTravelsThroughARuleFile(t *testing.T) {
	headPadding := func(path string) []byte {
		checkpoint := must.Get(moeckpt.Open(t.Context(), path, moeckpt.OpenOptions{}))
		defer checkpoint.Close()
		return must.Get(shard.Load(checkpoint.Model.Padding[model.Head], tensor.BF16)).Data
	}
	src := fixtures.Path(t, "trained/qwen3_moe-torch_dist-ep2")
	split := route{to: "../../docs/examples/qwen3-moe.yaml", grid: layouts.Grid{TP: 2}, config: fixtures.Path(t, "trained/qwen3_moe-start")}.run(t, src)
	kept, back := headPadding(split), headPadding(route{to: "megatron-dist"}.run(t, split))
	if len(bytes.Trim(kept, "\x00")) == 0 || !bytes.HasPrefix(headPadding(src), kept) || !bytes.HasPrefix(back, kept) {
		t.Error("the trained rows were lost")
	}
}
