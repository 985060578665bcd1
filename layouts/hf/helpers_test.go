package hf_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func wantWords(t *testing.T, message any, words ...string) {
	t.Helper()
	text, _ := message.(string)
	if err, ok := message.(error); ok {
		text = err.Error()
	}
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("got %q, want %q in it", text, word)
		}
	}
}

func open(t *testing.T, path string) (*layouts.Checkpoint, error) {
	dir := layouts.OpenDir(path)
	t.Cleanup(func() { dir.Close() })
	if !hf.Published.Detect(dir) {
		t.Errorf("%s is not detected", path)
	}
	return hf.Published.Open(t.Context(), dir, layouts.Hints{})
}

func convertWith(t *testing.T, src string, o moeckpt.ConvertOptions) (string, error) {
	dst := filepath.Join(t.TempDir(), "out")
	o.NoSync = true
	_, err := moeckpt.Convert(t.Context(), src, dst, o)
	return dst, err
}

func convert(t *testing.T, src, to string) string {
	return must.Get(convertWith(t, src, moeckpt.ConvertOptions{To: to}))
}

// warned converts, and returns the warnings too.
func warned(t *testing.T, src string, o moeckpt.ConvertOptions) (dst, warnings string) {
	t.Helper()
	o.Device, o.Warn = "cpu", func(warning string) { warnings += warning + "\n" }
	dst, err := convertWith(t, src, o)
	if err != nil {
		t.Fatal(err)
	}
	return dst, warnings
}

func configOf(dir string) (config map[string]any) {
	must.Do(json.Unmarshal(bytes.TrimPrefix(must.Get(os.ReadFile(filepath.Join(dir, "config.json"))), []byte("\uFEFF")), &config))
	return config
}

// stateDict holds a checkpoint's tensors as they are stored.
type stateDict map[string]tensor.Block

// readDict reads the files themselves, not through the layout.
func readDict(path string) stateDict {
	dir, dict := layouts.OpenDir(path), stateDict{}
	defer dir.Close()
	for _, file := range must.Get(filepath.Glob(filepath.Join(path, "model*.safetensors"))) {
		for _, view := range must.Get(safetensors.Read(must.Get(dir.Open(filepath.Base(file))))).Tensors {
			dict[view.Name] = must.Get(shard.Load(shard.StoredView(view), view.DType))
		}
	}
	return dict
}

func (d stateDict) infos() (infos []tensor.Info) {
	for name, block := range d {
		infos = append(infos, tensor.Info{Name: name, DType: block.DType, Shape: block.Shape})
	}
	slices.SortFunc(infos, func(a, b tensor.Info) int { return strings.Compare(a.Name, b.Name) })
	return infos
}

func (d stateDict) write(path string) {
	d.writeImage(path, must.Get(safetensors.Image(d.infos(), nil)))
}

func (d stateDict) writeImage(path string, image formats.Image) {
	data := make([]byte, image.Size)
	for i, info := range d.infos() {
		copy(data[image.Offsets[i]:], d[info.Name].Data)
	}
	for _, patch := range image.Frame(make([]uint32, len(d))) {
		copy(data[patch.Offset:], patch.Data)
	}
	writeFile(path, string(data))
}

func writeFile(path, text string) {
	must.Do(os.MkdirAll(filepath.Dir(path), 0o755))
	must.Do(os.WriteFile(path, []byte(text), 0o644))
}

func wantSameTensors(t *testing.T, got, want stateDict) {
	t.Helper()
	if len(got) != len(want) {
		t.Errorf("%d tensors, want %d", len(got), len(want))
	}
	for name, block := range want {
		if other := got[name]; other.DType != block.DType || !other.Shape.Equal(block.Shape) || !slices.Equal(other.Data, block.Data) {
			t.Fatalf("%s (%v %v) differs from the wanted (%v %v)", name, other.DType, other.Shape, block.DType, block.Shape)
		}
	}
}

func editJSON(path string, edit func(keys map[string]any)) {
	var keys map[string]any
	must.Do(json.Unmarshal(must.Get(os.ReadFile(path)), &keys))
	edit(keys)
	writeFile(path, string(must.Get(json.Marshal(keys))))
}

// variant returns a copy of a model with its tensors and its config edited.
func variant(t *testing.T, path string, edit func(tensors stateDict, config map[string]any)) string {
	dir, tensors := t.TempDir(), readDict(path)
	writeFile(filepath.Join(dir, "config.json"), string(must.Get(os.ReadFile(filepath.Join(path, "config.json")))))
	editJSON(filepath.Join(dir, "config.json"), func(config map[string]any) { edit(tensors, config) })
	tensors.write(filepath.Join(dir, "model.safetensors"))
	return dir
}

func fixture(t *testing.T, name string) string { return fixtures.Path(t, "hf/"+name) }

func omissions(c *layouts.Checkpoint) map[string]string {
	rules := map[string]string{}
	for _, omission := range c.Omitted {
		rules[omission.Name] = omission.Rule
	}
	return rules
}
