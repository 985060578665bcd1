// Package endtoend tests the library through its front door, as a program would use it.
package endtoend

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nlpodyssey/safetensors"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/verify"
)

// TestMain runs the tests from the module's root, since they read its docs and its sources.
func TestMain(m *testing.M) {
	must.Do(os.Chdir("../.."))
	fixtures.Main(m)
}

func to(layout string, grid layouts.Grid) moeckpt.ConvertOptions {
	return moeckpt.ConvertOptions{To: layout, Grid: grid, Device: "cpu", RunOptions: moeckpt.RunOptions{NoSync: true}}
}

func tryConvert(t *testing.T, src string, o moeckpt.ConvertOptions) (string, *moeckpt.Summary, error) {
	t.Helper()
	dst := filepath.Join(t.TempDir(), "out")
	summary, err := moeckpt.Convert(t.Context(), src, dst, o)
	return dst, summary, err
}

func convert(t *testing.T, src string, o moeckpt.ConvertOptions) string {
	t.Helper()
	dst, summary, err := tryConvert(t, src, o)
	if err != nil {
		if summary != nil {
			t.Log(text(summary.Verification))
		}
		t.Fatalf("%s to %s %v %+v: %v", src, o.To, o.Grid, o.Dialect, err)
	}
	return dst
}

func text(report *verify.Report) string {
	var b strings.Builder
	_ = report.WriteText(&b)
	return b.String()
}

func wantVerified(t *testing.T, a, b string, o moeckpt.VerifyOptions) *verify.Report {
	t.Helper()
	o.Device, o.Tokens = "cpu", 16
	report, err := moeckpt.Verify(t.Context(), a, b, o)
	if must.OK(t, err); !report.OK() {
		t.Fatal(text(report))
	}
	return report
}

// weights reads a Hugging Face directory with a reader that is not ours.
func weights(t *testing.T, dir string) map[string]string {
	t.Helper()
	tensors := map[string]string{}
	for _, path := range must.Get(filepath.Glob(filepath.Join(dir, "model*.safetensors"))) {
		file, err := safetensors.Deserialize(must.Get(os.ReadFile(path)))
		must.OK(t, err)
		for _, named := range file.Tensors() {
			view := named.TensorView
			tensors[named.Name] = fmt.Sprint(view.DType(), view.Shape()) + string(view.Data())
		}
	}
	if len(tensors) == 0 {
		t.Fatalf("%s has no tensors", dir)
	}
	return tensors
}

// wantSameWeights requires the same names, types, shapes and bytes, but for the names that are exempt.
func wantSameWeights(t *testing.T, wantDir, gotDir string, exempt func(name string) bool) {
	t.Helper()
	want, got := weights(t, wantDir), weights(t, gotDir)
	if len(got) != len(want) {
		t.Errorf("%d tensors, want %d", len(got), len(want))
	}
	for name := range want {
		if got[name] != want[name] && (exempt == nil || !exempt(name)) {
			t.Fatalf("%s differs", name)
		}
	}
}

func config(t *testing.T, dir string) (keys map[string]any) {
	t.Helper()
	must.OK(t, json.Unmarshal(must.Get(os.ReadFile(filepath.Join(dir, "config.json"))), &keys))
	return keys
}

func writeConfig(t *testing.T, dir string, keys map[string]any) {
	t.Helper()
	must.OK(t, os.WriteFile(filepath.Join(dir, "config.json"), must.Get(json.Marshal(keys)), 0o666))
}

// tree returns the contents of every file below a directory.
func tree(t *testing.T, dir string) map[string]string {
	t.Helper()
	files := map[string]string{}
	must.OK(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name] = string(must.Get(os.ReadFile(filepath.Join(dir, name))))
		}
		return err
	}))
	return files
}
