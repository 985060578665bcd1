package verify_test

import (
	"math"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

const trained = "trained/qwen3_moe-torch_dist-ep2"

// withPadding changes the padding rows of a subject's head.
func withPadding(s *verify.Subject, change func([]float32)) *verify.Subject {
	changed := *s
	changed.Name, changed.Ranks = "changed", tampered{Ranks: s.Ranks, outer: func(o *verify.Outer) {
		o.Head = []verify.Weight{rewritten(verify.Join(0, o.Head...), func(v []float32) { change(v[s.Model.Spec.Vocab*s.Model.Spec.Hidden:]) })}
	}}
	return &changed
}

func TestPaddingThatTakesProbabilityDrawsAWarning(t *testing.T) {
	export := toHF
	export.Config = fixtures.Path(t, "trained/qwen3_moe-start")
	exported := convert(t, fixtures.Path(t, trained), export)
	imported := func(padding string) *verify.Subject {
		o := to("megatron", layouts.Grid{TP: 2})
		o.Dialect.VocabPadding = padding
		return open(t, convert(t, exported, o), "")
	}
	twin, zero, mean := open(t, exported, ""), imported("zero"), imported("mean")
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		measure := func(a, b *verify.Subject, warns bool) verify.Padding {
			t.Helper()
			report := run(t, a, b, verify.Options{Device: on(device), Tokens: 64})
			wantText(t, report, true, "probability on the ")
			if got := text(t, report); strings.Contains(got, "--vocab-padding mean") != warns || b != nil && !strings.Contains(got, "OK: equivalent") {
				t.Errorf("want a warning: %v; got:\n%s", warns, got)
			}
			return report.Forward.Padding[0]
		}
		own, zeros, means := measure(fixture(t, trained), nil, false), measure(twin, zero, true), measure(mean, twin, false)
		if own.Rows != 127 || zeros.Rows != 255 || !(own.Probability < 0.01 && zeros.Probability > 0.1) || math.Abs(float64(means.Probability/zeros.WithMeanRows)-1) > 0.01 {
			t.Errorf("trained %+v, zeros %+v, means %+v", own, zeros, means)
		}
		measure(withPadding(fixture(t, trained), scaled(0)), nil, true)
		measure(withPadding(fixture(t, trained), scaled(float32(math.NaN()))), nil, true)
		// An untrained model gives any row about a token's share: here 53 rows of 256. Only zeros draw a warning.
		measure(withPadding(fixture(t, "megatron/qwen3_moe-torch-tp1"), func(v []float32) { v[0] = 0.01 }), nil, false)
		if random := measure(converted(t, "hf/qwen3_moe", to("megatron", layouts.Grid{})), nil, true); !(random.Probability > 0.1 && random.Probability < 0.21) {
			t.Errorf("random weights: %+v", random)
		}
	})
}

func TestPaddingThatDiffersIsNotCalledEquivalent(t *testing.T) {
	a := fixture(t, trained)
	zeroed := withPadding(a, scaled(0))
	for _, o := range []verify.Options{{}, diff} {
		report := run(t, a, zeroed, o)
		wantText(t, report, true, "warning: the padding rows of the head differ")
		wantVerdict(t, report, "the padding rows differ")
	}
	wantText(t, run(t, a, converted(t, trained, to("megatron", layouts.Grid{TP: 2})), verify.Options{}), true, "OK: equivalent")
}

func TestAConversionMustKeepTrainedPadding(t *testing.T) {
	source := fixture(t, trained)
	source.Edited = source.Model
	zeroed := withPadding(source, scaled(0))
	wantText(t, run(t, source, zeroed, verify.Options{}), false, "model head padding: ", "padding rows were not kept")
	wantText(t, run(t, zeroed, source, verify.Options{}), true, "OK: equivalent")

	o := to("megatron", layouts.Grid{TP: 2})
	o.DType, o.Verify = tensor.F16, true
	convert(t, fixtures.Path(t, trained), o)
}

func TestPaddingOfMasterWeightsIsHeldToTheMasters(t *testing.T) {
	for _, dtype := range []tensor.DType{0, tensor.F16} {
		o := to("megatron", layouts.Grid{TP: 2})
		o.MasterWeights, o.DType, o.Verify = true, dtype, true
		convert(t, fixtures.Path(t, trained), o)
	}
}
