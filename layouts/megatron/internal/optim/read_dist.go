package optim

import (
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/layouts/internal/distcp"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// stateTensors are those of a torch_dist checkpoint, by key. Each must be taken.
type stateTensors map[string]stateTensor

type stateTensor struct {
	shape  tensor.Shape
	chunks []shard.Chunk // in the order of their starts
}

// readTensors reads the headers of all chunks. rename gives each tensor its key.
func (r *reader) readTensors(rename func(string) string) (stateTensors, error) {
	all := r.Saved.OptimizerTensors
	chunks, err := distcp.Chunks(all, disk.DataFiles(r.Dir))
	if err != nil {
		return nil, err
	}
	tensors := make(stateTensors, len(all))
	for i, t := range all {
		slices.SortFunc(chunks[i], func(a, b shard.Chunk) int { return slices.Compare(a.Box.Start, b.Box.Start) })
		key := rename(t.Name)
		if _, twice := tensors[key]; twice {
			return nil, fmt.Errorf("%s: %s is stored twice", r.Dir.Path(dcp.MetadataName), t.Name)
		}
		tensors[key] = stateTensor{t.Shape, chunks[i]}
	}
	return tensors, nil
}

func (all stateTensors) take(key string) (stateTensor, bool) {
	t, ok := all[key]
	delete(all, key)
	return t, ok
}

func (all stateTensors) checkNoneLeft(where string) error {
	if len(all) == 0 {
		return nil
	}
	first := slices.Min(slices.Collect(maps.Keys(all)))
	return fmt.Errorf("%s: %s is the state of no parameter of the model (%d such tensors)", where, first, len(all))
}

const objectSuffix = "/shard_0_1"

// objects returns a function that reads an object, or gives nil if there is none.
func (r *reader) objects() func(key string) (any, error) {
	byName := map[string]dcp.Object{}
	for _, object := range r.Saved.OptimizerObjects {
		byName[object.Name] = object
	}
	return func(key string) (any, error) {
		object, ok := byName[key+objectSuffix]
		if !ok {
			return nil, nil
		}
		value, err := dcp.ReadObject(object, disk.DataFiles(r.Dir))
		if err != nil || len(items(value)) != 1 {
			return nil, err
		}
		return items(value)[0], nil
	}
}
