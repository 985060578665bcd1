package fsdp

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"

	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

var safetensorsFile = regexp.MustCompile(`^shard-\d+-model-\d+-of-\d+\.safetensors$`)

const (
	offsetsKey = "DCP_SHARDING_INFO"
	maxOffset  = 1 << 40
)

// readSafetensors reads torch's sharded safetensors, in which each rank's files hold its part of a
// tensor under the whole tensor's name. Whole shapes are not stored, so only the config can show that
// the last ranks are missing.
func readSafetensors(ctx context.Context, dir layouts.Dir, s *stateDict) error {
	files := list(dir).matching(safetensorsFile)
	ranks, err := eachFile(ctx, dir, files, safetensorsPieces)
	if err != nil {
		return err
	}
	if err := s.addPieces(ranks); err != nil {
		return err
	}
	last := files[len(files)-1]
	s.advice = "; if the config is this model's, a file after " + last + " is missing"
	s.unproved = []string{"sharded safetensors do not record whole shapes, and the family is unknown: check that " + last + " is the last rank's file"}
	if embedding := s.tensors["model.embed_tokens.weight"]; embedding != nil && len(embedding.Shape()) == 2 && s.config != nil {
		for axis, key := range []string{"vocab_size", "hidden_size"} {
			if want, ok := s.config.Get(key); ok && fmt.Sprint(want) != fmt.Sprint(embedding.Shape()[axis]) {
				return fmt.Errorf("%s: the embedding has shape %v, but %s is %v%s", s.where, embedding.Shape(), key, want, s.advice)
			}
		}
	}
	return nil
}

func safetensorsPieces(file tensor.File) ([]piece, error) {
	header, err := safetensors.Read(file)
	if err != nil {
		return nil, err
	}
	var parts map[string]struct {
		Offsets []int `json:"saved_offsets"`
	}
	if err := json.Unmarshal([]byte(header.Metadata[offsetsKey]), &parts); err != nil {
		return nil, fmt.Errorf("%s: its header has no valid %s, which says where each part lies: %w", file.Name(), offsetsKey, err)
	}
	pieces := make([]piece, len(header.Tensors))
	for i, view := range header.Tensors {
		part, listed := parts[view.Name]
		if !listed || len(part.Offsets) != len(view.Shape) || slices.ContainsFunc(part.Offsets, func(n int) bool { return n < 0 || n > maxOffset }) {
			return nil, fmt.Errorf("%v: %s gives the offsets %v for shape %v", view, offsetsKey, part.Offsets, view.Shape)
		}
		pieces[i].Chunk = shard.Chunk{Box: tensor.Box{Start: part.Offsets, Size: view.Shape}, View: view}
	}
	return pieces, nil
}
