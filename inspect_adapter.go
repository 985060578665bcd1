package moeckpt

import (
	"context"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Adapter describes a LoRA adapter.
type Adapter struct {
	// Format is "peft" or "Megatron-Bridge". Base is the model that it was trained on, as it was named then.
	Format string `json:"format"`
	Base   string `json:"base,omitempty"`
	// Rank and Alpha are the defaults. Features names the settings that vary them, or the merge.
	Rank     int      `json:"rank"`
	Alpha    float64  `json:"alpha"`
	Features []string `json:"features"`
	Modules  []string `json:"modules"`
}

func inspectAdapter(ctx context.Context, path string) (*Inspection, error) {
	path, err := source.Locate(path)
	if err != nil {
		return nil, err
	}
	dir := layouts.OpenDir(path)
	defer dir.Close()
	a, err := source.ReadAdapter(ctx, dir)
	if err != nil {
		return nil, err
	}
	in := &Inspection{
		Description: Description{Path: path, Layout: "lora"}, Adapter: &Adapter{a.Format, a.Base, a.Rank, a.Alpha, orEmpty(a.Features), orEmpty(a.Modules)},
		DTypes: map[tensor.DType]int64{}, Carried: []string{}, Omitted: []layouts.Omission{}, Assets: []string{}, Problems: []string{},
	}
	if a.Unsupported != nil {
		in.Problems = append(in.Problems, a.Unsupported.Error())
	}
	var views []tensor.View
	for _, name := range slices.Sorted(maps.Keys(a.Tensors)) {
		in.Parameters, views = in.Parameters+int64(a.Tensors[name].Shape().Elements()), append(views, shard.Views(a.Tensors[name])...)
	}
	in.addStored(views)
	in.TotalBytes = in.Bytes
	return in, nil
}
