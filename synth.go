package moeckpt

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/moeckpt/moeckpt/internal/engine/conversion"
	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// SynthOptions say what random checkpoint to write.
type SynthOptions struct {
	// Like is one of model.PresetNames, or the path of a config.json.
	Like string
	// Layers cuts the model short; 0 keeps them all.
	Layers int
	Seed   uint64
	// Sparse writes headers over holes, for planning at full size on a small disk.
	Sparse       bool
	MaxShardSize int64
	RunOptions
}

// Synth writes a Hugging Face checkpoint with a real model's shapes and random weights.
func Synth(ctx context.Context, dst string, o SynthOptions) (*Summary, error) {
	writing, err := o.resolve()
	if err != nil {
		return nil, err
	}
	config, err := synthConfig(o.Like)
	if err != nil {
		return nil, err
	}
	m, err := model.Random(config, o.Layers, o.Seed)
	if err != nil {
		return nil, err
	}
	output, err := hf.Published.Place(m, layouts.Target{Dialect: layouts.Dialect{MaxShardSize: o.MaxShardSize}})
	if err != nil {
		return nil, err
	}
	plan, err := shard.NewPlan(m.Values, output.Files)
	if err != nil {
		return nil, err
	}
	if writing.Manifest, err = conversion.NewManifest(hf.Published, output); err != nil {
		return nil, err
	}
	writing.Sparse, writing.Settings = o.Sparse, fmt.Sprint(o.Seed, o.Sparse, string(m.Config.Bytes()))
	summary := &Summary{Destination: Description{dst, hf.Published.Name(), m.Config.Family(), output.Grid, output.Dialect}}
	if err := summary.write(ctx, plan, writing, o.DryRun); err != nil {
		return nil, err
	}
	return summary, nil
}

func synthConfig(like string) (*model.Config, error) {
	if like == "" {
		return nil, errors.New("name a model or a config.json with --like; models: " + strings.Join(model.PresetNames(), " "))
	}
	config, err := model.Preset(like)
	path, errPath := source.Locate(like)
	if looksLikePath := strings.Contains(like, "/") || filepath.Ext(like) == ".json"; err == nil || errPath != nil && !looksLikePath {
		return config, err
	} else if errPath != nil {
		return nil, errPath
	}
	return source.ReadConfig(path)
}
