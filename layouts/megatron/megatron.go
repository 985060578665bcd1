// Package megatron owns the checkpoints of Megatron-LM and of the programs built on it.
//
//	open*.go           from a directory to a model: args, corrected by the tensors and completed by a config
//	write*.go          from a model to files: the grid, the args and the flags file
//	profile_*.go       what is particular to Megatron-LM, Megatron-Bridge and MindSpeed-LLM
//	bridge_*.go        Megatron-Bridge's run_config.yaml and train state, and towers.go its towers
//	internal/args      settings as values, and the class of each key
//	internal/blocks    for each kind of block, its args and where its parameters sit
//	internal/rankview  for each kind of block, how the ranks read what is stored
//	internal/disk      the containers, torch and torch_dist
//	internal/grid      ranks and pipeline stages
//	internal/optim     the optimizer's state
package megatron

import (
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// The layouts. Each opens all kinds of checkpoint, and says in Checkpoint.Layout which it found.
var (
	// Torch is --ckpt-format torch: a directory for each rank.
	Torch layouts.Layout = &layout{megatronLM, false, blocks.Place}
	// Dist is --ckpt-format torch_dist: global tensors in chunks, which load on any grid.
	Dist layouts.Layout = &layout{megatronLM, true, blocks.Place}
	// Bridge is Dist as Megatron-Bridge saves it: with run_config.yaml, a train state and a multimodal
	// model's tower. Dist reads such a checkpoint under its own name, and keeps it one when resharding.
	Bridge layouts.Layout = &layout{bridge, true, blocks.Place}
	// MindSpeed is MindSpeed-LLM's dialect of Torch, which has zero experts.
	MindSpeed layouts.Layout = &layout{mindSpeed, false, blocks.Place}
)

const (
	nameTorch     = "megatron"
	nameDist      = "megatron-dist"
	nameBridge    = "bridge"
	nameMindSpeed = "mindspeed"
)

// A layout is a profile in one of the two containers.
type layout struct {
	*profile
	dist bool
	// place is a field so that tests can plant a wrong placement.
	place func(blocks.Site) []shard.Placement
}

func (l *layout) Name() string { return cond.Pick(l.dist, l.distName, l.torchName) }

func (l *layout) Traits() layouts.Traits {
	return layouts.Traits{ZeroExperts: l.zeroExperts, Trainer: cond.Text(l.framework == megatronLM.framework, nameTorch)}
}

func (l *layout) Detect(dir layouts.Dir) bool {
	iteration, _, err := findIteration(dir)
	if err != nil {
		// Open explains what is wrong.
		return l.Name() == nameTorch && (dir.Has(disk.TrackerFile) || len(disk.IterationsIn(dir)) > 0)
	}
	return disk.IsDist(iteration) == l.dist && (l.Name() != nameBridge || iteration.Has(bridgeFile))
}

// mtpVaries reports whether releases differ in how the layout names MTP layers, and where it has their
// model's final norm. From 0.16 on that lies with the last layer, since MTP may have a stage of its own.
func (l *layout) mtpVaries() bool { return l.newerMTP && !l.dist }

// placeRank places each virtual stage of a rank, as the newest release would.
func (l *layout) placeRank(site blocks.Site, g grid.Grid, stage int, rank grid.Rank) [][]shard.Placement {
	chunks := make([][]shard.Placement, g.VPP)
	for v := range chunks {
		chunks[v] = l.place(site.On(g, rank, g.Chunk(stage, v, l.newerMTP && len(site.Spec.MTP) > 0)))
	}
	return chunks
}

// native is what a checkpoint hands on to the one written from it.
type native struct {
	layout  *layout
	dialect blocks.Dialect
	grid    grid.Grid
	args    *args.Args
	// run and trainState are nil unless Megatron-Bridge saved them.
	run        *runConfig
	trainState tensor.File
}
