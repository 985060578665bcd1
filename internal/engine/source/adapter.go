package source

import (
	"context"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lora"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/layouts/megatron"
	"github.com/moeckpt/moeckpt/tensor"
)

// ReadAdapter reads the adapter in a directory, whichever library saved it.
func ReadAdapter(ctx context.Context, dir layouts.Dir) (*lora.Adapter, error) {
	adapter, err := hf.ReadAdapter(ctx, dir)
	if adapter == nil && err == nil {
		adapter, err = megatron.ReadAdapter(dir)
	}
	if err != nil {
		return nil, err
	} else if adapter == nil {
		return nil, fmt.Errorf("%s is no LoRA adapter: it has neither peft's %s nor the adapters of Megatron-Bridge", dir.Path("."), lora.PeftConfigFile)
	}
	adapter.Path = dir.Path(".")
	return adapter, nil
}

// OpenAdapter opens an adapter that is to be merged into c. It is closed and watched with c.
func (c *Checkpoint) OpenAdapter(ctx context.Context, path string) (*lora.Adapter, error) {
	path, err := Locate(path)
	if err != nil {
		return nil, err
	}
	opened := map[tensor.File]bool{}
	for _, file := range c.dir.Opened() {
		opened[file] = true
	}
	adapter, err := ReadAdapter(ctx, c.dir.At(path))
	if err != nil {
		return nil, err
	}
	c.alsoReads(path, slices.DeleteFunc(c.dir.Opened(), func(file tensor.File) bool { return opened[file] })) // its settings too
	return adapter, nil
}
