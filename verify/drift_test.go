package verify_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/verify"
)

func TestDeepModelsMayDriftByRoundingAlone(t *testing.T) {
	const layers = 48
	src := synth(t, editedConfig(t, "hf/qwen3_moe", nil), layers, 1)
	must.OK(t, os.Remove(filepath.Join(src, "moeckpt.json")))
	values := open(t, src, "").Model.Values
	for i := range layers {
		overwrite(t, values[fmt.Sprintf("layer %d router", i)], scaled(20))
	}
	a, b := open(t, src, ""), open(t, convert(t, src, to("megatron", layouts.Grid{TP: 4, EP: 2})), "")
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		baseline := filepath.Join(t.TempDir(), "baseline.safetensors")
		o := verify.Options{Device: on(device), Tokens: 256, Dump: baseline}
		wantText(t, run(t, a, b, o), true, "warning: the logits drift by", "OK: equivalent block by block")

		// This fault is too small for its block, and no tensors check runs. It drifts like rounding.
		o.Dump, o.Checks, o.Tokens = "", forwardChecks, 64
		slight := withLayer(b, 0, func(l *verify.Layer) { s := &l.Sublayers[0]; s.MLPNorm = rewritten(s.MLPNorm, scaled(1.000015)) })
		report := run(t, a, slight, o)
		if wantText(t, report, false, "logits: error", "layer 0 mlp norm is within its tolerance", "the mlp norm differs"); len(report.Findings) != 1 {
			t.Errorf("a block failed too:\n%s", text(t, report))
		}

		o.Expect = baseline
		wantOK(t, run(t, b, nil, o))
		faulty := withLayer(b, 30, func(l *verify.Layer) { a := &l.Sublayers[0].Attention[0]; a.Value = swapped(a.Value, 0, 0) })
		if report = run(t, faulty, nil, o); len(report.Findings) != 1 || report.Findings[0].Place() != "layer 30 recorded layer" {
			t.Errorf("want layer 30 alone:\n%s", text(t, report))
		}
	})
}
