package verify_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// storedViews lists codes, scales, replicas and padding rows too.
func storedViews(s *verify.Subject) (views []tensor.View) {
	var values []shard.Value
	for _, name := range slices.Sorted(maps.Keys(s.Model.Values)) {
		values = append(values, s.Model.Values[name])
	}
	for _, role := range slices.Sorted(maps.Keys(s.Model.Padding)) {
		values = append(values, s.Model.Padding[role])
	}
	for _, value := range values {
		views = append(views, shard.Views(value)...)
		for _, replica := range shard.Replicas(value) {
			views = append(views, replica.Copy)
		}
	}
	return views
}

// someElement returns the offset of a view's first element, of its last, or of any.
func someElement(view tensor.View, random *rand.Rand) int64 {
	index, kind := 0, random.IntN(3)
	for axis, size := range view.Shape {
		index += [...]int{0, size - 1, random.IntN(size)}[kind] * view.Strides[axis]
	}
	return view.Offset + int64(index*view.DType.Size())
}

// flipOnReading has every read of a byte of a file find some bits flipped, until undo is called.
func flipOnReading(in tensor.File, offset int64, bits byte) (undo func()) {
	file := in.(*store.File)
	before := file.Observe
	file.Observe = func(runs store.Runs) {
		if before != nil {
			before(runs)
		}
		if from := offset - runs.Offset; from >= 0 && from/runs.Pitch < runs.Count() && from%runs.Pitch < runs.Length {
			runs.Data[from/runs.Pitch*runs.Length+from%runs.Pitch] ^= bits
		}
	}
	return func() { file.Observe = before }
}

func tensorFindings(r *verify.Report) []verify.Finding {
	return slices.DeleteFunc(slices.Clone(r.Findings), func(f verify.Finding) bool { return f.Check != verify.CheckTensors })
}

// A device clears most comparisons of a full run, while the host makes all those of the tensors check alone.
func TestAFullRunFindsWhatTheHostAloneDoes(t *testing.T) {
	legacy := to("megatron", layouts.Grid{TP: 2, EP: 2})
	legacy.Dialect.Experts = "legacy-grouped"
	decoded := moeckpt.ConvertOptions{To: "hf-fused", Edits: moeckpt.Edits{DType: tensor.BF16}}
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		random := rand.New(rand.NewPCG(1, 2))
		for _, test := range []struct {
			from string
			to   moeckpt.ConvertOptions
		}{
			{"hf/qwen3_moe-tied-yarn", legacy},
			{"hf/llama4_text", to("megatron", layouts.Grid{TP: 2, EP: 2, ETP: 1})},
			{"hf/gpt_oss-mxfp4", decoded},
			{"hf/deepseek_v3-fp8", decoded},
			{"quantised/qwen3_moe-ct-int4-asymmetric", decoded},
			{"quantised/qwen3_moe", moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{Quantize: "nvfp4"}}},
		} {
			a, b := fixture(t, test.from), open(t, convert(t, fixtures.Path(t, test.from), test.to), "")
			views := slices.Concat(storedViews(a), storedViews(b))
			views = slices.DeleteFunc(views, func(v tensor.View) bool { return v.DType == tensor.I64 }) // A wrong shape ends the run.
			for _, limit := range []int64{0, 1 << (13 + random.IntN(4))} {
				var undo []func()
				for range 12 {
					view := views[random.IntN(len(views))]
					undo = append(undo, flipOnReading(view.File, someElement(view, random), 1<<random.IntN(3)))
				}
				o := verify.WithWeightLimit(verify.Options{Device: on(device), Tokens: 2, Quantized: test.to.Quantize != ""}, limit)
				got := tensorFindings(run(t, a, b, o))
				o.Checks = []verify.Check{verify.CheckTensors}
				want := run(t, a, b, o).Findings
				if diff := cmp.Diff(want, got); diff != "" || len(want) == 0 {
					t.Errorf("%s under a limit of %d, with %d findings: %s", test.from, limit, len(want), diff)
				}
				for _, undo := range slices.Backward(undo) {
					undo()
				}
			}
		}
	})
}
