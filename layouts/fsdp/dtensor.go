package fsdp

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

var (
	verlFile      = regexp.MustCompile(`^model_world_size_(\d{1,9})_rank_\d+\.pt$`)
	verlStateFile = regexp.MustCompile(`^(optim|extra_state)_world_size_\d+_rank_\d+\.pt$`)
)

// readRankFiles reads verl's files, each a torch.save of one rank's state dict.
func readRankFiles(ctx context.Context, dir layouts.Dir, s *stateDict) error {
	names := list(dir)
	present := names.matching(verlFile)
	world, _ := strconv.Atoi(verlFile.FindStringSubmatch(present[0])[1])
	var files []string
	for rank := range world {
		name := fmt.Sprintf("model_world_size_%d_rank_%d.pt", world, rank)
		if _, ok := slices.BinarySearch(present, name); !ok {
			return errMissingRank(dir, name)
		}
		files = append(files, name)
	}
	if i := slices.IndexFunc(present, func(name string) bool { return !slices.Contains(files, name) }); i >= 0 {
		return fmt.Errorf("%s is no file of a save on %d ranks; give each save a directory of its own", dir.Path(present[i]), world)
	}
	for _, name := range names.matching(verlStateFile) {
		if info, err := dir.Stat(name); err == nil && strings.HasPrefix(name, "optim") {
			s.omitted = append(s.omitted, omission(omit.OptimizerState, name, info.Size()))
		} else if err == nil {
			s.omitted = append(s.omitted, omission(omit.TrainingState, name, info.Size()))
		}
	}
	ranks, err := eachFile(ctx, dir, files, rankPieces)
	if err != nil {
		return err
	}
	return s.addPieces(ranks)
}

func rankPieces(file tensor.File) ([]piece, error) {
	root, err := torchzip.ReadDistributed(file)
	if err != nil {
		return nil, err
	}
	state, ok := pickle.AsDict(root)
	if !ok {
		return nil, fmt.Errorf("%s: holds no state dict", file.Name())
	}
	pieces := make([]piece, len(state.Entries))
	for i, entry := range state.Entries {
		name, _ := entry.Key.(string)
		switch value := entry.Value.(type) {
		case tensor.View: // a buffer, which every rank holds whole
			pieces[i] = piece{shard.Chunk{Box: tensor.Whole(value.Shape), View: value}, value.Shape}
		case *torchzip.DTensor:
			pieces[i], err = dtensorPiece(value)
		default:
			err = errors.New("is neither a tensor nor a DTensor; FSDP1's ShardedTensor cannot be read, so use verl's model_merger")
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %.200s: %w", file.Name(), name, err)
		}
		pieces[i].View.Name = name
	}
	return pieces, nil
}

// dtensorPiece finds where a rank's part lies. Each axis of the mesh cuts what the earlier ones left,
// as torch.chunk does: into equal parts, of which the last are short or empty.
func dtensorPiece(d *torchzip.DTensor) (piece, error) {
	mesh, _ := pickle.Get[any](d.Spec, "mesh")
	coordinates, _ := pickle.AsInts(attribute(mesh, "_coordinate_on_dim"))
	placements, _ := pickle.AsSlice(attribute(d.Spec, "placements"))
	sizes := meshSizes(mesh)
	if len(placements) == 0 || len(sizes) != len(placements) || len(coordinates) != len(placements) {
		return piece{}, fmt.Errorf("has %d placements on a mesh of sizes %v at %v; this release of torch saves its mesh in an unknown form", len(placements), sizes, coordinates)
	}
	box := tensor.Whole(d.Shape)
	for i, placement := range placements {
		var class pickle.Global
		if object, ok := placement.(*pickle.Object); ok {
			class, _ = object.Class.(pickle.Global)
		}
		switch axis, hasAxis := pickle.Get[int](placement, "dim"); {
		case coordinates[i] < 0 || coordinates[i] >= sizes[i] || sizes[i] > maxRanks:
			return piece{}, fmt.Errorf("lies at %v on a mesh of sizes %v", coordinates, sizes)
		case class.Name == "Replicate":
		case class.Name == "Shard" && hasAxis && axis >= 0 && axis < len(d.Shape):
			size := box.Size[axis]
			step := arith.CeilDiv(size, sizes[i])
			start := min(coordinates[i]*step, size)
			box = box.With(axis, box.Start[axis]+start, min(step, size-start))
		default:
			return piece{}, fmt.Errorf("is placed as %.40q; only Replicate and Shard of one of its axes can be read, so save it with torch.distributed.checkpoint", class.Name)
		}
	}
	if !d.Local.Shape.Equal(box.Size) && d.Local.Shape.Elements()+box.Size.Elements() > 0 {
		return piece{}, fmt.Errorf("this rank holds shape %v, but its part of %v is %v", d.Local.Shape, d.Shape, box)
	}
	return piece{shard.Chunk{Box: box, View: d.Local}, d.Shape}, nil
}

const maxRanks = 1 << 20

func attribute(object any, name string) any {
	value, _ := pickle.Get[any](object, name)
	return value
}

// meshSizes returns the size of each axis of a DeviceMesh, in any of the forms that torch has saved.
func meshSizes(mesh any) (sizes []int) {
	if ranks, ok := pickle.Get[tensor.View](mesh, "mesh"); ok {
		return ranks.Shape
	}
	layout := attribute(mesh, "_layout")
	shapes, _ := pickle.AsSlice(attribute(layout, "shape"))
	axes, _ := pickle.AsSlice(attribute(layout, "axes"))
	for _, axis := range axes {
		shapes = append(slices.Clip(shapes), attribute(axis, "shape"))
	}
	for _, shape := range shapes { // An axis that was flattened from several has their sizes.
		factors, ok := pickle.AsInts(shape)
		if size, single := shape.(int); single {
			factors = []int{size}
		} else if !ok || tensor.Shape(factors).Check() != nil {
			return nil
		}
		sizes = append(sizes, tensor.Shape(factors).Elements())
	}
	return sizes
}
