package verify_test

// These are faults that other converters have had, tried from end to end.

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

var toHF = to("hf", layouts.Grid{})

// A square matrix that is transposed wrongly both ways survives a round trip.
func TestSquareExpertsComputeWhatTransformersDoes(t *testing.T) {
	recorded := verify.Options{Expect: "testdata/square.safetensors"}
	for _, src := range []string{"testdata/square-bf16", "testdata/square-mxfp4"} {
		wantOK(t, run(t, open(t, src, ""), nil, recorded))
		for _, layout := range []string{"hf-fused", "megatron", "megatron-dist"} {
			there := convert(t, src, to(layout, layouts.Grid{}))
			wantOK(t, run(t, open(t, there, ""), open(t, convert(t, there, toHF), ""), recorded))
		}
		transposed := withLayer(open(t, src, ""), 0, func(l *verify.Layer) { e := shares(l, 1)[0]; e.Down = e.Down.Transpose() })
		wantText(t, run(t, transposed, nil, recorded), false, "recorded logits")
	}
}

func TestConfigWithAnAbsentPredictionLayerLosesNoTensor(t *testing.T) {
	twin := fixture(t, "hf/deepseek_v3")
	o := toHF
	o.Config = editedConfig(t, "hf/deepseek_v3", keys{"num_nextn_predict_layers": 1, "num_mtp_layers": 1})
	exported := convert(t, fixtures.Path(t, "megatron/deepseek_v3-torch-tp2-pp2-ep2-etp1-uneven-grouped"), o)
	wantOK(t, run(t, twin, open(t, exported, ""), diff))
	if config := configIn(t, exported); config["num_nextn_predict_layers"] != 0.0 || config["num_mtp_layers"] != 0.0 {
		t.Errorf("the config still announces the layer: %v", config)
	}
}

// Near 7, BF16 has steps of 1/32, which is as much as the scores differ.
func TestLargeSelectionBiasesSurviveACast(t *testing.T) {
	values := []float32{6.81, 6.93, 7.04, 6.87, 7.09, 6.99, 6.85, 6.96}
	bias := shard.Constant(kernels.FloatBlock(values, tensor.Shape{len(values)}))
	name := model.Param{Role: model.SelectionBias, Layer: 1}.String()
	a := withValues(fixture(t, "hf/deepseek_v3"), func(v shard.Values) { v[name] = bias })
	cast, err := a.Model.Cast(tensor.BF16)
	must.OK(t, err)
	wantOK(t, run(t, a, &verify.Subject{Model: cast}, diff))

	with := func(bias shard.Value) *verify.Subject {
		return withLayer(a, 1, func(l *verify.Layer) { l.MoE.SelectionBias = verify.FromValue(bias) })
	}
	report := run(t, with(bias), with(shard.Cast(bias, tensor.BF16)), verify.Options{Checks: forwardChecks, Tokens: 128})
	if wantText(t, report, false, "rounded router bias"); report.Forward.Routing.Rerouted == 0 {
		t.Errorf("no token was rerouted:\n%s", text(t, report))
	}
}

func TestTiedHeadBehindAPrefix(t *testing.T) {
	nested := configIn(t, fixtures.Path(t, "hf/llama4-multimodal"))["text_config"].(keys)
	nested["tie_word_embeddings"] = true
	src := synth(t, editedConfig(t, "hf/llama4-multimodal", keys{"text_config": nested, "tie_word_embeddings": true}), 4, 1)
	a := open(t, src, "")
	if !a.Model.Spec.Tied {
		t.Fatal("the tie was not noticed")
	}
	for _, pp := range []int{1, 2, 4} {
		there := convert(t, src, to("megatron", layouts.Grid{PP: pp}))
		wantOK(t, run(t, a, open(t, there, ""), verify.Options{}))
		wantOK(t, run(t, a, open(t, convert(t, there, toHF), ""), diff))
	}
}

func TestEveryConfigKeyComesBack(t *testing.T) {
	src := synth(t, editedConfig(t, "hf/qwen2_moe", keys{"max_position_embeddings": 40960, "a_key_of_ours": []int{1}}), 0, 1)
	for _, layout := range []string{"megatron", "megatron-dist", "mindspeed", "nanotron"} {
		back := convert(t, convert(t, src, to(layout, layouts.Grid{TP: 2})), toHF)
		if difference := cmp.Diff(configIn(t, src), configIn(t, back)); difference != "" {
			t.Errorf("through %s: %s", layout, difference)
		}
	}
}

func TestOneRanksExpertsAreNotTheModel(t *testing.T) {
	dir := convert(t, fixtures.Path(t, "hf/mixtral"), to("megatron", layouts.Grid{EP: 2}))
	ranks, err := filepath.Glob(filepath.Join(dir, "*", "mp_rank_00_001"))
	must.OK(t, err)
	must.OK(t, os.RemoveAll(ranks[0]))
	_, err = tryConvert(t, dir, toHF)
	must.Fail(t, err, "mp_rank_00_001")

	must.OK(t, os.Rename(filepath.Join(filepath.Dir(ranks[0]), "mp_rank_00_000"), filepath.Join(filepath.Dir(ranks[0]), "mp_rank_00")))
	_, err = tryConvert(t, dir, toHF)
	must.Fail(t, err, "mp_rank_00")
}
