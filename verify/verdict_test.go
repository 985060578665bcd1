package verify_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/verify"
)

// wantVerdict requires a phrase of the verdict in every form of the report, and that none says "equivalent".
func wantVerdict(t *testing.T, report *verify.Report, phrase string) {
	t.Helper()
	var page, junit strings.Builder
	data, err := json.Marshal(report)
	must.OK(t, errors.Join(err, report.WriteHTML(&page), report.WriteJUnit(&junit)))
	for _, form := range []string{report.Verdict, text(t, report), string(data), html.UnescapeString(page.String()), junit.String()} {
		if !strings.Contains(form, phrase) || strings.Contains(form, "equivalent") {
			t.Fatalf("want %q and no claim of equivalence, got:\n%s", phrase, form)
		}
	}
}

func dynamicRope(context int) keys {
	return keys{"rope_parameters": keys{"rope_type": "dynamic", "factor": 2, "rope_theta": 100}, "max_position_embeddings": context}
}

func TestVerdictSaysWhatWasNotShown(t *testing.T) {
	sound, bloom := fixture(t, "hf/qwen3_moe"), fixture(t, "hf/bloom")
	for _, c := range []struct {
		a      *verify.Subject
		checks []verify.Check
		want   string
	}{
		{reconfigured(t, "hf/qwen3_moe", dynamicRope(64)), nil, "not shown: that the logits agree"},
		{reconfigured(t, "hf/qwen3_moe", keys{"is_causal": false}), nil, "not shown: that the logits agree"},
		{bloom, nil, "OK: the tensors are equal; not shown: that the MoE blocks and the logits agree"},
		{sound, []verify.Check{verify.CheckMoE}, "not shown: that the tensors and the logits agree"},
		{sound, forwardChecks, "OK: the MoE blocks and the logits agree"},
	} {
		report := run(t, c.a, c.a, verify.Options{Checks: c.checks})
		wantOK(t, report)
		wantVerdict(t, report, c.want)
	}
	wantVerdict(t, run(t, bloom, nil, verify.Options{}), "not shown: that the MoE blocks and the logits are sound")
}

func TestSettingsFailWithoutAForwardPass(t *testing.T) {
	const qwen, unknown = "hf/qwen3_moe", "hf/bloom"
	longRope := func(factor float64) keys {
		return keys{"rope_parameters": keys{"rope_type": "longrope", "rope_theta": 100, "factor": 2, "long_factor": []float64{1, 1, 1, factor}}}
	}
	for _, c := range []struct {
		name string
		a, b keys
		want string
	}{
		{qwen, nil, dynamicRope(64), "Rope.Theta is 100, not 10000"},
		{qwen, dynamicRope(64), dynamicRope(32), "is 32, not 64"},
		{qwen, longRope(2), longRope(3), "long_factor"},
		{qwen, nil, keys{"is_causal": false}, "Bidirectional is true"},
		{qwen, keys{"model_type": "ours"}, keys{"model_type": "ours", "num_experts_per_tok": 2}, "num_experts_per_tok is 2, not 3"},
		{qwen, nil, keys{"model_type": "ours"}, `model_type is "ours"`},
		{unknown, nil, keys{"is_causal": false}, "is_causal is false"},
		{unknown, nil, keys{"rope_scaling": keys{"type": "linear", "factor": 2}}, "rope_type"},
		{unknown, keys{"sliding_window": nil}, keys{"sliding_window": 8}, "sliding_window is 8"},
	} {
		a, b := reconfigured(t, c.name, c.a), reconfigured(t, c.name, c.b)
		wantText(t, run(t, a, b, verify.Options{}), false, c.want, "logits   skipped", "config   failed")
		wantText(t, run(t, a, b, diff), true, "warning: config differs", c.want)
	}

	// What a checkpoint does record is compared, though it lacks the RoPE settings.
	noRope := fixture(t, "mindspeed/qwen3_moe-tp1")
	window := keys{"use_sliding_window": true, "sliding_window": 8}
	wantText(t, run(t, noRope, reconfigured(t, qwen, window), verify.Options{}), false, "Window is 8", "logits   skipped")

	resaved := keys{"transformers_version": "4.1", "torch_dtype": "float32", "eos_token_id": 7, "rope_theta": 100, "mlp_bias": false}
	report := run(t, reconfigured(t, unknown, keys{"rope_parameters": keys{"rope_type": "default", "rope_theta": 100.0}}), reconfigured(t, unknown, resaved), verify.Options{})
	if wantText(t, report, true, "only one config states", "mlp_bias is false, not unset\n"); len(report.Warnings) != 1 {
		t.Errorf("warnings: %q", report.Warnings)
	}
}

func TestNaNInTheSourceIsNoDifference(t *testing.T) {
	for param, statuses := range map[string]string{
		"layer 0 expert 3 up": "[passed failed stopped]",
		"layer 1 value":       "[passed stopped failed]",
		"model head":          "[passed passed failed]",
	} {
		src := fixtures.Copy(t, "hf/qwen3_moe")
		view := overwrite(t, open(t, src, "").Model.Values[param], func(v []float32) { v[5] = float32(math.NaN()) })
		o := to("megatron", layouts.Grid{TP: 2})
		o.Verify, o.NoSync = true, true
		summary, err := moeckpt.Convert(t.Context(), src, filepath.Join(t.TempDir(), "out"), o)
		if must.Fail(t, err, view.File.Name()+": "+view.Name); !errors.Is(err, moeckpt.ErrDifferent) || strings.Contains(err.Error(), "differs") {
			t.Errorf("%s: got %v", param, err)
		}
		report := summary.Verification
		wantVerdict(t, report, "FAILED: NaN or infinity in "+src+", on ")
		var got []verify.Status
		for _, result := range report.Checks {
			got = append(got, result.Status)
		}
		if fmt.Sprint(got) != statuses || slices.Contains(got, verify.Stopped) != strings.Contains(report.Verdict, "not shown") {
			t.Errorf("%s: want %s, got:\n%s", param, statuses, text(t, report))
		}
	}
}
