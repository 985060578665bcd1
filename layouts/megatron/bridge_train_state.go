package megatron

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Megatron-Bridge keeps a run's counters in each iteration, and a copy of the latest in the root.
const (
	trainStateFile  = "train_state.pt"
	latestStateFile = "latest_" + trainStateFile
)

// trainStateFields are those of its TrainState, each saved as a tensor of one element.
var trainStateFields = []tensor.Info{
	{Name: "step", DType: tensor.I64},
	{Name: "consumed_train_samples", DType: tensor.I64},
	{Name: "skipped_train_samples", DType: tensor.I64},
	{Name: "consumed_valid_samples", DType: tensor.I64},
	{Name: "floating_point_operations_so_far", DType: tensor.F32},
	{Name: "do_train", DType: tensor.Bool},
	{Name: "do_valid", DType: tensor.Bool},
	{Name: "do_test", DType: tensor.Bool},
}

// readStep returns the iteration that a train state counts.
func readStep(dir layouts.Dir, name string) (int, error) {
	file, err := dir.Open(name)
	if err != nil {
		return 0, err
	}
	root, err := torchzip.Read(file)
	if err != nil {
		return 0, err
	}
	view, ok := pickle.Get[tensor.View](root, "step")
	if !ok || view.DType != tensor.I64 || view.Shape.Elements() != 1 {
		return 0, fmt.Errorf("%s: has no step", file.Name())
	}
	var word [8]byte
	_, err = file.ReadAt(word[:], view.Offset)
	return int(binary.LittleEndian.Uint64(word[:])), err
}

// findIteration is disk.FindIteration, except that it believes Bridge's latest train state before the
// tracker, as Bridge does. It says so if the two disagree.
func findIteration(root layouts.Dir) (dir layouts.Dir, warnings []string, err error) {
	dir, err = disk.FindIteration(root)
	if !root.Has(latestStateFile) {
		return dir, nil, err
	}
	step, errStep := readStep(root, latestStateFile)
	latest := disk.NumberedDirectory(step)
	if errStep != nil || !slices.Contains(disk.IterationsIn(root), latest) || err == nil && dir.Path(".") == root.Path(latest) {
		return dir, nil, err
	}
	if root.Has(disk.TrackerFile) {
		warnings = []string{fmt.Sprintf("%s and %s disagree; %s is read, as Megatron-Bridge would", latestStateFile, disk.TrackerFile, latest)}
	}
	return root.Sub(latest), warnings, nil
}

// trainState lays out the counters: the source's if the run goes on where it was, and else those of one that has seen no sample.
func (p *plan) trainState(path string, source *native) (shard.File, error) {
	if p.keepsPlace && source.trainState != nil {
		return shard.CopiedFile(path, source.trainState), nil
	}
	root := &pickle.Dict{}
	var placements []shard.Placement
	for i, field := range trainStateFields {
		value := tensor.NewBlock(field.DType, tensor.Shape{})
		switch {
		case field.Name == "step":
			binary.LittleEndian.PutUint64(value.Data, uint64(p.iteration))
		case p.optimizer != nil && field.DType == tensor.I64:
			binary.LittleEndian.PutUint64(value.Data, uint64(p.optimizer.Count(field.Name)))
		case p.optimizer != nil && field.DType == tensor.F32:
			binary.LittleEndian.PutUint32(value.Data, math.Float32bits(float32(p.optimizer.Flops())))
		}
		root.Add(field.Name, torchzip.Tensor(i))
		placements = append(placements, shard.Placement{Name: field.Name, Expr: shard.Literal(value)})
	}
	return shard.Values{}.File(path, placements, func(tensors []tensor.Info) (formats.Image, error) { return torchzip.Image(root, tensors) })
}
