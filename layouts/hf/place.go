package hf

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// Writes to one file take a lock, so by default a model is cut into enough shards to keep every
// writer busy, as long as they stay between these sizes.
const (
	wantedShards = 32
	leastShard   = 32 << 20
	mostShard    = 5_000_000_000
)

func (l layout) Place(m *model.Model, target layouts.Target) (*layouts.Output, error) {
	if err := cmp.Or(target.Allow(l.Name(), "max-shard-size"), m.Require()); err != nil {
		return nil, err
	}
	config, err := outputConfig(m, target.Source)
	if err != nil {
		return nil, err
	}
	out := &layouts.Output{Dialect: target.Dialect}
	metadata := map[string]string{"format": "pt"}
	placements, err := l.placements(m, config, metadata, out)
	if err != nil {
		return nil, err
	}
	tensors, err := m.Values.Tensors(placements)
	if err != nil {
		return nil, err
	}
	if err := addShards(out, tensors, metadata); err != nil {
		return nil, err
	}
	if config != nil {
		out.Files = append(out.Files, shard.TextFile(configFile, config.Bytes()))
		if target.Source != nil && !isHF(target.Source) {
			out.Warnings = append(out.Warnings, exportWarnings(config, target.Source.Assets)...)
		}
	}
	return out, nil
}

// outputConfig returns the config that matches the weights, or nil if a plain model has none.
func outputConfig(m *model.Model, source *layouts.Checkpoint) (config *model.Config, err error) {
	if config = m.Config; m.Spec != nil {
		if config, err = model.ConfigFor(m.Spec, m.Config); err != nil {
			return nil, err
		}
		config = announceCarriedMTP(m, config)
	}
	if config = config.Without(weightsKey); config.Unquantised() != config && !m.Quantised() {
		config = config.Unquantised()
	}
	// A config that came with these very weights keeps its dtype. Any other may be out of date.
	if embedding := m.Values[model.Param{Role: model.Embedding}.String()]; embedding != nil && !isHF(source) {
		config = config.WithDType(embedding.DType())
	}
	return config, nil
}

func isHF(c *layouts.Checkpoint) bool {
	return c != nil && (c.Layout == Published.Name() || c.Layout == Fused.Name())
}

// placements states the tensors, marks them in metadata, and adds its warnings to out.
func (l layout) placements(m *model.Model, config *model.Config, metadata map[string]string, out *layouts.Output) ([]shard.Placement, error) {
	var names model.Names
	if m.Spec != nil {
		names, _ = config.Names() // the family is known
		names = m.Published(names)
		if err := checkMTPNames(m.Spec, names, config.Family()); err != nil {
			return nil, err
		}
	}
	if !l.fused {
		out.Warnings = quantisationWarnings(m, names.Experts)
		return m.Placements(names)
	}
	if metadata[layoutKey] = l.Name(); m.StackedMTP {
		metadata[stackedMTPKey] = "true"
	}
	if m.Spec != nil {
		out.Warnings = quantisationWarnings(m, model.Fused)
		if slices.ContainsFunc(m.Spec.Layers, func(layer model.Layer) bool { return layer.MoE.Experts > 0 }) {
			out.Warnings = append(out.Warnings, fusedWarning(names.Experts))
		}
		return m.Placements(names.Fused())
	}
	placements, published, err := fusePlain(m)
	out.Warnings = []string{fusedWarning(model.PerExpert)}
	if metadata[styleKey] = string(published); published == transposedStyle {
		out.Warnings = []string{"the family is unknown, so gate_up_proj is only transposed: its gate and up rows keep the order of its columns"}
	}
	return placements, err
}

// addShards deals the tensors, in order, into safetensors files, with an index if there are several.
func addShards(out *layouts.Output, tensors []shard.Tensor, metadata map[string]string) error {
	var total int64
	for _, t := range tensors {
		total += t.Size()
	}
	shards := cut(tensors, cmp.Or(out.Dialect.MaxShardSize, min(max(total/wantedShards, leastShard), mostShard)))
	files, weightMap := make([]shard.File, len(shards)), make(map[string]string, len(tensors))
	for i, held := range shards {
		files[i] = shard.File{Path: singleFile, Tensors: held}
		if len(shards) > 1 {
			files[i].Path = fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, len(shards))
		}
		for _, t := range held {
			if weightMap[t.Name] != "" {
				return fmt.Errorf("%s is carried, but the model has a tensor of that name too", t.Name)
			}
			weightMap[t.Name] = files[i].Path
		}
	}
	err := workers.Each(context.Background(), cores.Count(), len(files), func(i int) (err error) {
		if files[i].Image, err = safetensors.Image(shard.Infos(files[i].Tensors), metadata); err != nil {
			return fmt.Errorf("%s: %w", files[i].Path, err)
		}
		return nil
	})
	if err != nil {
		return err
	}
	out.Marker, out.Files = singleFile, append(out.Files, files...)
	if len(shards) == 1 {
		return nil
	}
	text, err := json.MarshalIndent(index{fmt.Appendf(nil, `{"total_size": %d}`, total), weightMap}, "", "  ")
	out.Marker, out.Files = indexFile, append(out.Files, shard.TextFile(indexFile, append(text, '\n')))
	return err
}

// cut starts a new shard whenever the next tensor would not fit. A tensor above the limit gets its own.
func cut(tensors []shard.Tensor, limit int64) [][]shard.Tensor {
	var shards [][]shard.Tensor
	start, size := 0, int64(0)
	for i, t := range tensors {
		if i > start && size+t.Size() > limit {
			shards = append(shards, tensors[start:i])
			start, size = i, 0
		}
		size += t.Size()
	}
	return append(shards, tensors[start:])
}
