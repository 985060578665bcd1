package verify_test

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// fault is a mistake planted in one layer (always layer 1) of a correct conversion, or outside the
// layers, or in its settings.
type fault struct {
	name, model string
	plant       func(*verify.Layer)
	outer       func(*verify.Outer)
	settings    func(*model.Spec)
	// The first finding must have this place, a cause that begins so, and a file whose path has this in it.
	place, cause, file string
}

// reshaped reads w's elements in the order of its transpose, as a reshape in place of a transpose does.
func reshaped(w verify.Weight) verify.Weight {
	block, _ := shard.Load(w.Transpose(), tensor.F32)
	return rewritten(w, func(values []float32) { copy(values, kernels.Floats(block)) })
}

var expertFaults = []fault{
	{name: "two gate rows swapped", place: "layer 1 moe expert 5, first GEMM", cause: "rows of the gate projection are out of order: 14 15", file: "mp_rank_01_001",
		plant: func(l *verify.Layer) { e := shares(l, 5)[1]; e.Gate = swapped(e.Gate, 0, 2) }},
	{name: "two down columns swapped", place: "layer 1 moe expert 2, second GEMM", cause: "columns of the down projection are out of order", file: "mp_rank_01_000",
		plant: func(l *verify.Layer) { e := shares(l, 2)[1]; e.Down = swapped(e.Down, 1, 0) }},
	{name: "one weight zeroed", place: "layer 1 moe expert 7, first GEMM", cause: "the up projection differs in 1 of 24 rows: 1",
		plant: func(l *verify.Layer) { e := shares(l, 7)[0]; e.Up = rewritten(e.Up, func(v []float32) { v[40] = 0 }) }},
	{name: "gate and up swapped", place: "layer 1 moe expert 3, first GEMM", cause: "gate and up swapped", file: "mp_rank_00_000",
		plant: func(l *verify.Layer) {
			for _, e := range shares(l, 3) {
				e.Gate, e.Up = e.Up, e.Gate
			}
		}},
	{name: "gate and up split over ranks as one matrix", place: "layer 1 moe expert 0, first GEMM", cause: "gate and up rows mixed",
		plant: func(l *verify.Layer) { e := shares(l, 0); e[0].Up, e[1].Gate = e[1].Gate, e[0].Up }},
	{name: "gate and up read as interleaved", place: "layer 1 moe expert 1, first GEMM", cause: "gate and up rows mixed",
		plant: func(l *verify.Layer) {
			e := shares(l, 1)[0]
			fused := verify.Join(0, e.Gate, e.Up)
			e.Gate, e.Up = fused.Step(0, 0, 2), fused.Step(0, 1, 2)
		}},
	{name: "two experts swapped", place: "layer 1 moe expert 1, first GEMM", cause: "experts permuted (B's <- A's): 1<-6 6<-1",
		plant: func(l *verify.Layer) {
			for i, e := range shares(l, 1) {
				other := shares(l, 6)[i]
				*e, *other = *other, *e
			}
		}},
	{name: "expert ranks swapped", place: "layer 1 moe expert 0, first GEMM", cause: "experts permuted (B's <- A's): 0..3<-4..7 4..7<-0..3",
		plant: func(l *verify.Layer) {
			for i := range l.MoE.Ranks {
				l.MoE.Ranks[i].First = 4 - l.MoE.Ranks[i].First
			}
		}},
	{name: "down reshaped instead of transposed", place: "layer 1 moe expert 4, second GEMM", cause: "transposed",
		plant: func(l *verify.Layer) { e := shares(l, 4)[0]; e.Down = reshaped(e.Down) }},
	{name: "a tensor rank left out of the sum", place: "layer 1 moe expert 4, first GEMM", cause: "the ranks' shares of the gate projection add up to 12 by 32",
		plant: func(l *verify.Layer) { l.MoE.Ranks = l.MoE.Ranks[:3] }},
	{name: "NaN in an expert", place: "layer 1 moe expert 6, second GEMM", cause: "the down projection holds NaN",
		plant: func(l *verify.Layer) {
			e := shares(l, 6)[0]
			e.Down = rewritten(e.Down, func(v []float32) { v[3] = float32(math.NaN()) })
		}},
	{name: "expert biases swapped", model: "gpt_oss", place: "layer 1 moe expert 2, first GEMM", cause: "gate and up rows mixed",
		plant: func(l *verify.Layer) { e := shares(l, 2)[0]; e.GateBias, e.UpBias = e.UpBias, e.GateBias }},
	{name: "another activation limit", model: "gpt_oss", place: "layer 1 moe expert 0, activation", cause: "config differs",
		settings: func(s *model.Spec) { s.Layers[1].MoE.Activation.Limit = 0.1 }},
	{name: "zero experts left out", model: "longcat_flash", place: "layer 1 moe expert 8, combine",
		plant: func(l *verify.Layer) {
			for i := range l.MoE.Ranks {
				l.MoE.Ranks[i].Zeros = 0
			}
		}},
	{name: "shared expert skipped", model: "deepseek_v3", place: "layer 1 shared expert, first GEMM", cause: "no rank computes with the gate",
		plant: func(l *verify.Layer) { l.MoE.Shared = nil }},
	{name: "shared expert's gate negated", model: "qwen2_moe", place: "layer 1 shared expert, combine", cause: "the shared scale differs",
		plant: func(l *verify.Layer) {
			l.MoE.SharedScale = rewritten(l.MoE.SharedScale, func(v []float32) { v[0] = -v[0] })
		}},
}

var routerFaults = []fault{
	{name: "router rows swapped", place: "layer 1 moe, router", cause: "rows of the router are out of order: 2 3", file: "mp_rank_00_000",
		plant: func(l *verify.Layer) { l.MoE.Router = swapped(l.MoE.Router, 0, 2) }},
	{name: "selection bias rounded to bf16", model: "deepseek_v3", place: "layer 1 moe, router", cause: "rounded router bias",
		plant: func(l *verify.Layer) {
			l.MoE.SelectionBias = verify.FromValue(shard.Cast(l.MoE.SelectionBias, tensor.BF16))
		}},
	{name: "router bias lost", model: "gpt_oss", place: "layer 1 moe, router", cause: "no rank computes with the router bias",
		plant: func(l *verify.Layer) { l.MoE.RouterBias = verify.Weight{} }},
	{name: "group limit lost", model: "deepseek_v3", place: "layer 1 moe, router", cause: "config differs",
		settings: func(s *model.Spec) { s.Layers[1].MoE.Router.Groups, s.Layers[1].MoE.Router.TopGroups = 0, 0 }},
	{name: "weights not renormalised", place: "layer 1 moe, combine", cause: "config differs",
		settings: func(s *model.Spec) { s.Layers[1].MoE.Router.Renormalise = false }},
}

var otherFaults = []fault{
	{name: "one rank's QKV de-interleaved", place: "layer 1 attention", cause: "QKV order", file: "mp_rank_01_",
		plant: func(l *verify.Layer) {
			a := &l.Sublayers[0].Attention[1]
			q, k, v := a.Query, a.Key, a.Value
			stored := verify.Join(0, q.Chunk(0, 0, 2), k.Chunk(0, 0, 2), v.Chunk(0, 0, 2), q.Chunk(0, 1, 2), k.Chunk(0, 1, 2), v.Chunk(0, 1, 2))
			a.Query, a.Key, a.Value = stored.Chunk(0, 0, 2), stored.Chunk(0, 2, 4), stored.Chunk(0, 3, 4)
		}},
	{name: "square output projection transposed", place: "layer 1 attention", cause: "transposed", file: "mp_rank_00_",
		plant: func(l *verify.Layer) { a := &l.Sublayers[0].Attention[0]; a.Output = a.Output.Transpose() }},
	{name: "RoPE run on adjacent channels", place: "layer 1 attention", cause: "rows of the query are out of order",
		plant: func(l *verify.Layer) { l.Sublayers[0].Pairing = verify.PairAdjacent }},
	{name: "query and key norms swapped on one rank", place: "layer 1 attention", cause: "replicas disagree", file: "mp_rank_01_",
		plant: func(l *verify.Layer) {
			a := &l.Sublayers[0].Attention[1]
			a.QueryNorm, a.KeyNorm = a.KeyNorm, a.QueryNorm
		}},
	{name: "output bias added on every rank", model: "gpt_oss", place: "layer 1 attention", cause: "the ranks' shares of the attention output bias",
		plant: func(l *verify.Layer) { a := l.Sublayers[0].Attention; a[1].OutputBias = a[0].OutputBias }},
	{name: "sinks of the wrong rank", model: "gpt_oss", place: "layer 1 attention", cause: "rows of the sinks are out of order",
		plant: func(l *verify.Layer) { a := l.Sublayers[0].Attention; a[0].Sinks, a[1].Sinks = a[1].Sinks, a[0].Sinks }},
	{name: "latent rows swapped in the second sublayer", model: "longcat_flash", place: "layer 1 attention 2", cause: "rows of the kv up are out of order",
		plant: func(l *verify.Layer) { a := &l.Sublayers[1].Attention[0]; a.KVUp = swapped(a.KVUp, 0, 7) }},
	{name: "dense gate and up swapped", model: "longcat_flash", place: "layer 1 dense mlp, first GEMM", cause: "gate and up",
		plant: func(l *verify.Layer) { d := &l.Sublayers[0].Dense[0]; d.Gate, d.Up = d.Up, d.Gate }},
	{name: "the wrong norm before the MLP", place: "layer 1 mlp norm", cause: "the mlp norm differs", file: "mp_rank_00_000",
		plant: func(l *verify.Layer) { l.Sublayers[0].MLPNorm = l.Sublayers[0].Attention[0].Norm }},
	{name: "rope_theta lost", place: "layer 1 attention", cause: "config differs",
		settings: func(s *model.Spec) { s.Layers[1].Attention.Rope.Theta *= 100 }},
	{name: "norm epsilon lost", place: "config", cause: "config differs",
		settings: func(s *model.Spec) { s.NormEps = 1e-5 }},
	{name: "a window longer than the input", place: "config", cause: "config differs",
		settings: func(s *model.Spec) { s.Layers[1].Attention.Window = 4096 }},
	{name: "vocabulary shards in the wrong order", place: "embedding", cause: "the embedding differs", file: "mp_rank_01_",
		outer: func(o *verify.Outer) { o.Embedding = []verify.Weight{o.Embedding[1], o.Embedding[0]} }},
	{name: "two rows of the head swapped", place: "head", cause: "rows of the head are out of order: 130 131", file: "mp_rank_01_",
		outer: func(o *verify.Outer) { o.Head = []verify.Weight{o.Head[0], swapped(o.Head[1], 0, 2)} }},
}

func TestForwardChecksLocatePlantedFaults(t *testing.T) {
	grid := layouts.Grid{TP: 2, EP: 2}
	correct := map[string]*verify.Subject{
		"qwen3_moe":     converted(t, "hf/qwen3_moe", to("megatron", grid)),
		"qwen2_moe":     converted(t, "hf/qwen2_moe", to("megatron", grid)),
		"deepseek_v3":   converted(t, "hf/deepseek_v3", to("megatron", grid)),
		"gpt_oss":       converted(t, "hf/gpt_oss", to("megatron", layouts.Grid{TP: 2, EP: 2, ETP: 1})),
		"longcat_flash": converted(t, "hf/longcat_flash", to("mindspeed", grid)),
	}
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		for _, f := range slices.Concat(expertFaults, routerFaults, otherFaults) {
			t.Run(f.name, func(t *testing.T) {
				family := cmp.Or(f.model, "qwen3_moe")
				report := run(t, fixture(t, "hf/"+family), f.in(correct[family]), verify.Options{Checks: forwardChecks, Device: on(device)})
				if report.OK() {
					t.Fatal("not caught")
				}
				first := report.Findings[0]
				if first.Place() != f.place || !strings.HasPrefix(first.Cause, f.cause) || !strings.Contains(first.File, f.file) {
					t.Errorf("want %q, %q, in %q; got:\n%s", f.place, f.cause, f.file, text(t, report))
				}
				if n := strings.Count(text(t, report), "experts permuted"); n > 1 {
					t.Errorf("one permutation is reported %d times", n)
				}
				for _, finding := range report.Findings {
					if finding.Layer != nil && *finding.Layer != 1 {
						t.Errorf("the fault spread to %s", finding.Place())
					}
				}
			})
		}
	})
}

func (f fault) in(correct *verify.Subject) *verify.Subject {
	m := *correct.Model
	if m.Spec = m.Spec.Clone(); f.settings != nil {
		f.settings(m.Spec)
	}
	return &verify.Subject{Name: "faulty", Model: &m, Ranks: tampered{correct.Ranks, 1, f.plant, f.outer}}
}

// One token chooses three of the eight experts, so five are cold.
func TestEveryExpertIsCovered(t *testing.T) {
	a := fixture(t, "hf/qwen3_moe")
	for expert := range 8 {
		b := withLayer(a, 3, func(l *verify.Layer) { e := shares(l, expert)[0]; e.Gate = swapped(e.Gate, 0, 0) })
		report := run(t, a, b, verify.Options{Checks: []verify.Check{verify.CheckMoE}, Tokens: 1})
		if f := report.Findings; len(f) != 1 || *f[0].Layer != 3 || *f[0].Expert != expert {
			t.Errorf("expert %d:\n%s", expert, text(t, report))
		}
	}
}

func TestNotFiniteFailsOnEitherSide(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		sound := fixture(t, "hf/mixtral")
		for _, bad := range []float64{math.NaN(), math.Inf(1)} {
			spoil := func(w *verify.Weight) { *w = rewritten(*w, func(v []float32) { v[0] = float32(bad) }) }
			for place, plant := range map[string]func(*verify.Layer){
				"layer 2 moe expert 3, first GEMM": func(l *verify.Layer) { spoil(&shares(l, 3)[0].Up) },
				"layer 2 moe, router":              func(l *verify.Layer) { spoil(&l.MoE.Router) },
				"layer 2 attention":                func(l *verify.Layer) { spoil(&l.Sublayers[0].Attention[0].Value) },
			} {
				spoilt := withLayer(sound, 2, plant)
				spoilt.Name = "spoilt"
				for _, pair := range [][2]*verify.Subject{{spoilt, nil}, {spoilt, spoilt}, {spoilt, sound}, {sound, spoilt}} {
					wantText(t, run(t, pair[0], pair[1], verify.Options{Device: on(device)}), false, place+": NaN or infinity in spoilt")
				}
			}
		}
	})
}

func TestIdenticalExpertsDrawAWarning(t *testing.T) {
	sound := fixture(t, "hf/mixtral")
	twins := withLayer(sound, 1, func(l *verify.Layer) {
		*shares(l, 3)[0] = *shares(l, 0)[0]
		shares(l, 2)[0].Up = shares(l, 0)[0].Up
	})
	wantText(t, run(t, twins, nil, verify.Options{}), true, "layer 1 has byte-identical experts: 3=0\n")
	if report := run(t, sound, nil, verify.Options{}); len(report.Warnings) > 0 {
		t.Errorf("warnings of distinct experts: %q", report.Warnings)
	}
}

func TestRanksThatDoNotFitAreErrors(t *testing.T) {
	a := fixture(t, "hf/qwen3_moe")
	for want, plant := range map[string]func(*verify.Layer){
		"shape [32 24], want [24 32]": func(l *verify.Layer) { e := shares(l, 2)[0]; e.Gate = e.Gate.Transpose() },
		"no tensor holds the router":  func(l *verify.Layer) { l.MoE.Router = verify.Weight{} },
		"does not divide into 5":      func(l *verify.Layer) { l.MoE.Router = l.MoE.Router.Chunk(0, 0, 5) },
		"experts 1 to 8 of 8":         func(l *verify.Layer) { l.MoE.Ranks[0].First = 1 },
		"the model has 0, after 8":    func(l *verify.Layer) { l.MoE.Ranks[0].Zeros = 2 },
		"no rank holds the att":       func(l *verify.Layer) { l.Sublayers = nil },
		"no rank holds the attention": func(l *verify.Layer) { l.Sublayers[0].Attention = nil },
		"no tensor holds the key":     func(l *verify.Layer) { l.Sublayers[0].Attention[0].Key = verify.Weight{} },
		"7 query heads for 4":         func(l *verify.Layer) { a := &l.Sublayers[0].Attention[0]; a.Query = a.Query.Narrow(0, 0, 56) },
	} {
		for _, layer := range []int{0, 2} {
			_, err := verify.Run(t.Context(), a, withLayer(a, layer, plant), verify.Options{Tokens: 4})
			must.Fail(t, err, want)
		}
	}
}
