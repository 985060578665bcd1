package verify_test

import (
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

// inBlock changes each rank's share of one kind of block.
func inBlock(kind model.BlockKind, change func(verify.Share)) func(*verify.Layer) {
	return func(l *verify.Layer) {
		for block, ranks := range l.Blocks {
			for _, rank := range ranks {
				if block.Kind == kind {
					change(rank)
				}
			}
		}
	}
}

func TestFaultsInBridgedFamiliesAreLocated(t *testing.T) {
	const attention, moe = model.HybridAttentionBlock, model.MoEBlock
	halved := func(kind model.BlockKind, role model.Role) func(*verify.Layer) {
		return inBlock(kind, func(s verify.Share) { s[role] = rewritten(s[role], scaled(0.5)) })
	}
	reordered := func(kind model.BlockKind, role model.Role) func(*verify.Layer) {
		return inBlock(kind, func(s verify.Share) { s[role] = swapped(s[role], 0, 0) })
	}
	faults := map[string][]fault{
		"mimo_v2_flash": {
			{plant: reordered(attention, model.Value), place: "layer 1 attention", cause: "rows of the value are out of order"},
			{plant: halved(attention, model.Sinks), place: "layer 1 attention", cause: "the sinks differs"},
			{settings: func(s *model.Spec) { s.Layers[1].Attention.Hybrid.ValueScale = 1 }, place: "layer 1 attention", cause: "config differs"},
		},
		"gemma4_text": {
			{plant: halved(attention, model.PostAttentionNorm), place: "layer 1 post attention norm", cause: "the post attention norm differs"},
			{plant: halved(moe, model.RouterNorm), place: "layer 1 moe, router", cause: "the router norm differs"},
			{plant: reordered(moe, model.ExpertScale), place: "layer 1 moe expert 0, combine", cause: "rows of the expert scale are out of order"},
			{plant: halved(moe, model.SharedNorm), place: "layer 1 shared expert, norm", cause: "the shared norm differs"},
			{plant: halved(moe, model.PostRoutedNorm), place: "layer 1 moe, combine", cause: "the post routed norm differs"},
			{plant: halved(moe, model.LayerScale), place: "layer 1 layer scale", cause: "the layer scale differs"},
		},
	}
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		for family, faults := range faults {
			twin := "bridged/hf/" + family
			a, b := fixture(t, twin), converted(t, twin, to("megatron", layouts.Grid{TP: 2, EP: 2}))
			wantOK(t, run(t, a, b, verify.Options{Expect: recordingOf(t, twin), Device: on(device)}))
			for _, f := range faults {
				report := run(t, a, f.in(b), verify.Options{Checks: forwardChecks, Device: on(device)})
				if report.OK() || !strings.HasPrefix(report.Findings[0].Place(), f.place) || !strings.HasPrefix(report.Findings[0].Cause, f.cause) {
					t.Errorf("want %q and %q, got:\n%s", f.place, f.cause, text(t, report))
				}
			}
		}
	})
}
