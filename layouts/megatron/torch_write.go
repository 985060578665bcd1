package megatron

import (
	"path"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// torchFiles lays out a file for every rank that loads one, which can be more than Megatron saves.
func (l *layout) torchFiles(p *plan) ([]shard.File, error) {
	_, iteration := l.kind.iteration()
	g, common := p.grid, p.common()
	var files []shard.File
	for stage := range g.pp {
		for _, r := range g.ranks() {
			root := common.Clone()
			var placed []shard.Placement
			for v := range g.vpp {
				s := p.site().on(g, r)
				s.chunk = g.chunk(stage, v)
				s.mtp = s.head && len(p.arch.MTP) > 0
				state := &pickle.Dict{}
				for _, placement := range l.place(s) {
					state.Add(placement.Name, torchzip.Tensor(len(placed)))
					placed = append(placed, placement)
				}
				root.Add(g.stateKey(v), pickle.OrderedDict(state))
			}
			file, err := p.model.Values.File(path.Join(iteration, g.directory(stage, r), rankFile), placed,
				func(infos []tensor.Info) (formats.Image, error) { return torchzip.Image(root, infos) })
			if err != nil {
				return nil, err
			}
			files = append(files, file)
		}
	}
	return files, nil
}
