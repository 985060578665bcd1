//go:build linux

package main

import (
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/tensor"
)

// writeDCP writes a checkpoint with the shapes of the model in src and random values, as FSDP saves it from
// some ranks: float32, the experts stacked, and every tensor cut on its first axis.
func writeDCP(src, dst string, ranks int) error {
	published, err := readHeaders(src)
	if err != nil {
		return err
	}
	if err := errors.Join(os.Mkdir(dst, 0o777), os.Link(filepath.Join(src, configFile), filepath.Join(dst, configFile))); err != nil {
		return err
	}
	var writer dcp.Writer
	var group errgroup.Group
	tensors := inMemory(published)
	for rank := range ranks {
		var parts []dcp.Part
		for _, t := range tensors {
			step := arith.CeilDiv(t.Shape[0], ranks)
			if start := rank * step; start < t.Shape[0] {
				parts = append(parts, dcp.Part{Tensor: t, Box: tensor.Whole(t.Shape).With(0, start, min(step, t.Shape[0]-start))})
			}
		}
		name := fmt.Sprintf("__%d_0.distcp", rank)
		image, err := writer.File(name, parts, nil)
		if err != nil {
			return errors.Join(err, group.Wait())
		}
		group.Go(func() error { return writeParts(filepath.Join(dst, name), image, parts) })
	}
	index, err := writer.Metadata()
	return errors.Join(err, group.Wait(), os.WriteFile(filepath.Join(dst, dcp.MetadataName), index, 0o666))
}

// inMemory returns a model's tensors as transformers holds them, under the key that accelerate gives the model.
func inMemory(published []tensor.Info) (tensors []tensor.Info) {
	experts := map[string]int{}
	for _, t := range published {
		if module, rest, ok := strings.Cut(t.Name, ".experts."); ok && strings.HasSuffix(rest, ".down_proj.weight") {
			experts[module]++
		}
	}
	add := func(name string, shape ...int) {
		tensors = append(tensors, tensor.Info{Name: "model." + name, DType: tensor.F32, Shape: shape})
	}
	for _, t := range published {
		switch module, rest, isExpert := strings.Cut(t.Name, ".experts."); {
		case !isExpert:
			add(t.Name, t.Shape...)
		case rest == "0.down_proj.weight":
			add(module+".experts.gate_up_proj", experts[module], 2*t.Shape[1], t.Shape[0])
			add(module+".experts.down_proj", experts[module], t.Shape[0], t.Shape[1])
		}
	}
	return tensors
}

// writeParts fills the parts with finite values. Their checksums are true, since a conversion checks them.
func writeParts(path string, image formats.Image, parts []dcp.Part) error {
	noise := make([]byte, 1<<20)
	for i := range noise {
		noise[i] = byte(56 + rand.N(8))
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	write := func(data []byte, offset int64) {
		if err == nil {
			_, err = file.WriteAt(data, offset)
		}
	}
	crcs := make([]uint32, len(parts))
	for i, part := range parts {
		size := part.Box.Size.Elements() * part.Tensor.DType.Size()
		for done := 0; done < size; done += len(noise) {
			data := noise[:min(len(noise), size-done)]
			crcs[i] = crc32.Update(crcs[i], crc32.IEEETable, data)
			write(data, image.Offsets[i]+int64(done))
		}
	}
	for _, patch := range image.Frame(crcs) {
		write(patch.Data, patch.Offset)
	}
	return errors.Join(err, file.Close())
}
