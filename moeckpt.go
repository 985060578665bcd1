// Package moeckpt converts, reshards and verifies Mixture-of-Experts checkpoints.
//
// It is the library's front door, with a call for each command: [Inspect], [Convert], [Reshard],
// [Diff], [Verify], [Check] and [Synth]. It registers the built-in layouts; add your own with
// [layouts.Register], and a model family with [model.Register].
package moeckpt

import (
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/hub"
	"github.com/moeckpt/moeckpt/internal/store/s3"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/fsdp"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/layouts/megatron"
	"github.com/moeckpt/moeckpt/layouts/nanotron"
)

var builtinLayouts = []layouts.Layout{hf.Published, hf.Fused, megatron.Torch, megatron.Dist, megatron.MindSpeed, nanotron.Layout, megatron.Bridge, fsdp.New(hf.Recognise)}

func init() {
	for _, layout := range builtinLayouts {
		layouts.Register(layout)
	}
	store.Register("hf", new(hub.Store))
	store.Register("s3", new(s3.Store))
}

// Progress is told how many bytes of a stage ("writing", "verifying", "checking") are done.
// It is never called from two goroutines at once.
type Progress func(stage string, done, total int64)

func (p Progress) of(stage string) func(done, total int64) {
	if p == nil {
		return nil
	}
	return func(done, total int64) { p(stage, done, total) }
}
