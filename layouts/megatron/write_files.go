package megatron

import (
	"context"
	"maps"
	"path"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/optim"
	"github.com/moeckpt/moeckpt/shard"
)

// site returns what all of the checkpoint's sites have in common.
func (p *plan) site() blocks.Site {
	return blocks.Site{Spec: p.arch.Spec, Framework: p.layout.framework, Dialect: p.dialect, VocabRows: p.vocabRows, Fill: p.fill}
}

// values returns the weights as the files hold them.
func (p *plan) values() shard.Values {
	values := maps.Clone(p.model.Values)
	maps.Copy(values, p.own)
	return values
}

// planCloning lists the values that --reflink may share.
func (p *plan) planCloning(target layouts.Target) {
	if target.Dialect.Reflink {
		if p.cloned = p.values(); target.Training != nil {
			maps.Copy(p.cloned, target.Training.Values)
		}
	}
}

// files lays out an iteration's directory.
func (p *plan) files(directory string) ([]shard.File, error) {
	common := disk.Common(p.settings.Namespace(p.inherited), p.iteration)
	if p.optimizer != nil {
		p.optimizer.AddCommon(common)
	}
	return cond.Pick(p.layout.dist, p.distFiles, p.torchFiles)(directory, common)
}

func (p *plan) distFiles(directory string, common *pickle.Dict) (_ []shard.File, err error) {
	one := grid.Single(len(p.arch.Layers))
	s := p.site().On(one, grid.Rank{}, one.Chunk(0, 0, false))
	s.TE = true // TE's names and the fused norms serve both layer specs
	s.LayerAxis = p.layerAxis()
	placed, state := p.layout.place(s), (*disk.DistState)(nil)
	if p.optimizer != nil {
		if state, err = p.optimizer.Dist(common, placed); err != nil {
			return nil, err
		}
	}
	return disk.DistFiles(directory, common, p.values(), p.cloned, placed, s.LayerAxis, state, p.towers)
}

// torchFiles gives a directory to every rank that loads one, which can be more than Megatron saves.
func (p *plan) torchFiles(directory string, common *pickle.Dict) ([]shard.File, error) {
	g, ranks, values := p.grid, p.grid.Ranks(), p.values()
	files, err := workers.Collect(context.Background(), cores.Count(), g.PP*len(ranks), func(i int) (_ []shard.File, err error) {
		stage, number := i/len(ranks), i%len(ranks)
		own, chunks := path.Join(directory, g.Directory(stage, ranks[number])), p.layout.placeRank(p.site(), g, stage, ranks[number])
		root, state := common.Clone(), optim.Rank{}
		if p.optimizer != nil {
			if state, err = p.optimizer.Torch(own, stage, number, ranks[number], chunks); err != nil {
				return nil, err
			}
			root.Add("optimizer", state.Optimizer)
		}
		weights, err := disk.TorchFile(own, root, state.Tensors, values, chunks)
		return append([]shard.File{weights}, state.Files...), err
	})
	return slices.Concat(files...), err
}
