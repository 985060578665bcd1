package megatron

import (
	"cmp"
	"path"

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// torchFiles lays out a file for every rank that loads one, which can be more than Megatron saves.
func (l *layout) torchFiles(p *plan) ([]shard.File, error) {
	ranks, common, values := p.grid.ranks(), p.common(), p.values()
	files, errs := make([]shard.File, p.grid.pp*len(ranks)), make([]error, p.grid.pp*len(ranks))
	var group errgroup.Group
	group.SetLimit(cores.Count())
	for i := range files {
		group.Go(func() error {
			defer crash.Catch()
			files[i], errs[i] = l.torchFile(p, values, i/len(ranks), ranks[i%len(ranks)], common.Clone())
			return nil
		})
	}
	return files, cmp.Or(group.Wait(), cmp.Or(errs...))
}

// torchFile lays out one rank's file, adding its weights to root.
func (l *layout) torchFile(p *plan, values shard.Values, stage int, r rank, root *pickle.Dict) (shard.File, error) {
	_, iteration := l.kind.iteration()
	g := p.grid
	var placed []shard.Placement
	for v := range g.vpp {
		s := p.site().on(g, r)
		// From release 0.16 on, MTP layers may have a stage of their own, and take the normed output.
		s.chunk = g.chunk(stage, v, l.kind == kindTorch && len(p.arch.MTP) > 0)
		state := &pickle.Dict{}
		for _, placement := range l.place(s) {
			state.Add(placement.Name, torchzip.Tensor(len(placed)))
			placed = append(placed, placement)
		}
		root.Add(g.stateKey(v), pickle.OrderedDict(state))
	}
	return values.File(path.Join(iteration, g.directory(stage, r), rankFile), placed,
		func(infos []tensor.Info) (formats.Image, error) { return torchzip.Image(root, infos) })
}
