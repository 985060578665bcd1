package nanotron_test

import (
	"encoding/binary"
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
)

const (
	llamoeTwin = "nanotron/llamoe-logical"
	qwenTwin   = "hf/qwen2_moe"
	tiedTwin   = "nanotron/qwen2moe-tied-hf"
	llamoe     = "nanotron/llamoe-tp2-pp1-ep2-v14"
	qwen       = "nanotron/qwen2moe-tp2-pp1-ep1"
)

func open(t *testing.T, path, config string) *moeckpt.Checkpoint {
	t.Helper()
	checkpoint := must.Get(moeckpt.Open(t.Context(), path, moeckpt.OpenOptions{Config: config}))
	t.Cleanup(func() { checkpoint.Close() })
	return checkpoint
}

// convert writes to nanotron unless the options name another layout.
func convert(t *testing.T, src string, options moeckpt.ConvertOptions) (string, error) {
	dst := filepath.Join(t.TempDir(), "out")
	if options.NoSync = true; options.To == "" {
		options.To = "nanotron"
	}
	_, err := moeckpt.Convert(t.Context(), src, dst, options)
	return dst, err
}

func on(tp, pp, ep int) moeckpt.ConvertOptions {
	return moeckpt.ConvertOptions{Grid: layouts.Grid{TP: tp, PP: pp, EP: ep}}
}

// wantEquivalent compares the tensors, the MoE blocks and the logits.
func wantEquivalent(t *testing.T, a, b string) {
	t.Helper()
	options := moeckpt.VerifyOptions{Device: "cpu", Tokens: 32}
	if report := must.Get(moeckpt.Verify(t.Context(), a, b, options)); !report.OK() {
		t.Fatalf("%s and %s differ: %+v", a, b, report)
	}
}

// wantExpected compares the forward pass with what transformers or nanotron computed for the twin.
func wantExpected(t *testing.T, path, twin string) {
	t.Helper()
	twin = fixtures.Path(t, twin)
	options := moeckpt.VerifyOptions{OpenOptions: moeckpt.OpenOptions{Config: twin}, Device: "cpu"}
	options.Expect = filepath.Join(twin, "expected.safetensors")
	if report := must.Get(moeckpt.Verify(t.Context(), path, "", options)); !report.OK() {
		t.Fatalf("%s does not compute what is expected: %+v", path, report)
	}
}

// weightFile is a file under model/, parsed without the code under test.
type weightFile struct {
	Metadata map[string]string `json:"__metadata__"`
	Tensor   struct {
		DType   string `json:"dtype"`
		Shape   []int  `json:"shape"`
		Offsets []int  `json:"data_offsets"`
	} `json:"data"`
	Data []byte `json:"-"`
}

func readWeightFile(t *testing.T, path string) (file weightFile) {
	t.Helper()
	data := must.Get(os.ReadFile(path))
	end := 8 + binary.LittleEndian.Uint64(data)
	must.OK(t, json.Unmarshal(data[8:end], &file))
	file.Data = data[end:]
	return file
}

func editWeightFile(t *testing.T, path string, edit func(*weightFile)) {
	t.Helper()
	file := readWeightFile(t, path)
	edit(&file)
	header := must.Get(json.Marshal(file))
	write(t, path, string(binary.LittleEndian.AppendUint64(nil, uint64(len(header))))+string(header)+string(file.Data))
}

func weightFiles(t *testing.T, dir string) map[string]weightFile {
	t.Helper()
	files := map[string]weightFile{}
	must.OK(t, fs.WalkDir(os.DirFS(dir), "model", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name] = readWeightFile(t, filepath.Join(dir, name))
		}
		return err
	}))
	return files
}

func read(t *testing.T, dir, name string) string {
	t.Helper()
	return string(must.Get(os.ReadFile(filepath.Join(dir, name))))
}

func write(t *testing.T, path, text string) {
	t.Helper()
	must.OK(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must.OK(t, os.WriteFile(path, []byte(text), 0o644))
}

func replace(t *testing.T, dir, name, from, to string) {
	t.Helper()
	text := read(t, dir, name)
	if !strings.Contains(text, from) {
		t.Fatalf("%s has no %q", name, from)
	}
	write(t, filepath.Join(dir, name), strings.ReplaceAll(text, from, to))
}
