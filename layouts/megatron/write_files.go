package megatron

import (
	"context"
	"maps"
	"path"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/shard"
)

// site returns what all of the checkpoint's sites have in common.
func (p *plan) site() blocks.Site {
	return blocks.Site{Spec: p.arch.Spec, Framework: p.layout.framework, Dialect: p.dialect, VocabRows: p.vocabRows, Fill: p.fill}
}

// files lays out an iteration's directory.
func (p *plan) files(directory string) ([]shard.File, error) {
	l, g, common := p.layout, p.grid, disk.Common(p.settings.Namespace(p.inherited), p.iteration)
	values := maps.Clone(p.model.Values)
	maps.Copy(values, p.own)
	if l.dist {
		one := grid.Single(len(p.arch.Layers))
		s := p.site().On(one, grid.Rank{}, one.Chunk(0, 0, false))
		s.TE = true // TE's names and the fused norms serve both layer specs
		// The flags decide whether Megatron looks for a layer axis: it does if all layers are alike.
		s.LayerAxis = p.arch.StacksLayers()
		return disk.DistFiles(directory, common, values, l.place(s), s.LayerAxis)
	}

	// Every rank that loads a file gets one, which can be more than Megatron saves.
	ranks := g.Ranks()
	files := make([]shard.File, g.PP*len(ranks))
	err := workers.Each(context.Background(), cores.Count(), len(files), func(i int) (err error) {
		stage, rank := i/len(ranks), ranks[i%len(ranks)]
		chunks := make([][]shard.Placement, g.VPP)
		for v := range chunks {
			chunks[v] = l.place(p.site().On(g, rank, g.Chunk(stage, v, l.mtpVaries() && len(p.arch.MTP) > 0)))
		}
		files[i], err = disk.TorchFile(path.Join(directory, g.Directory(stage, rank)), common, values, chunks)
		return err
	})
	return files, err
}
