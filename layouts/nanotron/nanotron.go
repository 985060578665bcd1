// Package nanotron owns nanotron's checkpoints, for its two MoE models: Qwen2-MoE and llamoe, the
// dMoE example.
//
// A checkpoint is one step's directory. The directory above it may name a step in latest.txt.
//
//	config.yaml                the run's settings
//	model_config.json          its model.model_config again; the trainer recognises a checkpoint by this file
//	checkpoint_metadata.json   the format version and the step
//	model/NAME/FILE            one safetensors file for each parameter and each rank that shards it
//	optimizer/ lr_scheduler/ random/
//
// NAME is the parameter's name up to its last dot, with slashes for dots. Each file holds one
// tensor, "data". A shard's metadata says which slices of the whole parameter it holds.
package nanotron

import "github.com/moeckpt/moeckpt/layouts"

// Layout reads and writes nanotron checkpoints.
var Layout layouts.Layout = layout{}

type layout struct{}

const (
	latestFile      = "latest.txt"
	runConfigFile   = "config.yaml"
	modelConfigFile = "model_config.json"
	metadataFile    = "checkpoint_metadata.json"
	weightsDir      = "model"
	tensorKey       = "data"
)

func (layout) Name() string { return "nanotron" }

func (layout) Traits() layouts.Traits { return layouts.Traits{Trainer: "nanotron"} }

func (layout) Detect(dir layouts.Dir) bool {
	return dir.Has(latestFile) || dir.Has(weightsDir+"/model/decoder") || dir.Has(modelConfigFile) && dir.Has(metadataFile)
}
