package dcp

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/formats/internal/testfile"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

// directory is a checkpoint in memory.
type directory map[string]*testfile.File

func (d directory) open(path string) (tensor.File, error) {
	if d[path] == nil {
		return nil, fmt.Errorf("%s: %w", path, fs.ErrNotExist)
	}
	return d[path], nil
}

func loadFixture(t testing.TB, index string) (*Metadata, directory) {
	path, dir := filepath.Dir(fixtures.Path(t, index)), directory{}
	for _, entry := range must.Get(os.ReadDir(path)) {
		if !entry.IsDir() {
			dir[entry.Name()] = testfile.Load(t, filepath.Join(path, entry.Name()))
		}
	}
	return must.Get(ReadMetadata(dir[MetadataName])), dir
}

func TestEveryByteOfEveryFixtureIsAnItem(t *testing.T) {
	for _, name := range fixtures.Glob(t, "megatron/*/*/"+MetadataName) {
		m, dir := loadFixture(t, name)
		must.Get(Views(m.Tensors, dir.open))
		stored := map[string]int64{}
		for _, whole := range m.Tensors {
			for _, chunk := range whole.Chunks {
				stored[chunk.Path] += chunk.Length
			}
		}
		for _, object := range m.Objects {
			must.Get(ReadObject(object, dir.open))
			stored[object.Path] += object.Length
		}
		for path, f := range dir {
			if strings.HasSuffix(path, ".distcp") && stored[path] != f.Size() {
				t.Errorf("%s: the items of %s take %d of its %d bytes", name, path, stored[path], f.Size())
			}
		}
	}
}

func TestChunksMatchTheTwin(t *testing.T) {
	m, dir := loadFixture(t, "megatron/qwen3_moe-torch_dist-tp2-pp2-ep2-etp1-grouped/iter_0000007/"+MetadataName)
	twin := map[string]tensor.View{}
	for _, name := range fixtures.Glob(t, "hf/qwen3_moe/model-*.safetensors") {
		for _, v := range must.Get(safetensors.Read(testfile.Load(t, fixtures.Path(t, name)))).Tensors {
			twin[v.Name] = v
		}
	}
	fc2 := m.Tensors[slices.IndexFunc(m.Tensors, func(t *Tensor) bool { return t.Name == "decoder.layers.mlp.experts.experts.linear_fc2.weight" })]
	views := must.Get(Views([]*Tensor{fc2}, dir.open))[0]
	var reads int64
	for path, f := range dir {
		if path != MetadataName {
			reads += f.Reads.Load()
		}
	}
	if chunks := fc2.Shape[0] * fc2.Shape[1]; len(views) != chunks || reads > int64(2*chunks) {
		t.Errorf("%d views took %d reads, want %d and at most two each", len(views), reads, chunks)
	}
	for i, chunk := range fc2.Chunks {
		want := twin[fmt.Sprintf("model.layers.%d.mlp.experts.%d.down_proj.weight", chunk.Box.Start[0], chunk.Box.Start[1])]
		if !bytes.Equal(testfile.Elements(t, views[i]), testfile.Elements(t, want)) {
			t.Errorf("chunk %v is not %s", chunk.Box, want.Name)
		}
	}
}

func addFile(t testing.TB, w *Writer, dir directory, path string, parts []Part, data [][]byte, values ...Value) {
	chunks := make([]tensor.Info, len(parts))
	for i, part := range parts {
		chunks[i] = tensor.Info{DType: part.Tensor.DType, Shape: part.Box.Size}
	}
	dir[path] = testfile.Render(t, must.Get(w.File(path, parts, values)), chunks, data)
}

func TestRoundTrip(t *testing.T) {
	tensors, data := testfile.EveryDType()
	var parts []Part
	for _, info := range tensors {
		parts = append(parts, Part{info, tensor.Whole(info.Shape)})
	}
	var w Writer
	dir, state := directory{}, &pickle.List{Items: []any{"state"}}
	addFile(t, &w, dir, "a.distcp", parts[:5], data[:5], Value{"none", []any{nil}})
	addFile(t, &w, dir, "b.distcp", parts[5:], data[5:], Value{"none too", []any{nil}}, Value{"state", state})
	m := must.Get(ReadMetadata(testfile.New(must.Get(w.Metadata()))))
	if len(m.Tensors) != len(tensors) || len(m.Objects) != 3 {
		t.Fatalf("read %d tensors and %d objects", len(m.Tensors), len(m.Objects))
	}
	for i, views := range must.Get(Views(m.Tensors, dir.open)) {
		var got []byte
		for _, v := range views {
			got = append(got, testfile.Elements(t, v)...)
		}
		if whole := m.Tensors[i]; whole.Name != tensors[i].Name || whole.DType != tensors[i].DType || !whole.Shape.Equal(tensors[i].Shape) || !bytes.Equal(got, data[i]) {
			t.Errorf("%v came back as %v", tensors[i], whole.Info)
		}
	}
	if got := must.Get(ReadObject(m.Objects[2], dir.open)); !reflect.DeepEqual(got, state) {
		t.Errorf("the object came back as %v", got)
	}
}

var pair = tensor.Info{Name: "w", DType: tensor.U8, Shape: tensor.Shape{2}}

func half(start int) tensor.Box { return tensor.Whole(pair.Shape).With(0, start, 1) }

// small returns a checkpoint of one tensor in two chunks, and one object.
func small(t testing.TB) (*Metadata, directory) {
	var w Writer
	dir := directory{}
	addFile(t, &w, dir, "f", []Part{{pair, half(0)}, {pair, half(1)}}, nil, Value{"object", nil})
	return &w.index, dir
}

func readAll(index []byte, dir directory) ([][]tensor.View, error) {
	m, err := ReadMetadata(testfile.New(index))
	if err != nil {
		return nil, err
	}
	for _, object := range m.Objects {
		if _, err := ReadObject(object, dir.open); err != nil {
			return nil, err
		}
	}
	return Views(m.Tensors, dir.open)
}

func TestReadRefuses(t *testing.T) {
	for want, damage := range map[string]func(m *Metadata, last *Chunk){
		`path "../f" leads outside`:     func(_ *Metadata, c *Chunk) { c.Path = "../f" },
		`path "/f" leads outside`:       func(_ *Metadata, c *Chunk) { c.Path = "/f" },
		"g: file does not exist":        func(_ *Metadata, c *Chunk) { c.Path = "g" },
		"needs a relative_path":         func(_ *Metadata, c *Chunk) { c.Offset = -1 },
		"cut short":                     func(_ *Metadata, c *Chunk) { c.Offset = 1 << 40 },
		"is not inside the shape":       func(_ *Metadata, c *Chunk) { c.Box = half(2) },
		"two chunks start at [0]":       func(_ *Metadata, c *Chunk) { c.Box = half(0) },
		"is not a tensor":               func(m *Metadata, c *Chunk) { c.Location = m.Objects[0].Location },
		"is listed twice":               func(m *Metadata, _ *Chunk) { m.Objects[0].Name = pair.Name },
		"more than 2^48":                func(m *Metadata, _ *Chunk) { m.Tensors[0].Shape = tensor.Shape{1 << 62} },
		"but .metadata says I8 [1]":     func(m *Metadata, _ *Chunk) { m.Tensors[0].DType = tensor.I8 },
		"U8 [1], but .metadata says U8": func(m *Metadata, _ *Chunk) { m.Tensors[0].Chunks[0].Box = tensor.Whole(pair.Shape) },
	} {
		m, dir := small(t)
		damage(m, &m.Tensors[0].Chunks[1])
		_, err := readAll(encodeIndex(m, 0), dir)
		must.Fail(t, err, want)
	}
}

func TestReadRefusesStorageData(t *testing.T) {
	for want, damage := range map[string]func(storage *pickle.Dict){
		"chunk [0:1] is stored nowhere": func(d *pickle.Dict) { d.Entries = d.Entries[1:] },
		`"object": is stored nowhere`:   func(d *pickle.Dict) { d.Entries = d.Entries[:2] },
		"stored in two places":          func(d *pickle.Dict) { d.Entries = append(d.Entries, d.Entries[0]) },
		`encoded with "stream.zstd/1"`: func(d *pickle.Dict) {
			info, _ := pickle.AsDict(d.Entries[0].Value)
			info.Set("transform_descriptors", []string{"stream.zstd/1"})
		},
	} {
		m, dir := small(t)
		root := must.Get(pickle.Decode(encodeIndex(m, 0)))
		storage, _ := pickle.Get[*pickle.Dict](root, "storage_data")
		damage(storage)
		_, err := readAll(must.Get(pickle.Encode(root)), dir)
		must.Fail(t, err, want)
	}
}

func TestWriterRefuses(t *testing.T) {
	for want, parts := range map[string][]Part{
		"hold 1 elements, want 2": {{pair, half(0)}},
		"is not inside":           {{pair, half(2)}},
		"already used":            {{pair, half(0)}, {tensor.Info{Name: pair.Name, DType: tensor.I8, Shape: pair.Shape}, half(1)}},
	} {
		var w Writer
		_, err := w.File("f", parts, nil)
		if err == nil {
			_, err = w.Metadata()
		}
		must.Fail(t, err, want)
	}
}

func FuzzMetadata(f *testing.F) {
	m, dir := small(f)
	f.Add(encodeIndex(m, 0))
	f.Add(testfile.Load(f, fixtures.Path(f, "megatron/mixtral-torch_dist-pp2-ep2-v0.13/iter_0000007/"+MetadataName)).Bytes())
	f.Fuzz(func(t *testing.T, index []byte) {
		views, _ := readAll(index, dir)
		for _, v := range slices.Concat(views...) {
			testfile.CheckBounds(t, v)
		}
	})
}
