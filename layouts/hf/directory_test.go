package hf_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts/hf"
)

const (
	indexName   = "model.safetensors.index.json"
	secondShard = "model-00002-of-00003.safetensors"
)

// inCopy changes into a copy of the sharded fixture.
func inCopy(t *testing.T) { t.Chdir(fixtures.Copy(t, "hf/qwen3_moe")) }

func removeAll(pattern string) {
	for _, name := range must.Get(filepath.Glob(pattern)) {
		must.Do(os.Remove(name))
	}
}

func TestOrdinaryInputReadsAlike(t *testing.T) {
	want := readDict(fixture(t, "qwen3_moe"))
	for name, arrange := range map[string]func() (path string){
		"no index": func() string { removeAll(indexName); return "." },
		"any names": func() string {
			removeAll(indexName)
			must.Do(os.Rename(secondShard, "größer teil.safetensors"))
			want.write("consolidated.safetensors")
			return "./"
		},
		"the index by name": func() string { writeFile("model.safetensors", "rubbish"); return indexName },
		"a file that the config names": func() string {
			want.write("tuned.safetensors")
			removeAll(secondShard)
			editJSON("config.json", func(config keys) { config["transformers_weights"] = "tuned.safetensors" })
			return "."
		},
		"an index that adds a shard": func() string {
			must.Do(os.Rename(secondShard, "model.safetensors"))
			writeFile(indexName, strings.ReplaceAll(string(must.Get(os.ReadFile(indexName))), secondShard, "model.safetensors"))
			return "."
		},
		"one file wins":  func() string { removeAll(indexName); want.write("model.safetensors"); return "." },
		"a file by name": func() string { want.write("all.safetensors"); return "all.safetensors" },
		"a torch file": func() string {
			removeAll("model*")
			dict := &pickle.Dict{}
			for i, info := range want.infos() {
				dict.Add(info.Name, torchzip.Tensor(i))
			}
			want.writeImage("pytorch_model.bin", must.Get(torchzip.Image(pickle.OrderedDict(dict), want.infos())))
			return "."
		},
		"an editor's JSON": func() string {
			for _, name := range []string{indexName, "config.json"} {
				writeFile(name, "\uFEFF"+string(must.Get(os.ReadFile(name)))+"\r\n")
			}
			return "."
		},
	} {
		t.Run(name, func(t *testing.T) {
			inCopy(t)
			path := arrange()
			if must.Get(open(t, path)).Model.Spec == nil {
				t.Error("the config was not found")
			}
			out, warnings := warned(t, path, moeckpt.ConvertOptions{To: "hf"})
			if wantSameTensors(t, readDict(out), want); warnings != "" || configOf(out)["transformers_weights"] != nil {
				t.Errorf("warnings %q, config %v", warnings, configOf(out))
			}
		})
	}
}

func TestStaleIndex(t *testing.T) {
	mapTo := func(name string) func(stateDict) {
		return func(stateDict) {
			editJSON(indexName, func(index keys) { index["weight_map"].(keys)[name] = secondShard })
		}
	}
	saveAgain := func(tensors stateDict) {
		tensors["model.norm.weight"].Data[0] ^= 1
		tensors.write("model.safetensors")
	}
	for _, c := range []struct {
		arrange func(stateDict)
		want    string
	}{
		{saveAgain, "the index beside it is not"},
		{func(d stateDict) { saveAgain(d); removeAll("model-*") }, "the index beside it is not"},
		{mapTo("ghost"), "no shard has it"},
		{mapTo("model.embed_tokens.weight"), "out of date"},
	} {
		inCopy(t)
		want := readDict(".")
		c.arrange(want)
		out, warnings := warned(t, ".", moeckpt.ConvertOptions{To: "hf"})
		wantSameTensors(t, readDict(out), want)
		wantWords(t, warnings, c.want)
	}
}

func TestTorchShardedSafetensorsAreNamed(t *testing.T) {
	root := fixtures.Path(t, "fsdp/qwen3_moe-dcp-safetensors")
	_, err := open(t, filepath.Join(root, "model/shard-00002-model-00001-of-00001.safetensors"))
	wantWords(t, err, "PyTorch's sharded safetensors", "name the directory")
}

func TestCacheVariablesAreExpanded(t *testing.T) {
	home := t.TempDir()
	snapshot := filepath.Join(home, "$UNSET_HERE", "huggingface", "hub", "models--org--name", "snapshots", "beef")
	must.Do(os.MkdirAll(snapshot, 0o755))
	t.Setenv("HOME", home)
	t.Setenv("SCRATCH", home)
	below := map[string]string{"HF_HUB_CACHE": "/huggingface/hub", "HUGGINGFACE_HUB_CACHE": "/huggingface/hub", "HF_HOME": "/huggingface", "XDG_CACHE_HOME": ""}
	for name := range below {
		t.Setenv(name, "")
	}
	for name, rest := range below {
		for _, start := range []string{"~", "$SCRATCH", "${SCRATCH}"} {
			t.Setenv(name, start+"/$UNSET_HERE"+rest)
			if got, err := hf.Resolve("org/name"); got != snapshot {
				t.Errorf("%s=%s: got %q, %v", name, os.Getenv(name), got, err)
			}
		}
		t.Setenv(name, "")
	}
}

func TestFilesBesideTheModel(t *testing.T) {
	inCopy(t)
	assets := []string{"additional_chat_templates/tools.jinja", "generation_config.json", "modeling_x.py", "tokenizer.model"}
	for _, name := range append(assets, "original/consolidated.00.pth", "consolidated.pth", "optimizer.pt", "model.safetensors.incomplete", ".gitattributes", "moeckpt/config.json") {
		writeFile(name, "text")
	}
	c := must.Get(open(t, "."))
	var found []string
	for _, asset := range c.Assets {
		found = append(found, asset.Path)
	}
	if slices.Sort(found); !slices.Equal(found, assets) {
		t.Errorf("assets: %v", found)
	}
	rules := omissions(c)
	if len(rules) != 5 || rules["original/"] == "" || rules["consolidated.pth"] != rules["expected.safetensors"] || rules["optimizer.pt"] != "optimizer state" {
		t.Errorf("omitted: %v", rules)
	}
	if lone := must.Get(open(t, "expected.safetensors")); lone.Model.Spec != nil || lone.Assets != nil {
		t.Error("a stray file was taken for the model beside it")
	}
}

func TestAccidentsAreNamed(t *testing.T) {
	mapTo := func(name, file string) func() {
		return func() { editJSON(indexName, func(index keys) { index["weight_map"].(keys)[name] = file }) }
	}
	only := func(name string) func() { return func() { removeAll("*"); writeFile(name, "{}") } }
	for want, arrange := range map[string]func(){
		"Git LFS pointer":          func() { writeFile(secondShard, "version https://git-lfs.github.com/spec/v1\n") },
		"cut short":                func() { must.Do(os.Truncate(secondShard, 20000)) },
		"config.json: is an HTML":  func() { writeFile("config.json", "<!DOCTYPE html>") },
		"HTML page, not an index":  func() { writeFile(indexName, "<html>") },
		"no weight_map":            func() { writeFile(indexName, "{}") },
		"which is missing":         func() { removeAll(secondShard) },
		"is one of 3 shards":       func() { removeAll(secondShard); removeAll(indexName) },
		"says that ghost is in":    func() { mapTo("ghost", secondShard)(); removeAll("config.json") },
		"to read those, name":      func() { writeFile("model.safetensors", "rubbish") },
		"leads outside":            mapTo("lm_head.weight", "../"+secondShard),
		`"/model.safetensors" lea`: mapTo("lm_head.weight", "/model.safetensors"),
		"is also in":               func() { removeAll(indexName); must.Do(os.Link(secondShard, "again.safetensors")) },
		"LoRA adapter":             only("adapter_config.json"),
		"GGUF":                     only("model-q4.gguf"),
		"has no weights":           only("config.json"),
		"name that file itself":    only("consolidated.safetensors"),
	} {
		t.Run(want, func(t *testing.T) {
			inCopy(t)
			arrange()
			_, err := open(t, ".")
			wantWords(t, err, want)
		})
	}
}

func TestResolve(t *testing.T) {
	home := t.TempDir()
	repository := filepath.Join(home, "hub", "models--org--name")
	snapshot := filepath.Join(repository, "snapshots", "beef")
	writeFile(filepath.Join(repository, "snapshots", "abba", "config.json"), "{}")
	writeFile(filepath.Join(repository, "refs", "main"), "beef\n")
	writeFile(filepath.Join(home, "snapshots", "step-100", "config.json"), "{}")
	must.Do(os.MkdirAll(snapshot, 0o755))
	must.Do(os.CopyFS(filepath.Join(repository, "blobs"), os.DirFS(fixture(t, "qwen3_moe"))))
	for _, entry := range must.Get(os.ReadDir(filepath.Join(repository, "blobs"))) {
		must.Do(os.Symlink("../../blobs/"+entry.Name(), filepath.Join(snapshot, entry.Name())))
	}
	t.Setenv("HF_HUB_CACHE", "")
	t.Setenv("HUGGINGFACE_HUB_CACHE", "")
	t.Setenv("HF_HOME", home)
	for path, want := range map[string]string{repository: snapshot, "org/name": snapshot, snapshot: snapshot, home: home} {
		if got := must.Get(hf.Resolve(path)); got != want {
			t.Errorf("Resolve(%s) = %s, want %s", path, got, want)
		}
	}
	wantSameTensors(t, readDict(convert(t, "org/name", "hf")), readDict(fixture(t, "qwen3_moe")))
	must.Get(moeckpt.Synth(t.Context(), t.TempDir(), moeckpt.SynthOptions{Like: "org/name", Layers: 1}))

	_, err := hf.Resolve("org/other")
	wantWords(t, err, "does not exist", filepath.Join(home, "hub"))
	if !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%v is not fs.ErrNotExist", err)
	}
	must.Do(os.RemoveAll(filepath.Join(repository, "refs")))
	_, err = hf.Resolve("org/name")
	wantWords(t, err, "has 2 snapshots", "snapshots/abba")
}
