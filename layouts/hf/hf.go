// Package hf owns Hugging Face checkpoints: finding their files, reading them as a model, and
// writing a model as safetensors shards, with the experts either as published or fused.
package hf

import (
	"context"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

// The two layouts. Either opens both, and says in Checkpoint.Layout which it found.
var (
	// Published stores each family as its makers do.
	Published layouts.Layout = layout{}
	// Fused stacks a layer's experts as gate_up_proj [E, 2I, H] and down_proj [E, H, I].
	Fused layouts.Layout = layout{fused: true}
)

const (
	configFile = "config.json"
	singleFile = "model.safetensors"
	indexFile  = singleFile + indexSuffix

	indexSuffix = ".index.json"

	// weightsKey is the config key that names the file of weights, if it is none of the usual ones.
	weightsKey = "transformers_weights"

	// layoutKey marks fused files in their safetensors metadata, with the name of the layout.
	layoutKey = "moeckpt.layout"
)

type layout struct{ fused bool }

func (l layout) Name() string {
	if l.fused {
		return "hf-fused"
	}
	return "hf"
}

func (layout) Traits() layouts.Traits { return layouts.Traits{Published: true} }

func (layout) Detect(dir layouts.Dir) bool {
	if isFile(dir) {
		return true
	}
	found, err := list(dir)
	// A config beside subdirectories may have been left in another framework's checkpoint.
	return err == nil && (slices.ContainsFunc(found.files, looksPublished) || slices.Contains(found.files, configFile) && len(found.folders) == 0)
}

func (l layout) Open(ctx context.Context, dir layouts.Dir, hints layouts.Hints) (*layouts.Checkpoint, error) {
	home := dir
	if isFile(dir) {
		home = dir.Sub("..")
	}
	src := &source{where: dir.Path("."), configName: "the config", config: hints.Config, saidFused: l.fused}
	own, configErr := ReadConfig(home, configFile)
	weights, err := readWeights(ctx, dir, own)
	if err != nil {
		return nil, err
	}
	src.tensors, src.metadata = weights.tensors, weights.metadata
	// A file that was named by itself may have nothing to do with the model beside it.
	atHome := !isFile(dir) || home.Has(configFile) && weights.holdModel()
	if atHome && home.Has(configFile) {
		if configErr != nil {
			return nil, configErr
		}
		src.config, src.configName = own, home.Path(configFile)
	}
	if atHome && home.Has(ModelOptFile) && src.config != nil && src.config.Unquantised() == src.config && src.tensors.lookQuantised() {
		if src.config, err = withModelOptFile(src.config, home); err != nil {
			return nil, err
		}
	}
	checkpoint, err := src.recognise(hints.Plain)
	if err != nil {
		return nil, err
	}
	if weights.unmet != nil && checkpoint.Model.Spec == nil {
		return nil, fmt.Errorf("%w; download the index and the shards again", weights.unmet) // nothing else says what the model needs
	} else if weights.unmet != nil {
		src.warn("%v; the model is whole without it", weights.unmet)
	}
	checkpoint.Warnings = append(checkpoint.Warnings, weights.warnings...)
	checkpoint.Omitted = append(checkpoint.Omitted, weights.omitted...)
	if atHome {
		assets, strays, err := sortFiles(home, weights.files)
		if err != nil {
			return nil, err
		}
		checkpoint.Assets, checkpoint.Omitted = assets, append(checkpoint.Omitted, strays...)
	}
	return checkpoint, nil
}

func isFile(dir layouts.Dir) bool {
	info, err := dir.Stat(".")
	return err == nil && info.Mode().IsRegular()
}

// ReadConfig reads a config.json, and names the file in its errors.
func ReadConfig(dir layouts.Dir, name string) (*model.Config, error) {
	data, err := dir.ReadFile(name)
	if err != nil {
		return nil, err
	}
	config, err := model.ParseConfig(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir.Path(name), err)
	}
	return config, nil
}
