//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// writeMXFP4 writes a checkpoint with the shapes of the gpt-oss model in src, random values, and
// its experts in MXFP4, as that model is published.
func writeMXFP4(src, dst string) error {
	tensors, err := readHeaders(src)
	if err != nil {
		return err
	}
	var quantised []tensor.Info
	for _, t := range tensors {
		if !strings.Contains(t.Name, ".experts.") || len(t.Shape) != 3 {
			quantised = append(quantised, t)
			continue
		}
		experts, blocks, out := t.Shape[0], t.Shape[1]/32, t.Shape[2]
		quantised = append(quantised,
			tensor.Info{Name: t.Name + "_blocks", DType: tensor.U8, Shape: tensor.Shape{experts, out, blocks, 16}},
			tensor.Info{Name: t.Name + "_scales", DType: tensor.U8, Shape: tensor.Shape{experts, out, blocks}})
	}
	text, err := os.ReadFile(filepath.Join(src, configFile))
	if err != nil {
		return err
	}
	var model config
	if err := errors.Join(json.Unmarshal(text, &model), os.Mkdir(dst, 0o777)); err != nil {
		return err
	}
	model["quantization_config"] = config{"quant_method": "mxfp4"}
	return errors.Join(writeJSON(filepath.Join(dst, configFile), model), writeNoise(filepath.Join(dst, "model.safetensors"), quantised))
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

// writeNoise fills tensors with bytes that are finite as bf16 values and ordinary as scales.
func writeNoise(path string, tensors []tensor.Info) error {
	image, err := safetensors.Image(tensors, nil)
	if err != nil {
		return err
	}
	noise := make([]byte, 1<<20)
	for i := range noise {
		noise[i] = byte(96 + rand.N(28))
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
