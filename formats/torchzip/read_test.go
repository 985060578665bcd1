package torchzip

import (
	"archive/zip"
	"bytes"
	"hash/crc32"
	"maps"
	"math"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/formats/internal/testfile"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

func viewsIn(value any, keys ...string) map[string]tensor.View {
	value, _ = pickle.Get[any](value, keys...)
	views := map[string]tensor.View{}
	if dict, ok := pickle.AsDict(value); ok {
		for _, e := range dict.Entries {
			if v, ok := e.Value.(tensor.View); ok {
				views[v.Name] = v
			}
		}
	}
	return views
}

func TestReadEveryFixture(t *testing.T) {
	const rankFiles = "/*/iter_*/mp_rank_*/model_optim_rng.pt"
	for _, name := range append(fixtures.Glob(t, "megatron"+rankFiles), fixtures.Glob(t, "mindspeed"+rankFiles)...) {
		f := testfile.Load(t, fixtures.Path(t, name))
		data, root := f.Bytes(), must.Get(Read(f))
		views := viewsIn(root, "model")
		maps.Copy(views, viewsIn(root, "model0"))
		if layers, _ := pickle.Get[int](root, "args", "num_layers"); layers == 0 || len(views) == 0 {
			t.Fatalf("%s: %d layers and %d tensors", name, layers, len(views))
		}
		for _, v := range views {
			if s := v.Storage; v.Size() > 0 && crc32.ChecksumIEEE(data[s.Offset:s.Offset+s.Size]) != s.CRC32 {
				t.Errorf("%s: %s: the storage does not have its CRC", name, v.Name)
			}
		}
		args, _ := pickle.Get[any](root, "args")
		must.Get(Image(args, nil))
	}
}

func TestViewsOfOneStorageMatchTheTwin(t *testing.T) {
	root := must.Get(Read(testfile.Load(t, fixtures.Path(t, "megatron/mixtral-torch-tp1-dp2-optim/iter_0000007/mp_rank_00/model_optim_rng.pt"))))
	views := viewsIn(root, "model")
	got := views["decoder.layers.1.self_attention.linear_proj.weight"]
	if got.Storage != views["decoder.layers.0.self_attention.linear_proj.weight"].Storage {
		t.Error("one storage has two pointers")
	}
	twin := must.Get(safetensors.Read(testfile.Load(t, fixtures.Path(t, "hf/mixtral/model.safetensors")))).Tensors
	want := twin[slices.IndexFunc(twin, func(v tensor.View) bool { return v.Name == "model.layers.1.self_attn.o_proj.weight" })]
	if !bytes.Equal(testfile.Elements(t, got), testfile.Elements(t, want)) {
		t.Error("the weights differ")
	}
}

func TestReadViews(t *testing.T) {
	root := must.Get(Read(testfile.Load(t, "testdata/views.pt")))
	views := viewsIn(root)
	for name, want := range map[string][]byte{
		"transposed": {0, 6, 1, 7, 2, 8},
		"window":     {8, 10, 14, 16},
		"expanded":   {6, 7, 6, 7},
		"scalar":     {23},
		"empty":      {},
		"parameter":  {12, 13},
		"tagged":     {0, 1, 2, 3, 4, 5},
		"tied":       testfile.Elements(t, views["base"]),
	} {
		if got := testfile.Elements(t, views[name]); !bytes.Equal(got, want) {
			t.Errorf("%s is %v, want %v", name, got, want)
		}
	}
	dtypes := viewsIn(root, "dtypes")
	for d := tensor.BF16; d <= tensor.I64; d++ {
		if v := dtypes[d.String()]; v.DType != d || v.Offset-v.Storage.Offset != int64(2*d.Size()) {
			t.Errorf("%v was read as %v, %d bytes into its storage", d, v.DType, v.Offset-v.Storage.Offset)
		}
	}
}

// foreignZip has no alignment, no zip64 records and no CRCs, and ends with a comment.
func foreignZip(t testing.TB, method uint16, namesAndData ...string) []byte {
	var buffer bytes.Buffer
	z := zip.NewWriter(&buffer)
	for pair := range slices.Chunk(namesAndData, 2) {
		size := uint64(len(pair[1]))
		w := must.Get(z.CreateRaw(&zip.FileHeader{Name: pair[0], Method: method, CompressedSize64: size, UncompressedSize64: size}))
		must.Get(w.Write([]byte(pair[1])))
	}
	if z.SetComment(string(make([]byte, 2*reach))) != nil || z.Close() != nil {
		t.Fatal("cannot finish the zip")
	}
	return buffer.Bytes()
}

// fourBytes returns the pickle of a 2 x 2 tensor of bytes, with one argument changed.
func fourBytes(arg int, value any) string {
	call := rebuildCall(0, tensor.Info{DType: tensor.U8, Shape: tensor.Shape{2, 2}})
	call.Args = append(call.Args, nil)
	call.Args[arg] = value
	return string(must.Get(pickle.Encode(call)))
}

func TestReadForeignZip(t *testing.T) {
	root := must.Get(Read(testfile.New(foreignZip(t, zip.Store, "a/data/0", "wxyz", "a/data.pkl", fourBytes(3, pickle.Tuple{1, 2})))))
	if v := root.(tensor.View); string(testfile.Elements(t, v)) != "wyxz" || v.Storage != nil {
		t.Errorf("got %q with checksum %v", testfile.Elements(t, v), v.Storage)
	}
}

func badFiles(t testing.TB) map[string][]byte {
	good, real := fourBytes(1, 0), testfile.Load(t, "testdata/views.pt").Bytes()
	with := func(program string) []byte {
		return foreignZip(t, zip.Store, "a/data.pkl", program, "a/data/0", "wxyz")
	}
	return map[string][]byte{
		"FILE: is an empty file":       nil,
		"is a safetensors file":        []byte("\x10\x00\x00\x00\x00\x00\x00\x00{\"__metadata__\""),
		"not a torch.save zip":         []byte("plain text"),
		"cut short: has 3000 bytes":    real[:3000],
		"CRC-32 does not match":        bytes.Replace(real, []byte("window"), []byte("widnow"), 1),
		"not where its directory says": bytes.Replace(real, []byte("views/data/1"), []byte("views/data/7"), 1),
		"is compressed":                foreignZip(t, zip.Deflate, "a/data.pkl", good),
		`byte order is "big"`:          foreignZip(t, zip.Store, "a/data.pkl", good, "a/byteorder", "big"),
		"outside the folder":           foreignZip(t, zip.Store, "a/data.pkl", good, "b/data/0", "wxyz"),
		`entry "data.pkl" twice`:       foreignZip(t, zip.Store, "a/data.pkl", good, "a/data.pkl", good),
		`no entry "data/0"`:            foreignZip(t, zip.Store, "a/data.pkl", good),
		"has 3 bytes, want 4":          foreignZip(t, zip.Store, "a/data.pkl", good, "a/data/0", "xyz"),
		"offset 1 reaches outside":     with(fourBytes(1, 1)),
		"offset -1 reaches outside":    with(fourBytes(1, -1)),
		"strides [-2 1]":               with(fourBytes(3, pickle.Tuple{-2, 1})),
		"775807] and offset 0 reaches": with(fourBytes(3, pickle.Tuple{math.MaxInt64, math.MaxInt64})),
		"malformed":                    with(fourBytes(3, pickle.Tuple{1})),
		"negated or conjugated":        with(fourBytes(6, &pickle.Dict{Entries: []pickle.Entry{{Key: "neg", Value: true}}})),
		"QIntStorage\" is not":         with(string(bytes.Replace([]byte(good), []byte("Byte"), []byte("QInt"), 1))),
		"only plain, dense tensors":    with("\x80\x02ctorch._utils\n_rebuild_sparse_tensor\n)R."),
	}
}

func TestReadRefuses(t *testing.T) {
	for want, data := range badFiles(t) {
		_, err := Read(testfile.New(data))
		must.Fail(t, err, want)
	}
}

func FuzzRead(f *testing.F) {
	f.Add(testfile.Load(f, "testdata/views.pt").Bytes())
	for _, data := range badFiles(f) {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) { checkHostile(t, data) })
}

// FuzzTensor changes the pickle alone, which in FuzzRead seldom gets past the zip's own checks.
func FuzzTensor(f *testing.F) {
	f.Add(fourBytes(1, 0))
	f.Add(fourBytes(3, pickle.Tuple{1 << 62, 0}))
	f.Fuzz(func(t *testing.T, program string) {
		checkHostile(t, foreignZip(t, zip.Store, "a/data.pkl", program, "a/data/0", "wxyz"))
	})
}

func checkHostile(t *testing.T, data []byte) {
	f := testfile.New(data)
	if root, err := Read(f); err == nil {
		for _, v := range viewsIn(root) {
			testfile.CheckBounds(t, v)
		}
	}
	if v, err := new(TensorReader).Read(f, 0, f.Size()); err == nil {
		testfile.CheckBounds(t, v)
	}
}
