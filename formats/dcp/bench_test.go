package dcp

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// layOutLarge lays out 500,000 small chunks: 1,000 tensors, each split over 500 files.
func layOutLarge() map[string]formats.Image {
	const keys, ranks = 1000, 500
	parts := make([]Part, keys)
	for i := range parts {
		name := fmt.Sprintf("decoder.layers.%d.mlp.experts.experts.linear_fc1.weight", i)
		parts[i].Tensor = tensor.Info{Name: name, DType: tensor.BF16, Shape: tensor.Shape{ranks, 4, 8}}
	}
	var w Writer
	images := map[string]formats.Image{}
	for rank := range ranks {
		for i := range parts {
			parts[i].Box = tensor.Whole(parts[i].Tensor.Shape).With(0, rank, 1)
		}
		path := fmt.Sprintf("__%d_0.distcp", rank)
		images[path] = must.Get(w.File(path, parts, nil))
	}
	images[MetadataName] = formats.Plain(must.Get(w.Metadata()))
	return images
}

func BenchmarkLayOut500kChunks(b *testing.B) {
	for b.Loop() {
		layOutLarge()
	}
}

// BenchmarkOpen500kChunks reads real files, 0.5 GB of them: the index, then every chunk's header.
func BenchmarkOpen500kChunks(b *testing.B) {
	dir := b.TempDir()
	for path, image := range layOutLarge() {
		data := make([]byte, image.Size)
		for _, patch := range image.Frame(make([]uint32, len(image.Offsets))) {
			copy(data[patch.Offset:], patch.Data)
		}
		if err := os.WriteFile(filepath.Join(dir, path), data, 0o644); err != nil {
			b.Fatal(err)
		}
	}
	for b.Loop() {
		pool := store.NewPool()
		open := func(path string) (tensor.File, error) { return pool.Open(filepath.Join(dir, path)) }
		m := must.Get(ReadMetadata(must.Get(open(MetadataName))))
		must.Get(Views(m.Tensors, open))
		pool.Close()
	}
}
