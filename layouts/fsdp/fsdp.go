// Package fsdp reads what PyTorch saves of a sharded model: distributed checkpoints (DCP), sharded
// safetensors, and verl's files of DTensors. Each is a state dict in pieces, under Hugging Face's
// names or torchtitan's, with no config of its own.
package fsdp

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

const name = "fsdp"

// A Recogniser reads a state dict in Hugging Face's names as the model that config describes.
// hf.Recognise is one.
type Recogniser func(config *model.Config, tensors map[string]*shard.Stored) (*layouts.Checkpoint, error)

// New returns the layout, which is only read.
func New(recognise Recogniser) layouts.Layout { return &layout{recognise} }

type layout struct{ recognise Recogniser }

func (*layout) Name() string { return name }

func (*layout) Traits() layouts.Traits { return layouts.Traits{ReadOnly: true, AnyFamily: true} }

func (*layout) Detect(dir layouts.Dir) bool { return find(dir) != nil }

func (*layout) Place(*model.Model, layouts.Target) (*layouts.Output, error) {
	return nil, errors.New(name + " is only read; convert --to hf, from which its trainers start on any number of GPUs")
}

// FindConfig implements layouts.ConfigFinder: verl and Automodel save a config with the weights.
func (*layout) FindConfig(dir layouts.Dir) string {
	if found := find(dir); found != nil {
		for _, home := range []layouts.Dir{found.dir.Sub("huggingface"), found.dir.Sub(".hf_metadata"), found.dir, dir} {
			if home.Has("config.json") {
				return home.Path(".")
			}
		}
	}
	return ""
}

func (l *layout) Open(ctx context.Context, dir layouts.Dir, hints layouts.Hints) (*layouts.Checkpoint, error) {
	found := find(dir)
	if found == nil {
		return nil, fmt.Errorf("%s: not an FSDP checkpoint: it has no .metadata, shard-*.safetensors or model_world_size_*.pt", dir.Path("."))
	}
	s := &stateDict{where: found.dir.Path("."), config: hints.Config, tensors: map[string]*shard.Stored{}}
	if err := found.read(ctx, found.dir, s); err != nil {
		return nil, err
	}
	if err := s.toHuggingFace(); err != nil {
		return nil, fmt.Errorf("%s: %w", s.where, err)
	}
	c, err := l.recognise(s.config, s.tensors)
	if err != nil {
		return nil, fmt.Errorf("%s: %w%s", s.where, err, s.advice)
	}
	if c.Model.Spec == nil {
		c.Warnings = append(c.Warnings, s.unproved...)
	}
	if s.config == nil {
		c.Warnings = append(c.Warnings, s.where+" has no config, so nothing shows that the model is whole, and an export gets no config.json; give the model's with --config")
	}
	if s.lossy != "" {
		c.Warnings = append(c.Warnings, s.lossy)
	}
	c.Layout, c.Iteration, c.Lossy = name, found.step, s.lossy
	c.Warnings = slices.Concat(c.Warnings, s.warnings, found.warnings)
	c.Omitted = slices.Concat(c.Omitted, s.omitted, found.omitted)
	return c, nil
}
