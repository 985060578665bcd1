package megatron_test

import (
	"encoding/json"
	"hash/crc32"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

type (
	options = moeckpt.ConvertOptions
	grid    = layouts.Grid
	dialect = layouts.Dialect
)

var denseFamilies = []string{"llama", "qwen2", "qwen3"}

func twin(t testing.TB, family string) string {
	if family == "llamoe" {
		return fixtures.Path(t, "nanotron/llamoe-logical")
	}
	if slices.Contains(denseFamilies, family) {
		return fixtures.Path(t, "dense/hf/"+family)
	}
	return fixtures.Path(t, "hf/"+family)
}

// variant returns a random model with a twin's config, changed as given.
func variant(t testing.TB, family string, changes map[string]any) string {
	t.Helper()
	return variantOf(t, twin(t, family), changes)
}

func variantOf(t testing.TB, dir string, changes map[string]any) string {
	t.Helper()
	var config map[string]any
	must.Do(json.Unmarshal(must.Get(os.ReadFile(filepath.Join(dir, "config.json"))), &config))
	maps.Copy(config, changes)
	like, dst := filepath.Join(t.TempDir(), "config.json"), filepath.Join(t.TempDir(), "model")
	must.Do(os.WriteFile(like, must.Get(json.Marshal(config)), 0o644))
	must.Get(moeckpt.Synth(t.Context(), dst, moeckpt.SynthOptions{Like: like, RunOptions: moeckpt.RunOptions{NoSync: true}}))
	return dst
}

// tryConvert reshards if no layout is named.
func tryConvert(t testing.TB, src string, o options) (string, error) {
	dst, convert := filepath.Join(t.TempDir(), "out"), moeckpt.Convert
	if o.NoSync = true; o.To == "" {
		convert = moeckpt.Reshard
	}
	_, err := convert(t.Context(), src, dst, o)
	return dst, err
}

func convert(t testing.TB, src string, o options) string {
	t.Helper()
	dst, err := tryConvert(t, src, o)
	if err != nil {
		t.Fatal(err)
	}
	return dst
}

// foreign strips an output of ours down to what the framework would have written.
func foreign(dir string) string {
	must.Do(os.Remove(filepath.Join(dir, "moeckpt.json")))
	must.Do(os.RemoveAll(filepath.Join(dir, "moeckpt")))
	return dir
}

func open(t *testing.T, path, config string) *moeckpt.Checkpoint {
	t.Helper()
	c, err := moeckpt.Open(t.Context(), path, moeckpt.OpenOptions{Config: config})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	return c
}

func compare(t *testing.T, a, b *moeckpt.Checkpoint, o verify.Options) *verify.Report {
	t.Helper()
	subject := func(c *moeckpt.Checkpoint) *verify.Subject {
		return &verify.Subject{Name: c.Path, Model: c.Model, Ranks: c.Ranks}
	}
	o.Tokens = 16
	report, err := verify.Run(t.Context(), subject(a), subject(b), o)
	if err != nil {
		t.Fatal(err)
	}
	return report
}

// wantSame requires equal architectures, equal tensors and an equal forward pass.
func wantSame(t *testing.T, a, b *moeckpt.Checkpoint, o verify.Options) {
	t.Helper()
	if !a.Model.Spec.Equal(b.Model.Spec) {
		t.Errorf("the architectures differ: %v", a.Model.Spec.Differences(b.Model.Spec))
	}
	if report := compare(t, a, b, o); !report.OK() {
		t.Errorf("%s differs from %s: %+v", b.Path, a.Path, report.Findings[0])
	}
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func flagsOf(dir string) string {
	return string(must.Get(os.ReadFile(filepath.Join(dir, "megatron-flags.txt"))))
}

func rankFiles(dir string) []string {
	return must.Get(filepath.Glob(filepath.Join(dir, "*", "mp_rank_*", "model_optim_rng.pt")))
}

func load(v shard.Value) tensor.Block { return must.Get(shard.Load(v, v.DType())) }

// readTorch returns the top-level dictionary of a file, with its weights in memory as tensor.Blocks.
func readTorch(path string) *pickle.Dict {
	dir := layouts.OpenDir(path)
	defer dir.Close()
	root, _ := pickle.AsDict(must.Get(torchzip.Read(must.Get(dir.Open(".")))))
	root.Delete("rng_state")
	for _, state := range stateDicts(root) {
		for i, entry := range state.Entries {
			if view, ok := entry.Value.(tensor.View); ok {
				state.Entries[i].Value = load(shard.StoredView(view))
			}
		}
	}
	return root
}

func stateDicts(root *pickle.Dict) map[string]*pickle.Dict {
	states := map[string]*pickle.Dict{}
	for _, entry := range root.Entries {
		if key := entry.Key.(string); strings.HasPrefix(key, "model") {
			states[key], _ = pickle.AsDict(entry.Value)
		}
	}
	return states
}

func argsIn(root *pickle.Dict) *pickle.Dict {
	namespace, _ := root.Get("args")
	args, _ := pickle.AsDict(namespace)
	return args
}

// editTorch rewrites a file as the edit leaves it.
func editTorch(path string, edit func(root *pickle.Dict)) {
	root := readTorch(path)
	edit(root)
	var infos []tensor.Info
	var blocks []tensor.Block
	for _, state := range stateDicts(root) {
		for i, entry := range state.Entries {
			if block, ok := entry.Value.(tensor.Block); ok {
				state.Entries[i].Value = torchzip.Tensor(len(blocks))
				infos, blocks = append(infos, tensor.Info{DType: block.DType, Shape: block.Shape}), append(blocks, block)
			}
		}
	}
	must.Do(os.WriteFile(path, render(must.Get(torchzip.Image(root, infos)), blocks), 0o644))
}

// render returns a file's bytes. Tensors past the last block are left as zeros.
func render(image formats.Image, blocks []tensor.Block) []byte {
	data, crcs := make([]byte, image.Size), make([]uint32, len(image.Offsets))
	for i, block := range blocks {
		copy(data[image.Offsets[i]:], block.Data)
		crcs[i] = crc32.ChecksumIEEE(block.Data)
	}
	for _, patch := range image.Frame(crcs) {
		copy(data[patch.Offset:], patch.Data)
	}
	return data
}

func setArgs(dir string, values map[string]any) {
	for _, file := range rankFiles(dir) {
		editTorch(file, func(root *pickle.Dict) {
			for key, value := range values {
				argsIn(root).Set(key, value)
			}
		})
	}
}

// torchWeights returns every weight of a torch checkpoint, under "directory/model/name".
func torchWeights(dir string) map[string]tensor.Block {
	weights := map[string]tensor.Block{}
	for _, file := range rankFiles(dir) {
		for key, state := range stateDicts(readTorch(file)) {
			for _, entry := range state.Entries {
				if name := entry.Key.(string); !strings.HasSuffix(name, "_extra_state") {
					weights[filepath.Base(filepath.Dir(file))+"/"+key+"/"+name] = entry.Value.(tensor.Block)
				}
			}
		}
	}
	return weights
}

func indexOf(dir string) string {
	return must.Get(filepath.Glob(filepath.Join(dir, "*", ".metadata")))[0]
}

// distWeights returns the global weights of a torch_dist checkpoint, and the names of its _extra_state objects.
func distWeights(path string) (weights map[string]tensor.Block, objects []string) {
	dir := layouts.OpenDir(filepath.Dir(indexOf(path)))
	defer dir.Close()
	metadata := must.Get(dcp.ReadMetadata(must.Get(dir.Open(".metadata"))))
	tensors := slices.DeleteFunc(metadata.Tensors, func(t *dcp.Tensor) bool { return strings.Contains(t.Name, "optimizer") })
	weights = map[string]tensor.Block{}
	for i, views := range must.Get(dcp.Views(tensors, dir.Open)) {
		block := tensor.NewBlock(tensors[i].DType, tensors[i].Shape)
		for j, view := range views {
			must.Do(shard.StoredView(view).Read(tensor.Whole(view.Shape), block.Slice(tensors[i].Chunks[j].Box)))
		}
		weights[tensors[i].Name] = block
	}
	for _, object := range metadata.Objects {
		if strings.Contains(object.Name, "_extra_state") {
			objects = append(objects, object.Name)
		}
	}
	return weights, objects
}
