package recording

import (
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/nlpodyssey/safetensors"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// ReadTensors reads the whole of a small safetensors file.
func ReadTensors(path string) (map[string]tensor.Block, error) {
	data, err := store.ReadFile(path, math.MaxInt64)
	if err != nil {
		return nil, err
	}
	file, err := safetensors.Deserialize(data)
	if err != nil {
		return nil, fmt.Errorf("%s: not a safetensors file: %w", path, err)
	}
	tensors := map[string]tensor.Block{}
	for _, t := range file.Tensors() {
		var shape tensor.Shape
		for _, n := range t.TensorView.Shape() {
			shape = append(shape, int(n))
		}
		dtype, err := tensor.ParseDType(t.TensorView.DType().String())
		if err = errors.Join(err, shape.Check()); err != nil {
			return nil, fmt.Errorf("%s: %s: %w", path, t.Name, err)
		}
		tensors[t.Name] = tensor.BlockOf(t.TensorView.Data(), dtype, shape)
	}
	return tensors, nil
}

// writeTensors writes contiguous blocks.
func writeTensors(path string, tensors map[string]tensor.Block) error {
	views := map[string]safetensors.TensorView{}
	for name, block := range tensors {
		var shape []uint64
		for _, n := range block.Shape {
			shape = append(shape, uint64(n))
		}
		dtype, err := safetensors.ParseDType(block.DType.String())
		if err != nil {
			return err
		}
		if views[name], err = safetensors.NewTensorView(dtype, shape, block.Data); err != nil {
			return err
		}
	}
	return store.WriteFile(path, func(w io.Writer) error { return safetensors.SerializeToWriter(views, nil, w) })
}
