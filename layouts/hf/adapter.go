package hf

import (
	"context"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lora"
	"github.com/moeckpt/moeckpt/layouts"
)

var adapterWeights = []string{"adapter_model.safetensors", "adapter_model.safetensors" + indexSuffix, "adapter_model.bin"}

// ReadAdapter reads the adapter that peft saved in a directory, or beside a file. It returns nil if there is none.
func ReadAdapter(ctx context.Context, dir layouts.Dir) (*lora.Adapter, error) {
	if isFile(dir) {
		dir = dir.Sub("..")
	}
	i := slices.IndexFunc(adapterWeights, dir.Has)
	if i < 0 && !dir.Has(lora.PeftConfigFile) {
		return nil, nil
	}
	config, err := dir.ReadFile(lora.PeftConfigFile)
	if err != nil {
		return nil, err
	}
	weights, err := readFiles(ctx, dir, adapterWeights[max(i, 0)])
	if err != nil {
		return nil, err
	} else if weights.unmet != nil {
		return nil, weights.unmet
	}
	adapter, err := lora.Peft(config, weights.tensors)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir.Path("."), err)
	}
	return adapter, nil
}
