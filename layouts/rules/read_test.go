package rules_test

import (
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// trainerCheckpoint saves a model of four zeros beside a step and an optimizer.
func trainerCheckpoint(t *testing.T) string {
	dict := func(key string, value any) *pickle.Dict {
		return &pickle.Dict{Entries: []pickle.Entry{{Key: key, Value: value}}}
	}
	state := dict("w", torchzip.Tensor(0))
	state.Add("w._extra_state", nil)
	root := dict("model", state)
	root.Add("step", 7)
	root.Add("optimizer", dict("state", []any{pickle.Tuple{torchzip.Tensor(1)}}))
	info := tensor.Info{DType: tensor.F32, Shape: tensor.Shape{4}}
	image := must.Get(torchzip.Image(root, []tensor.Info{info, info}))
	data, sum := make([]byte, image.Size), crc32.ChecksumIEEE(make([]byte, info.Size()))
	for _, patch := range image.Frame([]uint32{sum, sum}) {
		copy(data[patch.Offset:], patch.Data)
	}
	dir := t.TempDir()
	must.OK(t, os.WriteFile(filepath.Join(dir, "r0.pt"), data, 0o600))
	return dir
}

func TestStateDictBesideAnOptimizer(t *testing.T) {
	const text = "format: 1\nfile: r{rank}.pt\nrules: [{match: w, split: {axis: 0}}]\n"
	dir, nested := trainerCheckpoint(t), ruleFile(t, text+"under: model\n")
	wantSame(t, readHF(t, route{from: nested, to: "hf"}.run(t, dir)), stateDict{"w": floats(tensor.Shape{4}, 0, 0, 0, 0)})

	_, err := route{from: nested, grid: layouts.Grid{TP: 2}}.try(t, dir)
	must.Fail(t, err, "optimizer state")
	_, err = route{from: ruleFile(t, text), to: "hf"}.try(t, dir)
	must.Fail(t, err, "name it with `under`")
	_, err = route{from: ruleFile(t, text+"under: module\n"), to: "hf"}.try(t, dir)
	must.Fail(t, err, "no state dict under module")
}

func TestStackedFileCanBeNamedItself(t *testing.T) {
	merge := route{from: "popxl-2d", to: "hf", set: set{"vocab_size": "203"}}
	dir := fixtures.Path(t, "tp2d/bloom-3x2")
	wantSame(t, readHF(t, merge.run(t, filepath.Join(dir, "embedding.safetensors"))), readHF(t, merge.run(t, dir)))
}

func TestVocabularyMayGrowIntoPaddingButNotShrink(t *testing.T) {
	out := route{to: "popxl-2d", grid: layouts.Grid{TP: 2}}.run(t, fixtures.Path(t, "hf/bloom"))
	grown := readHF(t, route{to: "hf", set: set{"vocab_size": "205"}}.run(t, out))
	if rows := grown["transformer.word_embeddings.weight"].Shape[0]; rows != 205 {
		t.Errorf("got %d rows, want 205", rows)
	}
	_, err := route{to: "hf", set: set{"vocab_size": "200"}}.try(t, out)
	must.Fail(t, err, "would lose some of the 203")
}

// Tensors with no elements cost no bytes, so a small header can claim any number of ranks or experts.
func TestEmptyTensorsCannotClaimTooMuch(t *testing.T) {
	file := ruleFile(t, "format: 1\ngrid: [ep]\nfile: all.safetensors\nrules: [{match: '*.{expert}', as: '*'}]")
	for want, shape := range map[string]tensor.Shape{
		"valid: 1 to 4096":  {1 << 40, 1, 0},
		"valid: 1 to 16384": {1, 1 << 40, 0},
		"shards of tensors": {1, 1 << 14, 0},
	} {
		tensors, dir := stateDict{}, t.TempDir()
		for i := range 1000 {
			tensors[fmt.Sprint("w", i)] = tensor.NewBlock(tensor.F32, shape)
		}
		writeSafetensors(t, filepath.Join(dir, "all.safetensors"), tensors)
		_, err := route{from: file, to: "hf"}.try(t, dir)
		must.Fail(t, err, want)
	}
}

func TestStoredTensorThatNoRuleMatches(t *testing.T) {
	dir := fixtures.Path(t, "tp/ws3-uneven")
	text := strings.Join([]string{"format: 1", "file: rank{rank}.pt", "rules:", "- {match: 'fc1.*', split: {axis: 0, multiple: 8}}"}, "\n")
	_, err := route{from: ruleFile(t, text), to: "hf"}.try(t, dir)
	must.Fail(t, err, "r.yaml:3: no rule matches fc2.weight")
}

func TestMistypedParameter(t *testing.T) {
	dir := fixtures.Path(t, "tp/ws2-embeddings")
	_, err := route{from: "mamba-tp", to: "hf", set: set{"multiple": "8"}}.try(t, dir)
	must.Fail(t, err, "--set multiple: mamba-tp has no such parameter; valid: multiple_of tp")

	// Between two rule files, a name need only be one of either's.
	target := ruleFile(t, "format: 1\nfile: r{rank}.pt\nparams: {m: 1}\nrules: [{match: '*', split: {axis: 0, multiple: m}}]")
	out := route{from: "mamba-tp", to: target, set: set{"multiple_of": "1", "m": "1"}}.run(t, dir)
	_, err = route{from: "mamba-tp", to: target, set: set{"n": "1"}}.try(t, dir)
	must.Fail(t, err, "--set n: ")
	if report := must.Get(moeckpt.Diff(t.Context(), dir, out, moeckpt.OpenOptions{From: "mamba-tp", Set: set{"multiple_of": "1"}})); !report.OK() {
		t.Errorf("the tensors differ: %+v", report.Findings)
	}
}
