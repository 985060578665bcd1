package megatron

import (
	"maps"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/optim"
	"github.com/moeckpt/moeckpt/shard"
)

func init() { args.Map("apply_wd_to_qk_layernorm") }

// offerOptimizer returns the training state, or nil if there is none. The weights are as they are stored.
func (r *reading) offerOptimizer(dir layouts.Dir, saved *disk.Saved, site blocks.Site, run grid.Grid, asStored placer, weights shard.Values) *layouts.Optimizer {
	l, form := r.layout, optim.FormOf(saved, r.layout.dist)
	if form == "" {
		return nil
	}
	source := optim.Source{
		Model: optim.Model{Spec: r.spec, Grid: run, Weights: maps.Clone(weights)},
		Dir:   dir, Saved: saved, Dist: l.dist, Args: &args.Args{File: r.File, Values: r.Values},
	}
	if l.dist {
		source.Global = func() []shard.Placement { return asStored(saved.Stages[0][0])[0] }
		source.Rank = r.runPlacer(site, run)
	} else {
		source.Rank = func(stage int, rank grid.Rank) [][]shard.Placement {
			for _, stored := range saved.Stages[stage] {
				if stored.Rank == rank {
					return asStored(stored)
				}
			}
			return nil
		}
	}
	if l.runArgs != nil {
		source.Args = l.runArgs(dir, r.Args)
	}
	if l.Traits().Trainer == "" {
		source.Args.Failf("moeckpt does not carry the optimizer state of %s", r.Framework.Name)
	}
	return &layouts.Optimizer{Name: optim.Name(source.Args), Form: form, Read: source.Read}
}

// runPlacer places what the ranks held of a torch_dist checkpoint, which only the args can tell.
func (r *reading) runPlacer(site blocks.Site, run grid.Grid) func(int, grid.Rank) [][]shard.Placement {
	site.Dist, site.Stored = false, disk.State{}
	// In the releases that have legacy grouped GEMM, it is also what the local spec groups with.
	const legacyKey = "moe_use_legacy_grouped_gemm"
	if r.On("moe_grouped_gemm") && (r.On(legacyKey) || !site.TE && r.Knows(legacyKey)) {
		site.Form = blocks.LegacyGrouped
	}
	return func(stage int, rank grid.Rank) [][]shard.Placement { return r.layout.placeRank(site, run, stage, rank) }
}
