package verify_test

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

var diff = verify.Options{Checks: []verify.Check{verify.CheckTensors}}

var conversions = flag.Uint64("conversions", 60, "how many random conversions TestNoFalseAlarm verifies")

func TestNoFalseAlarm(t *testing.T) {
	families := []string{
		"hf/mixtral", "hf/qwen2_moe", "hf/qwen3_moe", "hf/qwen3_moe-tied-yarn", "hf/deepseek_v3", "hf/deepseek_v3-yarn-noqrank",
		"hf/glm4_moe", "hf/olmoe", "hf/gpt_oss", "hf/llama4_text", "hf/longcat_flash", "nanotron/llamoe-logical",
	}
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		for seed := range *conversions {
			family := families[seed%uint64(len(families))]
			t.Run(fmt.Sprint(seed, " ", family), func(t *testing.T) {
				src := synth(t, filepath.Join(fixtures.Path(t, family), "config.json"), 2, seed)
				random := rand.New(rand.NewPCG(seed, 0))
				dst, err := tryConvert(t, src, randomTarget(random))
				for tries := 0; err != nil && tries < 500; tries++ { // Many grids do not fit.
					dst, err = tryConvert(t, src, randomTarget(random))
				}
				must.OK(t, err)
				wantOK(t, run(t, open(t, src, ""), open(t, dst, ""), verify.Options{Device: on(device), Seed: seed}))
				if seed < *conversions/4 {
					wantOK(t, run(t, open(t, src, ""), open(t, dst, ""), verify.WithAnyDriftJudged(verify.Options{Device: on(device), Tokens: 4})))
				}
			})
		}
	})
}

func randomTarget(random *rand.Rand) moeckpt.ConvertOptions {
	size := func(most int) int { return 1 << random.IntN(most) }
	switch n := random.IntN(12); {
	case n == 0:
		return to("megatron-dist", layouts.Grid{})
	case n < 3:
		return to("mindspeed", layouts.Grid{TP: size(3), PP: size(2), EP: size(3)})
	case n < 7:
		o := to("nanotron", layouts.Grid{TP: size(3), EP: size(2)})
		o.Dialect.RopeInterleaved = new(random.IntN(2) == 0)
		return o
	}
	o := to("megatron", layouts.Grid{TP: size(4), PP: size(2), EP: size(3), ETP: size(3)})
	o.Dialect.Experts = []string{"sequential", "te-grouped", "legacy-grouped"}[random.IntN(3)]
	return o
}

// The GPU multiplies in another precision, which only real sizes put to the test.
func TestGPUAgreesWithCPUAtRealSize(t *testing.T) {
	device := gpu(t)
	src, baseline := synth(t, "qwen3-30b-a3b", 1, 1), filepath.Join(t.TempDir(), "cpu.safetensors")
	dst, err := tryConvert(t, src, to("megatron", layouts.Grid{TP: 8, EP: 1}))
	must.OK(t, err)
	a := open(t, src, "")
	wantOK(t, run(t, a, nil, verify.Options{Tokens: 128, Dump: baseline}))
	report := run(t, a, open(t, dst, ""), verify.Options{Device: on(device), Expect: baseline})
	wantOK(t, report)
	t.Log("\n" + text(t, report))
}

// The weight is of ordinary size, and one of the 4.7 million in its expert.
func TestOneZeroedWeightIsLocatedAtRealSize(t *testing.T) {
	device, src := gpu(t), synth(t, "qwen3-30b-a3b", 1, 1)
	a, b := open(t, src, ""), open(t, convert(t, src, to("hf-fused", layouts.Grid{})), "")
	o := verify.Options{Device: on(device), Tokens: 256}
	wantOK(t, run(t, a, b, o))
	overwrite(t, b.Model.Values["layer 0 expert 77 down"], func(values []float32) {
		var squares float64
		for _, v := range values {
			squares += float64(v * v)
		}
		typical := math.Sqrt(squares / float64(len(values)))
		values[slices.IndexFunc(values, func(v float32) bool { return math.Abs(float64(v)/typical-1) < 0.01 })] = 0
	})
	report := run(t, a, b, o)
	wantText(t, report, false, "layer 0 expert 77 down: 1 of 1572864 elements differ", "layer 0 moe expert 77, second GEMM", "the down projection differs in 1 of 2048 rows")
	t.Log("\n" + text(t, report))
}

func withValues(s *verify.Subject, change func(shard.Values)) *verify.Subject {
	m := *s.Model
	m.Values = maps.Clone(m.Values)
	change(m.Values)
	return &verify.Subject{Name: "changed", Model: &m, Ranks: s.Ranks}
}

func TestTensorsCheck(t *testing.T) {
	const gate = "layer 2 expert 1 gate"
	a := fixture(t, "hf/qwen3_moe")
	original := verify.FromValue(a.Model.Values[gate])
	for want, change := range map[string]func(shard.Values){
		gate + ": 1 of 768 elements differ, one at [3 4]": func(v shard.Values) {
			v[gate] = rewritten(original, func(v []float32) { v[100] = math.Nextafter32(v[100], 1) })
		},
		gate + ": only in " + a.Name:              func(v shard.Values) { delete(v, gate) },
		"extra: only in changed":                  func(v shard.Values) { v["extra"] = original },
		gate + ": shape [32 24], want [24 32]":    func(v shard.Values) { v[gate] = original.Transpose() },
		gate + ": dtype I16, want BF16":           func(v shard.Values) { v[gate] = shard.Constant(tensor.NewBlock(tensor.I16, original.Shape())) },
		"model head: shape [24 32], want [203 32": func(v shard.Values) { v["model head"] = original },
	} {
		wantText(t, run(t, a, withValues(a, change), diff), false, want, "1 different")
	}
	wantOK(t, run(t, a, withValues(a, func(v shard.Values) { v[gate] = shard.Cast(v[gate], tensor.F32) }), diff))
	wantOK(t, run(t, fixture(t, "hf/deepseek_v3-fp8"), fixture(t, "hf/deepseek_v3-fp8-dequantised"), verify.Options{}))
	wantOK(t, run(t, fixture(t, "hf/gpt_oss-mxfp4-dequantised"), fixture(t, "hf/gpt_oss-mxfp4"), verify.Options{}))
}

func TestLargeTensorsAreComparedInParts(t *testing.T) {
	large := func(last byte) *verify.Subject {
		block := tensor.NewBlock(tensor.U8, tensor.Shape{67, 1 << 20})
		block.Data[len(block.Data)-1] = last
		return &verify.Subject{Model: &model.Model{Values: shard.Values{"large": shard.Constant(block)}}}
	}
	wantText(t, run(t, large(0), large(1), diff), false, "1 of 70254592 elements differ, one at [66 1048575]")
}

func TestUnknownVocabularyComparesCommonRows(t *testing.T) {
	report := run(t, fixture(t, "hf/qwen2_moe"), fixture(t, "nanotron/qwen2moe-tp2-pp1-ep1"), verify.Options{})
	wantText(t, report, true, "the 203 common rows", "logits   passed")
}

func TestReplicasAreRead(t *testing.T) {
	dir := fixtures.Copy(t, "megatron/qwen3_moe-torch-tp2-ep2-etp2")
	replica := shard.Replicas(open(t, dir, "").Model.Values["layer 3 router"])[2].Copy
	data, err := os.ReadFile(replica.File.Name())
	must.OK(t, err)
	data[replica.Offset] ^= 1
	must.OK(t, os.WriteFile(replica.File.Name(), data, 0o644))

	spoilt := open(t, dir, "")
	for _, pair := range [][2]*verify.Subject{{spoilt, nil}, {spoilt, fixture(t, "hf/qwen3_moe")}, {fixture(t, "hf/qwen3_moe"), spoilt}} {
		wantText(t, run(t, pair[0], pair[1], diff), false, "layer 3 router: 1 of 256", replica.String(), "replicas disagree")
	}
}

func TestSettingsWarnInDiffAndFailInVerify(t *testing.T) {
	a := fixture(t, "hf/qwen3_moe")
	b := fault{settings: func(s *model.Spec) { s.Layers[3].Attention.Rope.Theta, s.MaxPositions = 5, 7 }}.in(a)
	const difference = "Layers[3].Attention.Rope.Theta is 5, not 10000 (rope_theta)"
	wantText(t, run(t, a, b, diff), true, "warning: config differs: in faulty, "+difference, "the context length is 64")
	wantText(t, run(t, a, b, verify.Options{}), false, "config: in faulty, "+difference, "moe      passed")
	wantText(t, run(t, a, fixture(t, "hf/longcat_flash"), verify.Options{Checks: forwardChecks}), false, "differ too much")
}

func TestChecksThatCannotRun(t *testing.T) {
	twin, unknown := fixture(t, "hf/qwen3_moe"), fixture(t, "mindspeed/qwen3_moe-tp1")
	wantText(t, run(t, twin, unknown, verify.Options{}), true, "moe      passed", "logits   skipped", "rope_theta", "--config")
	bloom := fixture(t, "hf/bloom")
	wantText(t, run(t, bloom, bloom, verify.Options{}), true, "moe      skipped", "known families: ")
	wantText(t, run(t, fixture(t, "hf/deepseek_v3-mtp"), nil, verify.Options{}), true, "through 3 layers")
	wantText(t, run(t, fixture(t, "hf/llama4-multimodal"), nil, verify.Options{}), true, "not exercised by a forward pass: multi_modal")

	for _, c := range []struct {
		subject *verify.Subject
		options verify.Options
		want    string
	}{
		{unknown, verify.Options{Checks: forwardChecks}, "--config"},
		{bloom, verify.Options{Checks: forwardChecks}, "architecture is unknown"},
		{bloom, verify.Options{Expect: recordingOf(t, "hf/bloom")}, "need a forward pass"},
		{twin, verify.Options{Checks: diff.Checks, Dump: "unused"}, "need a forward pass"},
		{twin, verify.Options{Checks: []verify.Check{"cosine"}}, "valid: tensors moe logits"},
		{twin, verify.Options{Dump: "absent/baseline"}, "--dump absent/baseline"},
		{twin, verify.Options{Tokens: -1}, "--tokens -1"},
		{twin, verify.Options{Tolerance: math.NaN()}, "--tolerance NaN"},
	} {
		_, err := verify.Run(t.Context(), c.subject, nil, c.options)
		must.Fail(t, err, c.want)
	}
}

func TestZeroExpertInsertion(t *testing.T) {
	for family, count := range map[string]int{"mixtral": 4, "qwen3_moe": 4, "longcat_flash": 12} {
		before := fixture(t, "hf/"+family)
		for _, ep := range []int{1, 2, 4} {
			o := to("mindspeed", layouts.Grid{EP: ep})
			o.AddZeroExperts = count
			after := converted(t, "hf/"+family, o)
			wantText(t, run(t, before, after, verify.Options{}), true, "changed by inserting zero experts: layer 0 router", "; 0 of")
			wantOK(t, run(t, after, before, verify.Options{}))
			wantText(t, run(t, before, after, diff), false, "layer 0 router: shape")
		}
	}
}

func TestLiveZeroExpertsReroute(t *testing.T) {
	o := to("mindspeed", layouts.Grid{EP: 2})
	o.AddZeroExperts, o.ZeroBias, o.AllowLossy = 4, new(0.1), true
	before, after := fixture(t, "hf/qwen3_moe"), converted(t, "hf/qwen3_moe", o)
	report := run(t, before, after, verify.Options{})
	routing := report.Forward.Routing
	if routing.Rerouted == 0 || routing.Tokens != 4*24 {
		t.Fatalf("got %v", routing)
	}
	wantText(t, report, false, routing.String(), "layer 0 moe, router")

	before.Edited = after.Model
	allowed := verify.Options{AllowRerouting: true}
	wantText(t, run(t, before, after, allowed), true, routing.String())
	wantText(t, run(t, after, after, allowed), true, "OK: the conversion is lossy, but this input showed no difference")
	reweighted := fault{settings: func(s *model.Spec) { s.Layers[1].MoE.Router.Renormalise = false }}.in(before)
	wantText(t, run(t, fixture(t, "hf/qwen3_moe"), reweighted, allowed), true, "; 0 of 96 tokens rerouted", "OK: the function differs")
	faulty := withLayer(after, 1, func(l *verify.Layer) { e := shares(l, 3)[0]; e.Up = swapped(e.Up, 0, 0) })
	wantText(t, run(t, before, faulty, allowed), false, "layer 1 moe expert 3")
}

func TestLossyCasts(t *testing.T) {
	// Weights of F32 with all their digits in use, so that every cast rounds.
	a := fixture(t, "hf/deepseek_v3")
	for _, dtype := range []tensor.DType{tensor.F16, tensor.BF16} {
		rounded := func(dtype tensor.DType) *verify.Subject {
			return withLayer(a, 1, func(l *verify.Layer) {
				for expert := range 8 {
					e := shares(l, expert)[0]
					for _, w := range []*verify.Weight{&e.Gate, &e.Up, &e.Down} {
						*w = verify.FromValue(shard.Cast(rewritten(*w, func(v []float32) {
							for i := range v {
								v[i] *= 1.0123
							}
						}), dtype))
					}
				}
			})
		}
		wantText(t, run(t, rounded(tensor.F32), rounded(dtype), verify.Options{}), false, "layer 1 moe expert 0")
		wantOK(t, run(t, rounded(tensor.F32), rounded(dtype), verify.Options{Cast: dtype}))
	}

	o := to("hf", layouts.Grid{})
	o.DType = tensor.F8E4M3
	b := converted(t, "hf/deepseek_v3", o)
	var err error
	a.Edited, err = a.Model.Cast(o.DType)
	must.OK(t, err)
	wantText(t, run(t, a, b, verify.Options{Cast: o.DType}), true, "within a tolerance of 0.2")
	faulty := withLayer(b, 1, func(l *verify.Layer) { e := shares(l, 3)[0]; e.Gate, e.Up = e.Up, e.Gate })
	wantText(t, run(t, a, faulty, verify.Options{Cast: o.DType}), false, "layer 1 moe expert 3, first GEMM", "experts.3.up_proj.weight")
}

// Two experts with one router row always tie; a bias then decides between them.
func TestNearTiesAreCountedAndRealChangesFail(t *testing.T) {
	tied := func(bias float32) *verify.Subject {
		return withLayer(fixture(t, "hf/qwen3_moe"), 1, func(l *verify.Layer) {
			l.MoE.Router = rewritten(l.MoE.Router, func(v []float32) { copy(v[32:64], v) })
			l.MoE.SelectionBias = verify.FromValue(shard.Constant(kernels.FloatBlock([]float32{1: bias, 7: 0}, tensor.Shape{8})))
		})
	}
	report := run(t, tied(0), tied(5e-6), verify.Options{Tokens: 64})
	if wantOK(t, report); report.Forward.Routing.NearTies == 0 {
		t.Errorf("no near-tie:\n%s", text(t, report))
	}
	report = run(t, tied(0), tied(5e-5), verify.Options{Tokens: 64})
	if report.OK() || report.Forward.Routing.Rerouted == 0 {
		t.Errorf("no token rerouted:\n%s", text(t, report))
	}
}

type unreadable struct{ shard.Value }

var errDisk = errors.New("the disk failed")

func (unreadable) Read(tensor.Box, tensor.Block) error { return errDisk }

func TestFailuresAndCancellationStopThePass(t *testing.T) {
	a := fixture(t, "nanotron/llamoe-tp2-pp1-ep2")
	device := &metered{Device: cpu.New(0)}
	b := withLayer(a, 1, func(l *verify.Layer) { e := shares(l, 2)[0]; e.Down = verify.FromValue(unreadable{e.Down}) })
	if _, err := verify.Run(t.Context(), a, b, verify.WithWeightLimit(verify.Options{Device: on(device)}, 8<<10)); !errors.Is(err, errDisk) {
		t.Errorf("got %v, want %v", err, errDisk)
	}
	for _, check := range []verify.Check{verify.CheckTensors, verify.CheckLogits} {
		ctx, cancel := context.WithCancel(t.Context())
		_, err := verify.Run(ctx, a, a, verify.Options{Device: on(device), Progress: func(running verify.Check, _, _ int64) {
			if running == check {
				cancel()
			}
		}})
		if cancel(); !errors.Is(err, context.Canceled) {
			t.Errorf("cancelled in %s: got %v", check, err)
		}
	}
	device.wantEmpty(t)
}

func TestProgressReachesItsTotal(t *testing.T) {
	a, left := fixture(t, "hf/deepseek_v3"), map[verify.Check]int64{}
	run(t, a, a, verify.Options{Progress: func(check verify.Check, done, total int64) { left[check] = total - done }})
	if want := (map[verify.Check]int64{verify.CheckTensors: 0, verify.CheckLogits: 0}); !maps.Equal(left, want) {
		t.Errorf("got %v, want %v", left, want)
	}
}

func TestJSONSurvivesNaN(t *testing.T) {
	report := hostileReport(t)
	data, err := json.Marshal(report)
	must.OK(t, err)
	var back verify.Report
	must.OK(t, json.Unmarshal(data, &back))
	if !slices.ContainsFunc(back.Forward.Layers[1].Experts, func(m verify.Measure) bool { return math.IsNaN(float64(m)) }) || text(t, &back) != text(t, report) {
		t.Errorf("came back as:\n%s", text(t, &back))
	}
}
