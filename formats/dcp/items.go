package dcp

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	readers   = 16 // more than most machines' cores: on a network file system they wait
	batchSize = 256
)

// Opener returns the data file at a Location's Path. The caller keeps and closes the files.
type Opener func(path string) (tensor.File, error)

// ReadObject returns an object's value, as torchzip.Read would.
func ReadObject(object Object, open Opener) (any, error) {
	f, err := open(object.Path)
	if err != nil {
		return nil, err
	}
	value, err := torchzip.ReadRange(f, object.Offset, object.Length)
	if err != nil {
		return nil, fmt.Errorf("%w (object %q)", err, object.Name)
	}
	return value, nil
}

// chunkRef is a chunk by its indexes, and its offset in its file.
type chunkRef struct {
	tensor, chunk int
	offset        int64
}

// Views finds the chunks' elements: views[i][j] is tensors[i].Chunks[j], named as its tensor.
// It reads the headers of these chunks alone, and calls open once a file, from one goroutine.
func Views(tensors []*Tensor, open Opener) ([][]tensor.View, error) {
	views := make([][]tensor.View, len(tensors))
	for i, t := range tensors {
		views[i] = make([]tensor.View, len(t.Chunks))
	}
	batches, err := batchByFile(tensors, open)
	if err != nil {
		return nil, err
	}
	if err := workers.Each(context.Background(), readers, len(batches), func(i int) error { return batches[i].read(tensors, views) }); err != nil {
		return nil, err
	}
	return views, nil
}

// batch is some chunks of one file, in the order in which they lie there.
type batch struct {
	file   tensor.File
	chunks []chunkRef
}

// batchByFile keeps a file's batches together, so that few files are in use at a time.
func batchByFile(tensors []*Tensor, open Opener) ([]batch, error) {
	var paths []string
	byPath := map[string][]chunkRef{}
	for i, t := range tensors {
		for j, chunk := range t.Chunks {
			if byPath[chunk.Path] == nil {
				paths = append(paths, chunk.Path)
			}
			byPath[chunk.Path] = append(byPath[chunk.Path], chunkRef{i, j, chunk.Offset})
		}
	}
	var batches []batch
	for _, path := range paths {
		f, err := open(path)
		if err != nil {
			return nil, err
		}
		slices.SortFunc(byPath[path], func(a, b chunkRef) int { return cmp.Compare(a.offset, b.offset) })
		expectHeaders(f, tensors, byPath[path])
		for chunks := range slices.Chunk(byPath[path], batchSize) {
			batches = append(batches, batch{f, chunks})
		}
	}
	return batches, nil
}

// expectHeaders lets slow storage fetch both ends of many chunks' zips at once.
func expectHeaders(f tensor.File, tensors []*Tensor, chunks []chunkRef) {
	if !store.IsSlow(f) {
		return
	}
	const reach = 2 << 10 // what a TensorReader reads at a time
	var ends []store.Range
	for _, ref := range chunks {
		end := ref.offset + tensors[ref.tensor].Chunks[ref.chunk].Length
		ends = append(ends, store.Range{Start: ref.offset, End: ref.offset + reach}, store.Range{Start: end - reach, End: end + reach})
	}
	store.Expect(f, ends)
}

func (b batch) read(tensors []*Tensor, views [][]tensor.View) error {
	var reader torchzip.TensorReader
	for _, ref := range b.chunks {
		t := tensors[ref.tensor]
		chunk := &t.Chunks[ref.chunk]
		view, err := reader.Read(b.file, chunk.Offset, chunk.Length)
		if err != nil {
			return fmt.Errorf("%w (chunk %v of %q)", err, chunk.Box, t.Name)
		}
		if view.DType != t.DType || !view.Shape.Equal(chunk.Box.Size) {
			return fmt.Errorf("%s: %q: chunk %v is stored as %v %v, but %s says %v %v",
				b.file.Name(), t.Name, chunk.Box, view.DType, view.Shape, MetadataName, t.DType, chunk.Box.Size)
		}
		view.Name = t.Name
		views[ref.tensor][ref.chunk] = view
	}
	return nil
}
