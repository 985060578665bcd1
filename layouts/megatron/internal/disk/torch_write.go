package disk

import (
	"fmt"
	"path"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/shard"
)

// TorchFile lays out one rank's file in a directory. It holds common and a state dict for each virtual stage.
// others are the tensors to which common refers.
func TorchFile(directory string, common *pickle.Dict, others []shard.Tensor, values shard.Values, chunks [][]shard.Placement) (shard.File, error) {
	root := common.Clone()
	var placed []shard.Placement
	for v, chunk := range chunks {
		state := &pickle.Dict{}
		for _, placement := range chunk {
			state.Add(placement.Name, torchzip.Tensor(len(others)+len(placed)))
			placed = append(placed, placement)
		}
		root.Add(cond.Pick(len(chunks) == 1, "model", fmt.Sprint("model", v)), pickle.OrderedDict(state))
	}
	file := shard.File{Path: path.Join(directory, rankFile)}
	weights, err := values.Tensors(placed)
	if err == nil {
		file.Tensors = slices.Concat(others, weights)
		file.Image, err = torchzip.Image(root, shard.Infos(file.Tensors))
	}
	if err != nil {
		return shard.File{}, fmt.Errorf("%s: %w", file.Path, err)
	}
	return file, nil
}
