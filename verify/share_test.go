package verify_test

import (
	"encoding/json"
	"math"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify"
)

// byShares returns the report of each share, as it comes back from JSON, and the merged one.
func byShares(t *testing.T, a, b *verify.Subject, o verify.Options, count int) (reports []*verify.Report, merged *verify.Report) {
	t.Helper()
	for index := range count {
		o.Part = verify.Part{Index: index, Count: count}
		reports = append(reports, new(verify.Report))
		must.OK(t, json.Unmarshal(must.Get(json.Marshal(run(t, a, b, o))), reports[index]))
	}
	return reports, must.Get(verify.Merge(reports...))
}

// measured lists what a report judged, without the errors, which depend on the input.
func measured(r *verify.Report) (all []any) {
	for _, b := range r.Forward.Outer {
		if b.Name != "drift" {
			all = append(all, b.Name)
		}
	}
	for _, layer := range r.Forward.Layers {
		all = append(all, layer.Layer, len(layer.Experts), layer.Routing.Tokens)
		for _, b := range layer.Blocks {
			all = append(all, b.Name)
		}
	}
	return append(all, r.Tensors, r.Checks[0], r.NotShown, r.Forward.MoEBlocks, r.Forward.Experts)
}

func TestSharesCoverWhatOneRunDoes(t *testing.T) {
	t.Parallel()
	for name, twin := range map[string]string{
		"sparse/megatron/deepseek_v4-torch-ep2-etp1-grouped-mtp": v4,                            // hyper-connections, hash routing, MTP
		"sparse/megatron/glm_moe_dsa-torch-tp2-ep2-etp1-grouped": glm,                           // shared indexers
		"bridge/qwen3_vl_moe-deep-tp2-ep2-etp1":                  "bridge/hf/qwen3_vl_moe-deep", // carried tensors
	} {
		b := open(t, fixtures.Path(t, name), fixtures.Path(t, twin))
		o := verify.Options{Tokens: 8}
		want := measured(run(t, b, b, o))
		for _, count := range []int{2, 12} {
			_, merged := byShares(t, b, b, o, count)
			wantText(t, merged, true, "OK: equivalent", "not from end to end")
			if diff := cmp.Diff(want, measured(merged)); diff != "" {
				t.Errorf("%s in %d shares: %s", name, count, diff)
			}
		}
	}
}

func TestAShareReadsOnlyItsOwnBytes(t *testing.T) {
	t.Parallel()
	src := synth(t, fixtures.Path(t, "hf/qwen3_moe"), 16, 1)
	a, b := open(t, src, ""), open(t, convert(t, src, to("megatron", layouts.Grid{TP: 2, EP: 2})), "")
	var read atomic.Int64
	for _, s := range []*verify.Subject{a, b} {
		for _, value := range s.Model.Values {
			for _, view := range shard.Views(value) {
				view.File.(*store.File).Observe = func(runs store.Runs) { read.Add(int64(len(runs.Data))) }
			}
		}
	}
	run(t, a, b, verify.Options{Tokens: 4})
	quarter := float64(read.Swap(0)) / 4
	for index := range 4 {
		run(t, a, b, verify.Options{Tokens: 4, Part: verify.Part{Index: index, Count: 4}})
		if ratio := float64(read.Swap(0)) / quarter; !(ratio > 0.7 && ratio < 1.3) {
			t.Errorf("share %d of 4 read %.2f quarters of what one run does", index, ratio)
		}
	}
}

func TestAFaultFailsItsOwnShare(t *testing.T) {
	t.Parallel()
	a := fixture(t, "hf/qwen3_moe")
	params := []model.Param{{Role: model.Embedding}, {Role: model.Head}}
	for layer := range a.Model.Spec.Layers {
		params = append(params, model.Param{Role: model.Down, Layer: layer, Expert: 3})
	}
	failed := map[int]bool{}
	for _, param := range params {
		b := open(t, fixtures.Copy(t, "hf/qwen3_moe"), "")
		overwrite(t, b.Model.Values[param.String()], scaled(2))
		reports, merged := byShares(t, a, b, verify.Options{Tokens: 8}, 3)
		reports = slices.DeleteFunc(reports, (*verify.Report).OK)
		if len(reports) != 1 || merged.OK() || merged.Findings[0].Param != param.String() || merged.Findings[1].File == "" {
			t.Fatalf("%v: %d shares failed:\n%s", param, len(reports), text(t, merged))
		}
		wantText(t, reports[0], false, "FAILED: in share "+reports[0].Shares[0].String())
		failed[reports[0].Shares[0].Index] = true
	}
	if len(failed) != 3 {
		t.Errorf("only the shares %v had a fault", failed)
	}
}

func TestMergedFailuresAreToldOnce(t *testing.T) {
	t.Parallel()
	o, spoilt := verify.Options{Tokens: 4}, open(t, fixtures.Copy(t, "hf/qwen3_moe"), "")
	for _, layer := range []int{1, 3} {
		overwrite(t, spoilt.Model.Values[model.Param{Role: model.Output, Layer: layer}.String()], scaled(float32(math.NaN())))
	}
	for _, pair := range [][2]*verify.Subject{
		{spoilt, spoilt}, {fixture(t, "hf/qwen3_moe"), reconfigured(t, "hf/qwen3_moe", keys{"rms_norm_eps": 1.00001e-6})},
	} {
		whole := run(t, pair[0], pair[1], o)
		_, merged := byShares(t, pair[0], pair[1], o, 3)
		if diff := cmp.Diff(whole.Findings, merged.Findings); whole.OK() || diff != "" || merged.Verdict != whole.Verdict {
			t.Errorf("%s\nin one run:\n%s\nin shares:\n%s", diff, text(t, whole), text(t, merged))
		}
	}
}

func TestDriftStandsInForTheLogits(t *testing.T) {
	t.Parallel()
	a, b := fixture(t, "hf/qwen3_moe"), converted(t, "hf/qwen3_moe", to("megatron", layouts.Grid{TP: 2}))
	o := verify.WithAnyDriftJudged(verify.Options{Part: verify.Part{Index: 1, Count: 3}})
	sound := run(t, a, b, o)
	wantText(t, sound, true, "OK: in share 1/3", "the activations after layer")
	slight := withLayer(b, sound.Forward.Layers[0].Layer, func(l *verify.Layer) {
		expert := shares(l, 0)[0]
		expert.Down = rewritten(expert.Down, scaled(1+1e-6))
	})
	wantText(t, run(t, a, slight, o), false, "drift: error", "is within its tolerance, but its weights or settings differ")
}

func TestMergedRoundingIsThatOfOneRun(t *testing.T) {
	t.Parallel()
	a := fixture(t, "quantised/qwen3_moe")
	b := converted(t, "quantised/qwen3_moe", moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{Quantize: "int4"}})
	o := verify.Options{Quantized: true, Checks: []verify.Check{verify.CheckTensors}}
	reports, merged := byShares(t, a, b, o, 3)
	want, got := run(t, a, b, o).Rounding, merged.Rounding
	if got.Tensors != want.Tensors || got.Worst != want.Worst || math.Abs(float64(got.Error/want.Error)-1) > 1e-9 {
		t.Errorf("got %+v, want %+v", got, want)
	}
	wantText(t, must.Get(verify.Merge(reports[2], reports[0])), true, "OK: in shares 0 2 of 3")
	_, err := verify.Merge(reports[1], reports[1])
	must.Fail(t, err, "do not belong together")
}
