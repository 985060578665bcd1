package rules_test

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

type (
	stateDict = map[string]tensor.Block
	set       = map[string]string
)

// route is the flags of one conversion. With no target, it is a reshard.
type route struct {
	from, to, config string
	grid             layouts.Grid
	set              set
}

func (r route) try(t testing.TB, src string) (string, error) {
	dst := filepath.Join(t.TempDir(), "out")
	options := moeckpt.ConvertOptions{To: r.to, Grid: r.grid}
	options.NoSync = true
	options.From, options.Config, options.Set = r.from, r.config, r.set
	run := moeckpt.Convert
	if r.to == "" {
		run = moeckpt.Reshard
	}
	_, err := run(t.Context(), src, dst, options)
	return dst, err
}

func (r route) run(t testing.TB, src string) string {
	t.Helper()
	return must.Get(r.try(t, src))
}

// foreign strips an output of what a trainer would not have saved.
func foreign(t testing.TB, dir string) string {
	must.OK(t, os.Remove(filepath.Join(dir, "moeckpt.json")))
	must.OK(t, os.RemoveAll(filepath.Join(dir, "moeckpt")))
	return dir
}

func ruleFile(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "r.yaml")
	must.OK(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// labelled returns tensors whose elements count up from 1000 times the tensor's place among the names.
func labelled(shapes map[string]tensor.Shape) stateDict {
	tensors := stateDict{}
	for i, name := range slices.Sorted(maps.Keys(shapes)) {
		values := make([]float32, shapes[name].Elements())
		for j := range values {
			values[j] = float32(1000*i + j)
		}
		tensors[name] = kernels.FloatBlock(values, shapes[name])
	}
	return tensors
}

func writeSafetensors(t testing.TB, path string, tensors stateDict) string {
	var infos []tensor.Info
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		infos = append(infos, tensor.Info{Name: name, DType: tensors[name].DType, Shape: tensors[name].Shape})
	}
	image := must.Get(safetensors.Image(infos, nil))
	data := make([]byte, image.Size)
	for _, patch := range image.Frame(nil) {
		copy(data[patch.Offset:], patch.Data)
	}
	for i, info := range infos {
		copy(data[image.Offsets[i]:], tensors[info.Name].Data)
	}
	must.OK(t, os.WriteFile(path, data, 0o600))
	return path
}

func sourceFile(t testing.TB, tensors stateDict) string {
	return writeSafetensors(t, filepath.Join(t.TempDir(), "model.safetensors"), tensors)
}

// read returns the tensors of the files in dir that match a glob, using nothing but their containers.
func read(t testing.TB, dir, glob string, keys ...string) stateDict {
	t.Helper()
	files := layouts.OpenDir(dir)
	defer files.Close()
	var views []tensor.View
	for _, path := range must.Get(filepath.Glob(filepath.Join(dir, glob))) {
		file := must.Get(files.Open(must.Get(filepath.Rel(dir, path))))
		if filepath.Ext(path) == ".safetensors" {
			views = append(views, must.Get(safetensors.Read(file)).Tensors...)
			continue
		}
		state, _ := pickle.Get[*pickle.Object](must.Get(torchzip.Read(file)), keys...)
		for _, entry := range state.Dict.Entries {
			views = append(views, entry.Value.(tensor.View))
		}
	}
	if len(views) == 0 {
		t.Fatalf("%s has no tensors in %s", dir, glob)
	}
	tensors := stateDict{}
	for _, view := range views {
		tensors[view.Name] = must.Get(shard.Load(shard.StoredView(view), view.DType))
	}
	return tensors
}

func readHF(t testing.TB, dir string) stateDict {
	t.Helper()
	return read(t, dir, "model*.safetensors")
}

func wantSame(t testing.TB, got, want stateDict) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("tensors differ (-want +got):\n%.2000s", diff)
	}
}
