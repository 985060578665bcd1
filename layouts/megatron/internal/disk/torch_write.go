package disk

import (
	"fmt"
	"path"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// TorchFile lays out one rank's file in a directory. It holds common and a state dict for each virtual stage.
func TorchFile(directory string, common *pickle.Dict, values shard.Values, chunks [][]shard.Placement) (shard.File, error) {
	root := common.Clone()
	var placed []shard.Placement
	for v, chunk := range chunks {
		state := &pickle.Dict{}
		for _, placement := range chunk {
			state.Add(placement.Name, torchzip.Tensor(len(placed)))
			placed = append(placed, placement)
		}
		root.Add(cond.Pick(len(chunks) == 1, "model", fmt.Sprint("model", v)), pickle.OrderedDict(state))
	}
	return values.File(path.Join(directory, rankFile), placed,
		func(infos []tensor.Info) (formats.Image, error) { return torchzip.Image(root, infos) })
}
