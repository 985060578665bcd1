//go:build linux

package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"

	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// writeAdapter writes one of peft's adapters, of random values, on all the stacked experts of a Qwen3-MoE model.
func writeAdapter(model config, rank int, dst string) error {
	hidden, width, columns := model["hidden_size"].(int), model["moe_intermediate_size"].(int), rank*model["num_experts"].(int)
	var tensors []tensor.Info
	for layer := range model["num_hidden_layers"].(int) {
		add := func(name string, shape ...int) {
			tensors = append(tensors, tensor.Info{Name: fmt.Sprintf("base_model.model.model.layers.%d.mlp.experts.%s.weight", layer, name), DType: tensor.F32, Shape: shape})
		}
		add("base_layer.lora_A", columns, hidden)
		add("base_layer.lora_B", 2*width, columns)
		add("lora_A", columns, width)
		add("lora_B", hidden, columns)
	}
	settings := config{
		"peft_type": "LORA", "peft_version": "0.20.0", "r": rank, "lora_alpha": 2 * rank,
		"target_parameters": []string{"mlp.experts.gate_up_proj", "mlp.experts.down_proj"},
	}
	return errors.Join(os.Mkdir(dst, 0o777), writeJSON(filepath.Join(dst, "adapter_config.json"), settings),
		writeNoise(filepath.Join(dst, "adapter_model.safetensors"), tensors))
}

func readHeaders(dir string) ([]tensor.Info, error) {
	pool := store.NewPool()
	defer pool.Close()
	paths, err := filepath.Glob(filepath.Join(dir, "*.safetensors"))
	var tensors []tensor.Info
	for _, path := range paths {
		file, err := pool.Open(path)
		if err != nil {
			return nil, err
		}
		header, err := safetensors.Read(file)
		if err != nil {
			return nil, err
		}
		for _, view := range header.Tensors {
			tensors = append(tensors, view.Info)
		}
	}
	return tensors, err
}

// writeNoise fills tensors with bytes that make small floats.
func writeNoise(path string, tensors []tensor.Info) error {
	image, err := safetensors.Image(tensors, nil)
	if err != nil {
		return err
	}
	noise := make([]byte, 1<<20)
	for i := range noise {
		noise[i] = byte(0x39 + rand.N(3))
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	for left := image.Size; left > 0 && err == nil; left -= int64(len(noise)) {
		_, err = file.Write(noise[:min(left, int64(len(noise)))])
	}
	for _, patch := range image.Frame(make([]uint32, len(tensors))) {
		_, errPatch := file.WriteAt(patch.Data, patch.Offset)
		err = errors.Join(err, errPatch)
	}
	return errors.Join(err, file.Close())
}
