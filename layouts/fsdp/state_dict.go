package fsdp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func omission(rule, name string, bytes int64) layouts.Omission {
	return layouts.Omission{Rule: rule, Name: name, Bytes: bytes, Optimizer: rule == omit.OptimizerState}
}

// A stateDict is the whole tensors that the ranks' pieces make up.
type stateDict struct {
	where    string
	config   *model.Config
	tensors  map[string]*shard.Stored
	omitted  []layouts.Omission
	warnings []string
	// lossy is Checkpoint.Lossy.
	lossy string
	// unproved says what only a known family could prove, and advice what to suspect if that proof fails.
	unproved []string
	advice   string
}

// wrappers are the modules that torch.compile, activation checkpointing and FSDP put into names.
var wrappers = strings.NewReplacer("_orig_mod.", "", "_checkpoint_wrapped_module.", "", "_fsdp_wrapped_module.", "")

// add proves that the chunks tile a tensor.
func (s *stateDict) add(name string, shape tensor.Shape, chunks []shard.Chunk) (err error) {
	if name = wrappers.Replace(name); s.tensors[name] != nil {
		return fmt.Errorf("%s: %s is stored twice", s.where, name)
	}
	if s.tensors[name], err = shard.NewStored(shape, chunks); err != nil {
		return fmt.Errorf("%s: %s: %w", s.where, name, err)
	}
	return nil
}

func (s *stateDict) omit(rule, name string) {
	stored := s.tensors[name]
	s.omitted = append(s.omitted, omission(rule, name, tensor.Info{DType: stored.DType(), Shape: stored.Shape()}.Size()))
	delete(s.tensors, name)
}

func (s *stateDict) names() []string { return slices.Sorted(maps.Keys(s.tensors)) }

// toHuggingFace renames the tensors where the trainer has names of its own.
func (s *stateDict) toHuggingFace() error {
	switch {
	case len(s.tensors) == 0:
		return errors.New("holds no weights; name the directory that the model was saved in, not the optimizer's")
	case s.tensors["embedding.word_embeddings.weight"] != nil:
		return errors.New("has Megatron's names but no metadata.json, so the save or the copy did not finish, or it is not in --ckpt-format torch_dist")
	case s.tensors[titanEmbedding] != nil:
		return s.fromTitan()
	}
	for _, head := range []string{"score.weight", "classifier.weight", "v_head.summary.weight"} {
		if s.tensors[head] != nil {
			s.warnings = append(s.warnings, head+" is the value head of a critic or reward model")
			s.advice = "; " + head + " is the value head of a critic or reward model, which is no language model; name the actor's checkpoint"
		}
	}
	return nil
}

// eachFile reads headers in parallel: there is one for each rank, often on a network file system.
func eachFile[T any](ctx context.Context, dir layouts.Dir, names []string, read func(tensor.File) (T, error)) ([]T, error) {
	results := make([]T, len(names))
	return results, workers.Each(ctx, store.InFlight, len(names), func(i int) error {
		file, err := dir.Open(names[i])
		if err == nil {
			results[i], err = read(file)
		}
		return err
	})
}

// A piece is one rank's part of a tensor of the given shape.
type piece struct {
	shard.Chunk
	shape tensor.Shape
}

// addPieces joins the pieces of all ranks by name. A piece of no shape leaves that to their extent.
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
