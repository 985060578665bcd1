package verify_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/kernels/cuda"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

var forwardChecks = []verify.Check{verify.CheckMoE, verify.CheckLogits}

var sharedGPU = sync.OnceValues(func() (*cuda.Device, error) { return cuda.Open(0) })

var gpuInUse sync.Mutex

// gpu skips the test where there is none, unless MOECKPT_NEED_GPU is set.
func gpu(t *testing.T) kernels.Device {
	t.Helper()
	device, err := sharedGPU()
	if err != nil && os.Getenv("MOECKPT_NEED_GPU") == "" {
		t.Skipf("needs a GPU: %v", err)
	}
	must.OK(t, err)
	gpuInUse.Lock()
	t.Cleanup(gpuInUse.Unlock)
	return device
}

func onEachDevice(t *testing.T, test func(*testing.T, kernels.Device)) {
	t.Parallel()
	t.Run("cpu", func(t *testing.T) { test(t, cpu.New(0)) })
	t.Run("cuda", func(t *testing.T) { test(t, gpu(t)) })
}

func on(device kernels.Device) func() (kernels.Device, error) {
	return func() (kernels.Device, error) { return device, nil }
}

func open(t *testing.T, path, config string) *verify.Subject {
	t.Helper()
	c, err := moeckpt.Open(t.Context(), path, moeckpt.OpenOptions{Config: config})
	must.OK(t, err)
	t.Cleanup(func() { c.Close() })
	return &verify.Subject{Name: path, Model: c.Model, Ranks: c.Ranks}
}

func fixture(t *testing.T, name string) *verify.Subject {
	t.Helper()
	return open(t, fixtures.Path(t, name), "")
}

func recordingOf(t *testing.T, twin string) string {
	return filepath.Join(fixtures.Path(t, twin), "expected.safetensors")
}

func tryConvert(t *testing.T, src string, o moeckpt.ConvertOptions) (string, error) {
	o.NoSync = true
	dst := filepath.Join(t.TempDir(), "out")
	_, err := moeckpt.Convert(t.Context(), src, dst, o)
	return dst, err
}

func convert(t *testing.T, src string, o moeckpt.ConvertOptions) string {
	t.Helper()
	dst, err := tryConvert(t, src, o)
	must.OK(t, err)
	return dst
}

func converted(t *testing.T, name string, o moeckpt.ConvertOptions) *verify.Subject {
	t.Helper()
	return open(t, convert(t, fixtures.Path(t, name), o), "")
}

type keys = map[string]any

func configIn(t *testing.T, dir string) (config keys) {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(dir, "config.json"))
	must.OK(t, err)
	must.OK(t, json.Unmarshal(data, &config))
	return config
}

// editedConfig returns the path of a fixture's config with some keys replaced.
func editedConfig(t *testing.T, name string, changes keys) string {
	t.Helper()
	config := configIn(t, fixtures.Path(t, name))
	maps.Copy(config, changes)
	data, err := json.Marshal(config)
	must.OK(t, err)
	path := filepath.Join(t.TempDir(), "config.json")
	must.OK(t, os.WriteFile(path, data, 0o644))
	return path
}

func synth(t *testing.T, like string, layers int, seed uint64) string {
	t.Helper()
	o := moeckpt.SynthOptions{Like: like, Layers: layers, Seed: seed}
	o.NoSync = true
	dst := filepath.Join(t.TempDir(), "random")
	_, err := moeckpt.Synth(t.Context(), dst, o)
	must.OK(t, err)
	return dst
}

func to(layout string, grid layouts.Grid) moeckpt.ConvertOptions {
	return moeckpt.ConvertOptions{To: layout, Grid: grid}
}

// run keeps the input short unless told otherwise.
func run(t *testing.T, a, b *verify.Subject, o verify.Options) *verify.Report {
	t.Helper()
	if o.Tokens == 0 {
		o.Tokens = 24
	}
	report, err := verify.Run(t.Context(), a, b, o)
	must.OK(t, err)
	return report
}

func text(t *testing.T, report *verify.Report) string {
	t.Helper()
	var out bytes.Buffer
	must.OK(t, report.WriteText(&out))
	return out.String()
}

func wantOK(t *testing.T, report *verify.Report) {
	t.Helper()
	if !report.OK() {
		t.Fatalf("false alarm:\n%s", text(t, report))
	}
}

// wantText fails unless the verdict is as given and the text has each of the phrases.
func wantText(t *testing.T, report *verify.Report, ok bool, phrases ...string) {
	t.Helper()
	got := text(t, report)
	if report.OK() != ok || slices.ContainsFunc(phrases, func(phrase string) bool { return !strings.Contains(got, phrase) }) {
		t.Fatalf("want OK %v and %q, got:\n%s", ok, phrases, got)
	}
}

// tampered changes what a layout's ranks hold.
type tampered struct {
	verify.Ranks
	layer  int
	change func(*verify.Layer)
	outer  func(*verify.Outer)
}

func (r tampered) Layer(i int) (verify.Layer, error) {
	layer, err := r.Ranks.Layer(i)
	if err == nil && i == r.layer && r.change != nil {
		r.change(&layer)
	}
	return layer, err
}

func (r tampered) Outer() (verify.Outer, error) {
	outer, err := r.Ranks.Outer()
	if err == nil && r.outer != nil {
		r.outer(&outer)
	}
	return outer, err
}

func withLayer(s *verify.Subject, layer int, change func(*verify.Layer)) *verify.Subject {
	changed := *s
	changed.Ranks = tampered{Ranks: s.Ranks, layer: layer, change: change}
	return &changed
}

// rewritten returns a copy of w in memory, with its elements changed.
func rewritten(w verify.Weight, change func(values []float32)) verify.Weight {
	block, err := shard.Load(w, tensor.F32)
	if err != nil {
		return verify.Invalid(err)
	}
	values := kernels.Floats(block)
	change(values)
	return verify.FromValue(shard.Constant(kernels.FloatBlock(values, w.Shape())))
}

// overwrite changes a tensor in the file that holds it, which must be safetensors.
func overwrite(t *testing.T, value shard.Value, change func(values []float32)) tensor.View {
	t.Helper()
	view := shard.Views(value)[0]
	block, err := shard.Load(rewritten(verify.FromValue(value), change), view.DType)
	must.OK(t, err)
	file, err := os.OpenFile(view.File.Name(), os.O_WRONLY, 0)
	must.OK(t, err)
	_, err = file.WriteAt(block.Data, view.Offset)
	must.OK(t, errors.Join(err, file.Close()))
	return view
}

// reconfigured returns a copy of a fixture with some keys of its config replaced.
func reconfigured(t *testing.T, name string, changes keys) *verify.Subject {
	t.Helper()
	dir := fixtures.Copy(t, name)
	must.OK(t, os.Rename(editedConfig(t, name, changes), filepath.Join(dir, "config.json")))
	return open(t, dir, "")
}

func scaled(factor float32) func([]float32) {
	return func(values []float32) {
		for i := range values {
			values[i] *= factor
		}
	}
}

// swapped returns w with indices i and i+1 of an axis swapped.
func swapped(w verify.Weight, axis, i int) verify.Weight {
	return verify.Join(axis, w.Narrow(axis, 0, i), w.Narrow(axis, i+1, 1), w.Narrow(axis, i, 1), w.Narrow(axis, i+2, w.Len(axis)-i-2))
}

// shares returns the ranks' shares of an expert.
func shares(layer *verify.Layer, expert int) (found []*verify.MLP) {
	for _, rank := range layer.MoE.Ranks {
		if i := expert - rank.First; i >= 0 && i < len(rank.Experts) {
			found = append(found, &rank.Experts[i])
		}
	}
	return found
}
