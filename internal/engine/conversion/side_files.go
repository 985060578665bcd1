package conversion

import (
	"fmt"
	"path"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Where an output keeps what its layout has no place for. moeckpt.json records these paths.
const (
	sideConfig  = "moeckpt/config.json"
	sideCarried = "moeckpt/carried.safetensors"
	sideAssets  = "moeckpt/assets"
)

// sideFiles returns the files that hold what a layout's output does not, and records them in the manifest.
func sideFiles(m *manifest.Manifest, values shard.Values, aside []string, mtp []shard.Placement, config *model.Config, assets []layouts.Asset, published bool) ([]shard.File, error) {
	var files []shard.File
	if !published && config != nil {
		m.Config, files = sideConfig, append(files, shard.TextFile(sideConfig, config.Bytes()))
	}
	if !published && len(assets) > 0 {
		m.Assets = sideAssets
	}
	for _, asset := range assets {
		files = append(files, shard.CopiedFile(path.Join(m.Assets, asset.Path), asset.File))
	}
	if len(aside)+len(mtp) == 0 {
		return files, nil
	}
	placements := make([]shard.Placement, len(aside))
	for i, name := range aside {
		if values[name] == nil {
			return nil, fmt.Errorf("the layout sets aside %s, which the model does not have", name)
		}
		placements[i] = shard.Placement{Name: name, Expr: shard.Param(name, values[name].Shape())}
	}
	m.Carried = sideCarried
	carried, err := values.File(sideCarried, append(placements, mtp...), func(tensors []tensor.Info) (formats.Image, error) {
		return safetensors.Image(tensors, map[string]string{"format": "pt"})
	})
	return append(files, carried), err
}
