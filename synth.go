package moeckpt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/moeckpt/moeckpt/internal/engine/conversion"
	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/layouts/megatron"
	"github.com/moeckpt/moeckpt/model"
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
	// WithOptimizer adds random training state, as after Dialect.Iteration steps or else one.
	WithOptimizer bool
	// To names the layout: hf by default, or megatron-dist with WithOptimizer.
	To      string
	Grid    layouts.Grid
	Dialect layouts.Dialect
	RunOptions
}

// Synth writes a checkpoint with a real model's shapes and random weights.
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
	to, target := hf.Published.Name(), layouts.Target{Grid: o.Grid, Dialect: o.Dialect}
	target.Dialect.MaxShardSize = cmp.Or(o.MaxShardSize, o.Dialect.MaxShardSize)
	if o.WithOptimizer {
		to = megatron.Dist.Name()
	}
	layout, err := source.LookupLayout(cmp.Or(o.To, to))
	if err != nil {
		return nil, err
	}
	if trained := m; o.WithOptimizer {
		if conversion.MTPObstacle(layout, m.Spec, target) != "" {
			trained, _, _ = m.SplitMTP() // The model has a config, and so a family.
		}
		target.Training = model.RandomTraining(trained, cmp.Or(o.Dialect.Iteration, 1), o.Seed)
	}
	c, err := conversion.Synthetic(m, layout, target)
	if err != nil {
		return nil, err
	}
	writing.Manifest, writing.Sparse, writing.Settings = c.Manifest(), o.Sparse, fmt.Sprint(o.Seed, o.Sparse, string(m.Config.Bytes()))
	summary := &Summary{
		Destination: Description{dst, layout.Name(), m.Config.Family(), c.Output.Grid, c.Output.Dialect},
		Training:    accountOf(c.Training), Warnings: c.Output.Warnings,
	}
	if err := summary.write(ctx, c.Plan, writing, o.DryRun); err != nil {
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
