package fsdp

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A piece is one rank's part of a tensor of the given shape.
type piece struct {
	shard.Chunk
	shape tensor.Shape
}

// eachFile reads headers in parallel: there is one for each rank, often on a network file system.
func eachFile[T any](ctx context.Context, dir layouts.Dir, names []string, read func(tensor.File) (T, error)) ([]T, error) {
	return workers.Collect(ctx, store.InFlight, len(names), func(i int) (none T, err error) {
		file, err := dir.Open(names[i])
		if err != nil {
			return none, err
		}
		return read(file)
	})
}

// addPieces joins the pieces of all ranks by name. Where they record no shape, it is the least that holds them all.
func (s *stateDict) addPieces(ranks [][]piece) error {
	byName := map[string][]piece{}
	for _, pieces := range ranks {
		for _, p := range pieces {
			byName[p.View.Name] = append(byName[p.View.Name], p)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		pieces := byName[name]
		first := pieces[0]
		extent := make(tensor.Shape, len(first.Box.Size))
		var chunks []shard.Chunk
		for _, p := range pieces {
			if !p.shape.Equal(first.shape) || len(p.Box.Size) != len(extent) {
				return fmt.Errorf("%v and %v are parts of tensors of different shapes; the files are not of one save", first.View, p.View)
			}
			if chunks = append(chunks, p.Chunk); p.Box.Size.Elements() > 0 {
				for axis := range extent {
					extent[axis] = max(extent[axis], p.Box.End(axis))
				}
			}
		}
		if first.shape != nil {
			extent = first.shape
		}
		if err := extent.Check(); err != nil {
			return fmt.Errorf("%v: %w", first.View, err)
		}
		chunks = slices.DeleteFunc(chunks, func(c shard.Chunk) bool { return c.Box.Size.Elements() == 0 && extent.Elements() > 0 })
		if err := s.add(name, extent, chunks); err != nil {
			return err
		}
	}
	return nil
}
