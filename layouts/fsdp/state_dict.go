package fsdp

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/omit"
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
	// lossy says how the model in Hugging Face's names computes something else, if it does.
	lossy string
	// unproved holds the warnings to give if no known family can show that the tensors are whole.
	unproved []string
	// advice is added to the error if the tensors do not fit their family.
	advice string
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
