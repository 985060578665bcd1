package disk

import (
	"fmt"
	"iter"
	"path"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	// A rank reads the whole of every chunk that it needs part of, so an expert's matrix is a chunk,
	// and other matrices are cut into bands of about this size.
	bandBytes = 16 << 20

	// Writes to one file take turns, so aim for busyFiles files. Use fewer if they would be tiny, and
	// more if they would be huge.
	busyFiles    = 32
	minFileBytes = 4 << 20
	maxFileBytes = 4 << 30

	// Release 0.13 wants the common_ keys, and later ones ignore them.
	backendText = `{"sharded_backend": "torch_dist", "sharded_backend_version": 1, "common_backend": "torch", "common_backend_version": 1}`
)

// A distChunk is one item of a data file.
type distChunk struct {
	part   dcp.Part
	tensor shard.Tensor
}

// DistFiles lays out a torch_dist checkpoint in a directory. layerAxis says that the layers are stacked, and state may be nil.
// Unless cloned is nil, each chunk lies where it can share the blocks of those values.
func DistFiles(directory string, root *pickle.Dict, values, cloned shard.Values, placed []shard.Placement, layerAxis bool, state *DistState, towers []TowerTensor) ([]shard.File, error) {
	globals, err := values.Tensors(placed)
	if err != nil {
		return nil, err
	}
	var chunks []distChunk
	var objects []dcp.Value
	for _, global := range globals {
		outer := outerAxes(global.Info, layerAxis)
		chunks = appendChunks(chunks, global, outer)
		objects = appendExtraStates(objects, global.Name, outer)
	}

	if len(towers) > 0 {
		if chunks, objects, err = withTowers(chunks, objects, values, towers); err != nil {
			return nil, err
		}
	}
	if state != nil {
		chunks, objects = state.appendChunks(chunks, layerAxis), append(objects, state.Objects...)
	}

	var writer dcp.Writer
	var files []shard.File
	groups := dealChunks(chunks)
	for i, group := range groups {
		name := fmt.Sprintf("__%d_0.distcp", i)
		file, parts := shard.File{Path: path.Join(directory, name)}, make([]dcp.Part, len(group))
		phases := map[int]int64{}
		for j, c := range group {
			if cloned != nil {
				if phase, ok := cloned.ClonePhase(c.tensor); ok {
					phases[j] = phase
				}
			}
			parts[j], file.Tensors = c.part, append(file.Tensors, c.tensor)
		}
		own := objects[i*len(objects)/len(groups) : (i+1)*len(objects)/len(groups)]
		if file.Image, err = writer.AlignedFile(name, parts, own, shard.CloneBlock, phases); err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	index, err := writer.Metadata()
	if err != nil {
		return nil, err
	}
	// Every release reads common.pt, and only new ones the common_state object.
	common, err := values.File(path.Join(directory, commonFile), nil,
		func([]tensor.Info) (formats.Image, error) { return torchzip.Image(root, nil) })
	return append(files, common,
		shard.TextFile(path.Join(directory, dcp.MetadataName), index),
		shard.TextFile(path.Join(directory, backendFile), []byte(backendText))), err
}

// outerAxes returns the leading axes that count layers and experts.
func outerAxes(global tensor.Info, layerAxis bool) tensor.Shape {
	axes := 0
	if layerAxis && strings.HasPrefix(global.Name, "decoder.layers.") {
		axes++
	}
	if strings.Contains(global.Name, DistExperts) {
		axes++
	}
	return global.Shape[:axes]
}

// indices yields every index of a shape, in row-major order.
func indices(shape tensor.Shape) iter.Seq[[]int] {
	return func(yield func([]int) bool) {
		strides := shape.Strides()
		for flat := range shape.Elements() {
			index := make([]int, len(shape))
			for axis := range index {
				index[axis] = flat / strides[axis] % shape[axis]
			}
			if !yield(index) {
				return
			}
		}
	}
}

func appendChunks(chunks []distChunk, global shard.Tensor, outer tensor.Shape) []distChunk {
	axis := len(outer)
	rows := global.Shape[axis]
	band := rows
	if !strings.Contains(global.Name, DistExperts) {
		bands := arith.CeilDiv(global.Shape[axis:].Elements()*global.DType.Size(), bandBytes)
		band = arith.CeilDiv(rows, bands)
	}
	size := slices.Concat(slices.Repeat(tensor.Shape{1}, axis), global.Shape[axis:])
	for index := range indices(outer) {
		one := tensor.Box{Start: append(index, make([]int, len(size)-axis)...), Size: size}
		for row := 0; row < rows; row += band {
			box := one.With(axis, row, min(band, rows-row))
			info := tensor.Info{Name: global.Name, DType: global.DType, Shape: box.Size}
			chunks = append(chunks, distChunk{dcp.Part{Tensor: global.Info, Box: box}, shard.Tensor{Info: info, Expr: shard.Part(global.Expr, box)}})
		}
	}
	return chunks
}

// appendExtraStates adds the empty objects without which a module will not load: those that either
// layer spec asks for, since surplus ones are ignored.
func appendExtraStates(objects []dcp.Value, weight string, outer tensor.Shape) []dcp.Value {
	if weight == HybridFinalNormName { // only that class of model asks for the head's
		objects = append(objects, dcp.Value{Name: "output_layer._extra_state/shard_0_1", Value: []any{nil}})
	}
	// Of a fused tensor's sections, one stands for the module.
	if strings.HasSuffix(weight, ".in_proj.weight.z") {
		weight = strings.TrimSuffix(weight, ".z")
	}
	module, ok := strings.CutSuffix(weight, ".weight")
	if !ok || weight == EmbeddingName || weight == HeadName || strings.HasSuffix(module, ".router") {
		return objects
	}
	if attention, ok := strings.CutSuffix(module, ".linear_proj"); ok {
		// Release 0.13 asks for this one under TE, though the module has no weight.
		objects = appendExtraStates(objects, attention+".core_attention.weight", outer)
	}
	if len(outer) == 0 {
		outer = tensor.Shape{1}
	}
	dotted := func(numbers []int) string { return strings.ReplaceAll(grid.Spaced(numbers), " ", ".") }
	prefix, suffix, empty := module+"._extra_state/shard_", "_"+dotted(outer), []any{nil}
	for index := range indices(outer) {
		objects = append(objects, dcp.Value{Name: prefix + dotted(index) + suffix, Value: empty})
	}
	return objects
}

// dealChunks cuts the list into runs of about equal size.
func dealChunks(chunks []distChunk) [][]distChunk {
	var total int64
	for _, c := range chunks {
		total += c.tensor.Size()
	}
	files := max(min(total/minFileBytes, busyFiles), total/maxFileBytes+1)
	var groups [][]distChunk
	var start int
	var dealt int64
	for i, c := range chunks {
		if dealt += c.tensor.Size(); dealt >= (total/files+1)*int64(len(groups)+1) || i == len(chunks)-1 {
			groups, start = append(groups, chunks[start:i+1]), i+1
		}
	}
	return groups
}
