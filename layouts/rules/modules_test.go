package rules_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/rules"
	"github.com/moeckpt/moeckpt/verify"
)

// failures returns the names of the modules that failed, having required that so many were run.
func failures(t *testing.T, report *verify.Report, modules int) []string {
	t.Helper()
	if len(report.Modules) != modules {
		t.Fatalf("%d modules were run, want %d: %+v", len(report.Modules), modules, report)
	}
	var failed []string
	for _, m := range report.Modules {
		if !m.OK {
			failed = append(failed, m.Name[strings.LastIndex(m.Name, ": ")+2:])
		}
	}
	if report.OK() != (failed == nil) {
		t.Fatalf("the modules %v failed, but the findings are %+v", failed, report.Findings)
	}
	return failed
}

func verifyRecorded(t *testing.T, dir, from string, params set) *verify.Report {
	var options moeckpt.VerifyOptions
	options.From, options.Set, options.Device, options.Expect = from, params, "cpu", filepath.Join(dir, "expected.safetensors")
	return must.Get(moeckpt.Verify(t.Context(), dir, "", options))
}

func verifyPair(t *testing.T, a, b string) *verify.Report {
	var options moeckpt.VerifyOptions
	options.Device, options.Tokens = "cpu", 4
	return must.Get(moeckpt.Verify(t.Context(), a, b, options))
}

func TestForwardsMatchTheFrameworks(t *testing.T) {
	vocabulary := set{"vocab_size": "203"}
	for name, c := range map[string]struct {
		from    string
		set     set
		results int // one for each module, and one for each recorded output
	}{
		"tp/ws3-uneven":     {"mamba-tp", byEight, 1 + 2},
		"tp/ws2-embeddings": {"mamba-tp", nil, 2 + 3},
		"tp2d/bloom-2x2":    {"popxl-2d", vocabulary, 1 + 1},
		"tp2d/bloom-3x2":    {"popxl-2d", vocabulary, 1 + 1},
		"tp2d/bloom-4x1":    {"popxl-2d", vocabulary, 1 + 1},
	} {
		t.Run(name, func(t *testing.T) {
			if failed := failures(t, verifyRecorded(t, fixtures.Path(t, name), c.from, c.set), c.results); failed != nil {
				t.Errorf("%v failed", failed)
			}
		})
	}
}

func TestRecordingCatchesAChangedWeight(t *testing.T) {
	dir := fixtures.Copy(t, "tp2d/bloom-2x2")
	tensors := read(t, dir, "embedding.safetensors")
	tensors["post_embedding_norm.bias"].Data[0] ^= 0x10
	writeSafetensors(t, filepath.Join(dir, "embedding.safetensors"), tensors)
	failed := failures(t, verifyRecorded(t, dir, "popxl-2d", set{"vocab_size": "203"}), 2)
	if !slices.Equal(failed, []string{"recorded output"}) {
		t.Errorf("%v failed", failed)
	}
}

// Each fault is in the rule file, so the output merges back exactly, and only the forward can tell.
func TestForwardsCatchWrongRules(t *testing.T) {
	type setup struct {
		rules, source string
		grid          layouts.Grid
		modules       int
	}
	var (
		mamba = setup{string(must.Get(rules.Load("mamba-tp")).Text()), filepath.Join(fixtures.Path(t, "tp/ws2-embeddings"), "logical.safetensors"), layouts.Grid{TP: 2}, 2}
		popxl = setup{string(must.Get(rules.Load("popxl-2d")).Text()), fixtures.Path(t, "hf/bloom"), layouts.Grid{TP: 2, TP2: 2}, 1}
		moe   = setup{string(must.Get(os.ReadFile(examplePath))), fixtures.Path(t, "hf/qwen3_moe"), layouts.Grid{TP: 2, EP: 4}, 1 + 4*8}
	)
	const words, positions, bloomWords = "embeddings.word_embeddings", `"*position_embeddings.weight"`, "transformer.word_embeddings"
	for name, c := range map[string]struct {
		setup
		edits []string // old, new, ...
		want  string   // the first module to fail
	}{
		"sound mamba":             {mamba, nil, ""},
		"bias counted twice":      {mamba, []string{"rank0: tp", "replicate: true"}, "fc1"},
		"bias after the sum":      {mamba, []string{"rank0: tp", "replicate: true", "activation: silu", "activation: gelu\n    bias_after_sum: true"}, ""},
		"columns dealt in chunks": {mamba, []string{`bias}"`, "bias}\"\n    chunks: 2"}, "fc1"},
		"row layer split by rows": {mamba, []string{"axis: 1, multiple", "axis: 0, multiple"}, "fc1"},
		"words split by columns":  {mamba, []string{"split: {axis: 0}", "split: {axis: 1}"}, words},
		"positions in chunks":     {mamba, []string{positions, positions + "\n    chunks: 2"}, words},
		"sound popxl":             {popxl, nil, ""},
		"replicas in other order": {popxl, []string{"grid: [tp, tp2]", "grid: [tp2, tp]"}, bloomWords},
		"norm in chunks":          {popxl, []string{"split: {axis: 0, over: tp2}", "chunks: 2\n    split: {axis: 0, over: tp2}"}, bloomWords},
		"sound experts":           {moe, nil, ""},
		"up before gate":          {moe, []string{"gate_proj.weight", "up_proj.weight", "up_proj.weight", "gate_proj.weight"}, "model.layers.0.mlp.experts.0.gate_proj"},
	} {
		t.Run(name, func(t *testing.T) {
			out := route{to: ruleFile(t, strings.NewReplacer(c.edits...).Replace(c.rules)), grid: c.grid}.run(t, c.source)
			if diff := must.Get(moeckpt.Diff(t.Context(), c.source, out, moeckpt.OpenOptions{})); !diff.OK() {
				t.Fatalf("the tensors differ: %+v", diff.Findings)
			}
			if first := append(failures(t, verifyPair(t, c.source, out), c.modules), "")[0]; first != c.want {
				t.Errorf("the first module to fail is %q, want %q", first, c.want)
			}
		})
	}
}

func TestKnownFamilyRunsItsModulesAndItsForward(t *testing.T) {
	src, sound := fixtures.Path(t, "hf/qwen3_moe"), string(must.Get(os.ReadFile(examplePath)))
	upFirst := strings.NewReplacer("gate_proj.weight", "up_proj.weight", "up_proj.weight", "gate_proj.weight").Replace(sound)
	for text, wantErr := range map[string]error{sound: nil, upFirst: moeckpt.ErrDifferent} {
		split := route{to: ruleFile(t, text), grid: layouts.Grid{TP: 2}}.run(t, src)
		o := moeckpt.ConvertOptions{To: "hf", Verify: true, Device: "cpu"}
		summary, err := moeckpt.Convert(t.Context(), split, filepath.Join(t.TempDir(), "out"), o)
		if !errors.Is(err, wantErr) {
			t.Fatalf("got %v, want %v", err, wantErr)
		}
		recorded := must.Get(moeckpt.Verify(t.Context(), split, "", moeckpt.VerifyOptions{Device: "cpu", Expect: filepath.Join(src, "expected.safetensors")}))
		for _, report := range []*verify.Report{summary.Verification, recorded} {
			if failed := failures(t, report, 1+4*8); report.Forward == nil || (failed == nil) != (wantErr == nil) {
				t.Errorf("%v failed; the checks are %+v", failed, report.Checks)
			}
		}
	}
}
