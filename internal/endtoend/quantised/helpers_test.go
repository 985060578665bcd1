// Package quantised_test holds the number formats and the merging of adapters to what the libraries wrote.
package quantised_test

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

type (
	edits   = moeckpt.Edits
	options = moeckpt.ConvertOptions
	tensors = map[string]tensor.Block
	object  = map[string]any
)

func try(t *testing.T, src string, o options) (string, *moeckpt.Summary, error) {
	dst := filepath.Join(t.TempDir(), "out")
	if o.NoSync, o.Device, o.Jobs = true, "cpu", 1; o.To == "" {
		o.To = "hf"
	}
	summary, err := moeckpt.Convert(t.Context(), src, dst, o)
	return dst, summary, err
}

func convert(t *testing.T, src string, o options) string {
	t.Helper()
	dst, summary, err := try(t, src, o)
	if err != nil && summary != nil {
		t.Log(summary.Verification.Findings)
	}
	must.OK(t, err)
	return dst
}

// load reads the tensors of a checkpoint or an adapter, with no regard to what they mean.
func load(path string) tensors {
	dir, all := layouts.OpenDir(path), tensors{}
	defer dir.Close()
	for _, file := range must.Get(filepath.Glob(filepath.Join(path, "*model*.safetensors"))) {
		for _, view := range must.Get(safetensors.Read(must.Get(dir.Open(filepath.Base(file))))).Tensors {
			all[view.Name] = must.Get(shard.Load(shard.StoredView(view), view.DType))
		}
	}
	return all
}

func save(t *testing.T, path string, all tensors) {
	var infos []tensor.Info
	for _, name := range slices.Sorted(maps.Keys(all)) {
		infos = append(infos, tensor.Info{Name: name, DType: all[name].DType, Shape: all[name].Shape})
	}
	image := must.Get(safetensors.Image(infos, nil))
	data := make([]byte, image.Size)
	for _, piece := range image.Frame(nil) {
		copy(data[piece.Offset:], piece.Data)
	}
	for i, info := range infos {
		copy(data[image.Offsets[i]:], all[info.Name].Data)
	}
	must.OK(t, os.WriteFile(path, data, 0o600))
}

func readJSON(t *testing.T, path string) (settings object) {
	must.OK(t, json.Unmarshal(must.Get(os.ReadFile(path)), &settings))
	return settings
}

// altered returns a copy of a model or an adapter, with its config and tensors changed.
func altered(t *testing.T, src string, change func(config object, all tensors)) string {
	prefix, dst := "", t.TempDir()
	if _, err := os.Stat(filepath.Join(src, "adapter_config.json")); err == nil {
		prefix = "adapter_"
	}
	config, all := readJSON(t, filepath.Join(src, prefix+"config.json")), load(src)
	change(config, all)
	must.OK(t, os.WriteFile(filepath.Join(dst, prefix+"config.json"), must.Get(json.Marshal(config)), 0o600))
	save(t, filepath.Join(dst, prefix+"model.safetensors"), all)
	return dst
}

// unknown returns a copy of a model under a family that moeckpt does not know.
func unknown(t *testing.T, src string) string {
	return altered(t, src, func(config object, _ tensors) { config["model_type"] = "unheard_of" })
}

func wantSame(t *testing.T, what string, got, want tensors) {
	t.Helper()
	if len(got) != len(want) || len(want) == 0 {
		t.Errorf("%s: %d tensors, want %d", what, len(got), len(want))
	}
	for _, name := range slices.Sorted(maps.Keys(want)) {
		if a, b := got[name], want[name]; a.DType != b.DType || !a.Shape.Equal(b.Shape) || string(a.Data) != string(b.Data) {
			t.Errorf("%s: %s, %v %v, is not the library's %v %v", what, name, a.DType, a.Shape, b.DType, b.Shape)
			return
		}
	}
}

var floats = kernels.Floats

func setFloats(t *testing.T, b tensor.Block, values []float32) {
	must.OK(t, kernels.Copy(b, kernels.FloatBlock(values, b.Shape)))
}
