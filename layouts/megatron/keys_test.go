package megatron_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron"
	"github.com/moeckpt/moeckpt/model"
)

func withArgs(t *testing.T, values map[string]any) string {
	dir := fixtures.Copy(t, oneRank)
	setArgs(dir, values)
	return dir
}

// asBridge returns a checkpoint whose run_config.yaml has more lines in its model section.
func asBridge(t *testing.T, lines string) string {
	out := foreign(convert(t, twin(t, "qwen3_moe-tied-yarn"), options{To: "megatron-dist"}))
	editTorch(filepath.Join(out, "release/common.pt"), func(root *pickle.Dict) { root.Delete("args") })
	write(out, "release/run_config.yaml", strings.Replace(runConfig, "model:\n", "model:\n  "+lines+"\n", 1))
	return out
}

func warningsOf(t *testing.T, path, config string) string {
	t.Helper()
	return strings.Join(open(t, path, config).Warnings, "\n")
}

func TestEveryKeyOfTheFixturesIsClassed(t *testing.T) {
	for _, name := range append(fixtures.Glob(t, "megatron/*"), trained, "bridge/qwen3_moe-import", "bridge/qwen3_moe-tp2-pp2-ep2-etp1") {
		c := open(t, fixtures.Path(t, name), "")
		if keys, unknown := megatron.UnknownKeys(c.Checkpoint); keys < 200 || len(unknown) > 0 {
			t.Errorf("%s: of %d keys these have no class: %v", name, keys, unknown)
		}
	}
	eachFixture(t, func(t *testing.T, f fixture) {
		if warnings := warningsOf(t, f.path, twin(t, f.family)); strings.Contains(warnings, "does not know") || strings.Contains(warnings, "vocab_size") {
			t.Error(warnings)
		}
	})
}

func TestSettingsWithNoTensorAreRefusedOrNamed(t *testing.T) {
	const refused, warned, silent = "refused", "warned", "silent"
	for _, c := range []struct {
		key   string
		value any
		want  string
	}{
		{"attn_logit_softcapping", 30.0, refused},
		{"activation_func_tanh_clamp_scale", 4.0, refused},
		{"activation_func_tanh_clamp_scale_linear", 4.0, refused},
		{"moe_shortcut_connection", true, refused},
		{"embedding_multiplier_scale", 12.0, refused},
		{"embedding_multiplier_scale", 1.0, silent},
		{"moe_router_force_load_balancing", true, warned},
		{"moe_router_force_biased", 0.5, warned},
		{"moe_expert_capacity_factor", 1.25, warned},
		{"logits_scaling", 8.0, warned},
		{"attention_variant", "sparse", warned},
		{"use_parallel_residual", true, warned},
		{"attn_log_scaling", true, warned},
		{"something_new", true, warned},
		{"something_new", false, silent},
		{"moe_shortcut_connection", false, silent},
		{"log_something_new", true, silent},
	} {
		for _, path := range []string{withArgs(t, map[string]any{c.key: c.value}), asBridge(t, fmt.Sprint(c.key, ": ", c.value))} {
			got, says := silent, ""
			if opened, err := moeckpt.Open(t.Context(), path, moeckpt.OpenOptions{}); err != nil {
				got, says = refused, err.Error()
			} else if must.Do(opened.Close()); len(opened.Warnings) > 0 {
				got, says = warned, fmt.Sprint(opened.Warnings)
			}
			if got != c.want || got != silent && !strings.Contains(says, c.key) {
				t.Errorf("%s=%v is %s; want %s by name: %s", c.key, c.value, got, c.want, says)
			}
		}
	}
	if warnings := warningsOf(t, withArgs(t, map[string]any{"team": "x", "rollouts": 4}), ""); warnings != "" {
		t.Errorf("a fork's settings for its run: %s", warnings)
	}
	wantText(t, warningsOf(t, asBridge(t, "novelty: {size: 4}"), ""), "novelty")
}

func TestBridgeSavesGateAndUpWithoutInterleaving(t *testing.T) {
	want := twin(t, "qwen3_moe-tied-yarn")
	source := asBridge(t, "moe_mlp_glu_interleave_size: 32\n  moe_shared_expert_glu_interleave_size: 32")
	for _, path := range []string{source, convert(t, source, options{})} {
		wantSame(t, open(t, want, ""), open(t, path, want), tensorsOnly)
	}
}

func TestWhatArgsCannotSayIsRefusedByName(t *testing.T) {
	for says, change := range map[string]func(layer *model.Layer, mtp bool){
		"bidirectional":    func(l *model.Layer, _ bool) { l.Attention.Bidirectional = true },
		"Attention.Window": func(l *model.Layer, mtp bool) { l.Attention.Window = map[bool]int{true: 8}[mtp] },
	} {
		m := *open(t, twin(t, "deepseek_v3-mtp"), "").Model
		m.Spec = m.Spec.Clone()
		for i := range len(m.Spec.Layers) + 1 {
			change(m.Spec.Layer(i), i == len(m.Spec.Layers))
		}
		for _, layout := range []layouts.Layout{megatron.Torch, megatron.Dist, megatron.MindSpeed} {
			_, err := layout.Place(&m, layouts.Target{})
			must.Fail(t, err, says)
		}
	}
}

func TestLlama3FactorThatPretrainGPTIgnores(t *testing.T) {
	const says = "ignores --rope-scaling-factor 16"
	for factor, warns := range map[float64]bool{8: false, 16: true} {
		source := variant(t, "qwen3_moe", map[string]any{"rope_parameters": map[string]any{
			"rope_type": "llama3", "rope_theta": 1e4, "factor": factor, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192,
		}})
		out := convert(t, source, options{To: "megatron-dist"})
		for _, text := range []string{flagsOf(out), warningsOf(t, out, ""), warningsOf(t, foreign(out), "")} {
			if strings.Contains(text, "ignores") != warns || warns && !strings.Contains(text, says) {
				t.Errorf("factor %v: %s", factor, text)
			}
		}
	}
	bridge := asBridge(t, "rope_scaling: true\n  rope_scaling_factor: 16")
	file := filepath.Join(bridge, "release/run_config.yaml")
	write(file, "", strings.Replace(string(must.Get(os.ReadFile(file))), "type: yarn", "type: rope", 1))
	if c := open(t, bridge, ""); c.Model.Spec.Layers[0].Attention.Rope.Scaling.Factor != 16 || slices.ContainsFunc(c.Warnings, func(w string) bool { return strings.Contains(w, says) }) {
		t.Errorf("Bridge's factor is not trusted: %v", c.Warnings)
	}
}

func TestLinearRopeThatOldReleasesIgnore(t *testing.T) {
	dir := withArgs(t, map[string]any{"rotary_seq_len_interpolation_factor": 2})
	if warnings := warningsOf(t, dir, ""); warnings != "" {
		t.Errorf("release 0.20: %s", warnings)
	}
	editTorch(rankFiles(dir)[0], func(root *pickle.Dict) { argsIn(root).Delete("mtp_detach_heads") })
	wantText(t, warningsOf(t, dir, ""), "before release 0.19")
}
