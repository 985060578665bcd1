package hf_test

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	mtpLayer     = "model.layers.2."
	mtpEmbedding = mtpLayer + "embed_tokens.weight"
	mtpHead      = mtpLayer + "shared_head.head.weight"
)

// mtpModel returns the fixture with F32 selection biases, as Megatron holds them.
func mtpModel(t *testing.T) string {
	return must.Get(convertWith(t, fixture(t, "deepseek_v3-mtp"), export("", tensor.BF16)))
}

// changed returns a matrix with one bit changed in a row. Row 0 is among those sampled, and row 1 is not.
func changed(block tensor.Block, row int) tensor.Block {
	block.Data = slices.Clone(block.Data)
	block.Data[row*block.Shape[1]*block.DType.Size()] ^= 1
	return block
}

func dropping(globs ...string) moeckpt.ConvertOptions {
	return moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{Drop: globs}, Verify: true}
}

func withoutMTP(tensors stateDict) stateDict {
	maps.DeleteFunc(tensors, func(name string, _ tensor.Block) bool { return strings.HasPrefix(name, mtpLayer) })
	return tensors
}

func TestMTPLayerWithItsOwnEmbeddingAndHead(t *testing.T) {
	twin := mtpModel(t)
	for row := range 2 {
		src := variant(t, twin, func(d stateDict, _ keys) {
			d[mtpEmbedding], d[mtpHead] = changed(d[mtpEmbedding], row), changed(d[mtpHead], row)
		})
		if sampled := len(must.Get(open(t, src)).Warnings) == 2; sampled != (row == 0) {
			t.Errorf("row %d: seen on opening: %v", row, sampled)
		}
		out, warnings := warned(t, src, moeckpt.ConvertOptions{To: "hf", Verify: true})
		wantWords(t, warnings, mtpEmbedding, mtpHead)
		wantSameTensors(t, readDict(out), readDict(src))

		trained, warnings := warned(t, src, moeckpt.ConvertOptions{To: "megatron", Grid: layouts.Grid{TP: 2}, Verify: true})
		wantWords(t, warnings, "wait in a side file")
		out, warnings = warned(t, trained, moeckpt.ConvertOptions{To: "hf", Verify: true})
		wantWords(t, warnings, "neither uses nor trains")
		wantSameTensors(t, readDict(out), readDict(src))

		out, _ = warned(t, trained, dropping(mtpEmbedding, mtpHead))
		wantSameTensors(t, readDict(out), readDict(twin))
		out, _ = warned(t, src, dropping("mtp.*"))
		wantSameTensors(t, readDict(out), withoutMTP(readDict(src)))

		for other, want := range map[string]int{twin: 2, trained: 0, src: 0} {
			findings := must.Get(moeckpt.Diff(t.Context(), src, other, moeckpt.OpenOptions{})).Findings
			if len(findings) != want || want > 0 && !strings.HasPrefix(findings[0].Message, "1 of") {
				t.Errorf("row %d: against %s: %+v", row, other, findings)
			}
		}

		// Weights that were trained with the main embedding and head do not get a release's.
		out, _ = warned(t, convert(t, twin, "megatron"), moeckpt.ConvertOptions{To: "hf", OpenOptions: moeckpt.OpenOptions{Config: src}})
		wantSameTensors(t, readDict(out), readDict(twin))
	}
}

func TestMTPLayerWithoutCopiesKeepsItsForm(t *testing.T) {
	twin := mtpModel(t)
	for _, absent := range [][]string{{mtpEmbedding, mtpHead}, {mtpHead}} {
		src := variant(t, twin, func(d stateDict, _ keys) {
			maps.DeleteFunc(d, func(name string, _ tensor.Block) bool { return slices.Contains(absent, name) })
		})
		for _, through := range [][]string{{}, {"hf-fused"}, {"megatron", "megatron-dist"}} {
			path := src
			for _, layout := range append(through, "hf") {
				path = convert(t, path, layout)
			}
			wantSameTensors(t, readDict(path), readDict(src))
		}
		out, _ := warned(t, convert(t, twin, "megatron"), moeckpt.ConvertOptions{To: "hf", Verify: true, OpenOptions: moeckpt.OpenOptions{Config: src}})
		wantSameTensors(t, readDict(out), readDict(src))
	}
}

func TestMTPLayerUnlikeTheModel(t *testing.T) {
	const down = mtpLayer + "mlp.experts.0.down_proj.weight"
	for want, edit := range map[string]func(stateDict, keys){
		"not built as the config says": func(d stateDict, _ keys) { d[mtpLayer+"mlp.experts.99.down_proj.weight"] = d[down] },
		down + " is missing":           func(d stateDict, _ keys) { delete(d, down) },
		"no copy of the main":          func(d stateDict, _ keys) { d[mtpHead] = d[down] },
		"is quantised": func(d stateDict, config keys) {
			d[mtpHead], d[mtpHead+"_scale_inv"] = tensor.NewBlock(tensor.F8E4M3, d[mtpHead].Shape), tensor.NewBlock(tensor.F32, tensor.Shape{1, 1})
			config["quantization_config"] = keys{"quant_method": "fp8", "weight_block_size": []int{1024, 1024}}
		},
	} {
		src := variant(t, mtpModel(t), edit)
		out, warnings := warned(t, src, moeckpt.ConvertOptions{To: "hf", Verify: true})
		wantWords(t, warnings, want)
		wantSameTensors(t, readDict(out), readDict(src))
		if announced := configOf(out)["num_nextn_predict_layers"]; announced != 1.0 {
			t.Errorf("%s: the config announces %v", want, announced)
		}
		out, _ = warned(t, src, dropping("mtp.*"))
		wantSameTensors(t, readDict(out), withoutMTP(readDict(src)))
	}
}

func TestUnfusedMTPLayerBesideFusedExperts(t *testing.T) {
	twin := mtpModel(t)
	src := variant(t, convert(t, twin, "hf-fused"), func(d stateDict, _ keys) {
		withoutMTP(d)
		for name, block := range readDict(twin) {
			if strings.HasPrefix(name, mtpLayer) {
				d[name] = block
			}
		}
	})
	out, _ := warned(t, src, moeckpt.ConvertOptions{To: "hf", Verify: true})
	wantSameTensors(t, readDict(out), readDict(twin))
}

func TestDroppingAnMTPLayerThatWasNeverSaved(t *testing.T) {
	src := variant(t, mtpModel(t), func(d stateDict, _ keys) { withoutMTP(d) })
	out, _ := warned(t, src, dropping("mtp.*"))
	wantSameTensors(t, readDict(out), readDict(src))
	_, err := convertWith(t, fixture(t, "mixtral"), dropping("mtp.*"))
	wantWords(t, err, "matches no tensor")
}

func TestTiedConfigOverAnotherHead(t *testing.T) {
	for row := range 2 {
		src := variant(t, mtpModel(t), func(d stateDict, config keys) {
			d["lm_head.weight"] = changed(d["model.embed_tokens.weight"], row)
			d[mtpHead], config["tie_word_embeddings"] = d["lm_head.weight"], true
		})
		for _, layout := range []string{"hf", "megatron"} {
			out, warnings := warned(t, src, moeckpt.ConvertOptions{To: layout, Verify: true})
			if wantWords(t, warnings, "tie_word_embeddings"); strings.Contains(warnings, mtpHead) {
				t.Errorf("the MTP layer's head is a copy, but: %s", warnings)
			}
			out = convert(t, out, "hf")
			if wantSameTensors(t, readDict(out), readDict(src)); configOf(out)["tie_word_embeddings"] != false {
				t.Errorf("row %d, through %s: still tied", row, layout)
			}
		}
	}
	twin := fixture(t, "llama4-multimodal")
	src := variant(t, twin, func(_ stateDict, config keys) { config["text_config"].(keys)["tie_word_embeddings"] = true })
	wantSameTensors(t, readDict(convert(t, src, "hf")), readDict(twin))
	wantRecordedOutputs(t, src, twin)
}

func TestCountOfDenseMTPLayersFollowsTheWeights(t *testing.T) {
	for _, twin := range []string{"families/hf/exaone_moe", "bridged/hf/ernie4_5_moe", "bridged/hf/mimo_v2_flash"} {
		src := variant(t, fixtures.Path(t, twin), func(tensors stateDict, config keys) {
			config["num_nextn_predict_layers"] = 3
			maps.DeleteFunc(tensors, func(name string, _ tensor.Block) bool { return strings.Contains(name, "mtp") })
		})
		dst, warnings := warned(t, src, moeckpt.ConvertOptions{To: "hf"})
		wantWords(t, warnings, "announces 3 multi-token-prediction layers, but the weights have 0")
		if count, _ := must.Get(open(t, dst)).Model.Config.Get("num_nextn_predict_layers"); count != 0 {
			t.Errorf("%s: num_nextn_predict_layers is the %T %v, want the int 0", twin, count, count)
		}
	}
}

func TestSecondMTPLayerWithoutNamesIsRefused(t *testing.T) {
	like := variant(t, fixtures.Path(t, "linear/hf/qwen3_5_moe_text"), func(_ stateDict, config keys) { config["mtp_num_hidden_layers"] = 2 })
	src := filepath.Join(t.TempDir(), "model")
	must.Get(moeckpt.Synth(t.Context(), src, moeckpt.SynthOptions{Like: filepath.Join(like, "config.json"), To: "megatron", RunOptions: moeckpt.RunOptions{NoSync: true}}))
	_, err := convertWith(t, src, moeckpt.ConvertOptions{To: "hf"})
	wantWords(t, err, "has names for only one", "--drop 'mtp.*'")
	must.Get(convertWith(t, src, moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{Drop: []string{"mtp.*"}}}))
}
