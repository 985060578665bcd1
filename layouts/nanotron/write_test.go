package nanotron_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"go.yaml.in/yaml/v3"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/nanotron"
	"github.com/moeckpt/moeckpt/model"
)

func TestBothRopeConventionsGiveTheSameLogits(t *testing.T) {
	const bias = "model/model/decoder/0/pp_block/attn/qkv_proj/model_bias_pp-rank-0-of-1_tp-rank-0-of-2.safetensors"
	var stored []string
	for _, interleaved := range []bool{false, true} {
		options := on(2, 1, 1)
		options.Dialect.RopeInterleaved = &interleaved
		dst := must.Get(convert(t, fixtures.Path(t, qwenTwin), options))
		wantExpected(t, dst, qwenTwin)
		stored = append(stored, read(t, dst, bias))
		if want := fmt.Sprint("rope_interleaved: ", interleaved); !strings.Contains(read(t, dst, "config.yaml"), want) {
			t.Errorf("config.yaml lacks %q", want)
		}
	}
	if stored[0] == stored[1] {
		t.Error("the two conventions store the same rows")
	}
}

func TestOtherShapesAndGrids(t *testing.T) {
	const attention = `"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 101, "max_position_embeddings": 64`
	llamoe := func(hidden, experts int) string {
		return fmt.Sprintf(`{"model_type": "llamoe", "hidden_size": %d, "intermediate_size": 128, "num_local_experts": %d, "num_experts_per_tok": 1, %s}`, hidden, experts, attention)
	}
	qwen := func(more string) string {
		return `{"model_type": "qwen2_moe", "hidden_size": 48, "intermediate_size": 24, "moe_intermediate_size": 24,
			"shared_expert_intermediate_size": 12, "num_experts": 5, "num_experts_per_tok": 3, ` + attention + more + `}`
	}
	for name, test := range map[string]struct {
		config string
		grids  [][3]int
	}{
		"square shards":  {llamoe(256, 4), [][3]int{{1, 1, 2}, {2, 2, 1}, {1, 3, 1}}},
		"split experts":  {llamoe(16, 6), [][3]int{{4, 1, 2}, {4, 2, 3}, {1, 1, 3}}},
		"one expert":     {llamoe(128, 1), [][3]int{{1, 1, 1}, {2, 1, 1}}},
		"hidden = 2 x M": {qwen(""), [][3]int{{4, 2, 1}, {1, 1, 1}}},
		"tied, no bias":  {qwen(`, "tie_word_embeddings": true, "qkv_bias": false, "mlp_only_layers": [0]`), [][3]int{{2, 3, 1}}},
		"linear, window": {qwen(`, "rope_scaling": {"rope_type": "linear", "factor": 4}, "use_sliding_window": true, "sliding_window": 3,
			"layer_types": ["sliding_attention", "sliding_attention"]`), [][3]int{{2, 1, 1}}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config, original := filepath.Join(t.TempDir(), "config.json"), filepath.Join(t.TempDir(), "hf")
			write(t, config, test.config)
			must.Get(moeckpt.Synth(t.Context(), original, moeckpt.SynthOptions{Like: config}))
			src := original
			for _, grid := range test.grids {
				src = must.Get(convert(t, src, on(grid[0], grid[1], grid[2])))
				wantEquivalent(t, original, src)
			}
		})
	}
}

// enable_shared_expert is off by default in nanotron. transformers then wants a shared expert of width 0.
func TestNoSharedExpert(t *testing.T) {
	config, original := filepath.Join(t.TempDir(), "config.json"), filepath.Join(t.TempDir(), "hf")
	write(t, config, read(t, fixtures.Path(t, qwenTwin), "config.json"))
	replace(t, filepath.Dir(config), "config.json", `"shared_expert_intermediate_size": 56`, `"shared_expert_intermediate_size": 0`)
	must.Get(moeckpt.Synth(t.Context(), original, moeckpt.SynthOptions{Like: config}))
	trained := must.Get(convert(t, original, on(1, 1, 1)))
	must.OK(t, errors.Join(os.Remove(filepath.Join(trained, "moeckpt.json")), os.RemoveAll(filepath.Join(trained, "moeckpt"))))
	exported := must.Get(convert(t, trained, moeckpt.ConvertOptions{To: "hf"}))
	wantEquivalent(t, original, exported)
	if weights := read(t, exported, "model.safetensors"); !strings.Contains(weights, "layers.3.mlp.shared_expert_gate.weight") {
		t.Error("transformers would miss the shared expert's gate")
	}
}

func TestTokenIDsWrittenAsFloatsAreExported(t *testing.T) {
	trained := fixtures.Copy(t, "nanotron/qwen2moe-tied-tp2-pp2-ep1-interleaved")
	replace(t, trained, "model_config.json", `"bos_token_id": 1`, `"bos_token_id": 7.0`)
	exported := must.Get(convert(t, trained, moeckpt.ConvertOptions{To: "hf"}))
	if config := read(t, exported, "config.json"); !strings.Contains(config, `"bos_token_id": 7,`) {
		t.Errorf("the config is %s", config)
	}
}

func TestReshardKeepsWhatIsNotNamed(t *testing.T) {
	for fixture, change := range map[string]layouts.Grid{
		"nanotron/llamoe-tp2-pp2-ep2":                    {TP: 4},
		"nanotron/qwen2moe-tied-tp2-pp2-ep1-interleaved": {TP: 1},
	} {
		src, dst := fixtures.Path(t, fixture), filepath.Join(t.TempDir(), "out")
		must.Get(moeckpt.Reshard(t.Context(), src, dst, moeckpt.ConvertOptions{Grid: change, RunOptions: moeckpt.RunOptions{NoSync: true}}))
		wantEquivalent(t, src, dst)
		before, after := open(t, src, ""), open(t, dst, "")
		before.Grid.TP = change.TP
		if diff := cmp.Diff(before.Grid, after.Grid) + cmp.Diff(before.Dialect, after.Dialect); diff != "" {
			t.Error(diff)
		}
		for _, name := range []string{"config.yaml", "checkpoint_metadata.json", "model_config.json"} {
			var want, got map[string]any
			tp := strings.NewReplacer(" tp: 2", fmt.Sprint(" tp: ", change.TP), `"tp": 2`, fmt.Sprint(`"tp": `, change.TP))
			must.OK(t, yaml.Unmarshal([]byte(tp.Replace(read(t, src, name))), &want))
			must.OK(t, yaml.Unmarshal([]byte(read(t, dst, name)), &got))
			if diff := cmp.Diff(want, got, ignoreNulls); diff != "" {
				t.Errorf("%s: %s", name, diff)
			}
		}
		for name := range weightFiles(t, dst) {
			if strings.Contains(name, "-rank-") && strings.Contains(name, "model_model_") != strings.Contains(fixture, "llamoe") {
				t.Fatalf("%s has changed its style", name)
			}
		}
	}
}

var ignoreNulls = cmpopts.IgnoreMapEntries(func(_ string, value any) bool { return value == nil })

func TestImpossibleTargetsAreRefused(t *testing.T) {
	dialect := func(d layouts.Dialect) moeckpt.ConvertOptions { return moeckpt.ConvertOptions{Dialect: d} }
	for _, test := range []struct {
		twin    string
		options moeckpt.ConvertOptions
		want    string
	}{
		{llamoeTwin, on(1, 1, 4), "expert 0 only, and the others are lost; valid: 1 2"},
		{llamoeTwin, on(1, 1, 8), "expert 0 only"},
		{llamoeTwin, on(1, 1, 3), "--ep 3 does not divide 4 experts; valid: 1 2"},
		{llamoeTwin, on(8, 1, 1), "--tp 8 does not divide 4 key-value heads; valid: 1 2 4"},
		{llamoeTwin, on(1, 5, 1), "valid: 1 to 4"},
		{qwenTwin, on(1, 1, 2), "no expert parallelism"},
		{qwenTwin, moeckpt.ConvertOptions{Grid: layouts.Grid{VPP: 2}}, "--vpp does not apply"},
		{qwenTwin, dialect(layouts.Dialect{NanotronVersion: "1.2"}), "valid: 1.4 1.5"},
		{llamoeTwin, dialect(layouts.Dialect{NanotronVersion: "2"}), "valid: 1.2 1.3 1.4 1.5"},
		{llamoeTwin, dialect(layouts.Dialect{RopeInterleaved: new(false)}), "always interleaved"},
		{"hf/mixtral", on(1, 1, 1), "does not renormalise"},
		{"hf/qwen3_moe", moeckpt.ConvertOptions{Edits: moeckpt.Edits{AllowLossy: true}}, "neither norms nor clamps"},
		{"hf/deepseek_v3-mtp", moeckpt.ConvertOptions{Edits: moeckpt.Edits{AllowLossy: true}}, "no latent attention"},
		{"hf/gpt_oss", moeckpt.ConvertOptions{Edits: moeckpt.Edits{AllowLossy: true}}, "no biases and no clamp"},
	} {
		dst, err := convert(t, fixtures.Path(t, test.twin), test.options)
		must.Fail(t, err, test.want)
		if _, err := os.Stat(dst); err == nil {
			t.Errorf("%s: something was written", test.want)
		}
	}
}

func TestAnotherFunctionNeedsAllowLossy(t *testing.T) {
	for _, test := range []struct {
		twin string
		edit func(*model.Layer)
		want string
	}{
		{qwenTwin, func(l *model.Layer) { l.Attention.Rope.Scaling = model.RopeScaling{Kind: "yarn", Factor: 4} }, "ignore the RoPE scaling (yarn)"},
		{qwenTwin, func(l *model.Layer) { l.MoE.Router.Renormalise = true }, "does not renormalise"},
		{qwenTwin, func(l *model.Layer) { l.MoE.Router.TopK = 1 }, "differ from each other"},
		{qwenTwin, func(l *model.Layer) { l.Attention.Window = 8 }, "attention windows"},
		{qwenTwin, func(l *model.Layer) { l.Attention.Bidirectional = true }, "always causal"},
		{qwenTwin, func(l *model.Layer) { l.MoE.Router.Renormalise, l.Attention.Rope.Interleaved = true, true }, "Rope.Interleaved is true"},
		{llamoeTwin, func(l *model.Layer) { l.Attention.Rope.Theta = 5e5 }, "RoPE base would be 10000, not 500000"},
	} {
		m := open(t, fixtures.Path(t, test.twin), "").Model
		test.edit(&m.Spec.Layers[1])
		_, err := nanotron.Layout.Place(m, layouts.Target{})
		must.Fail(t, err, test.want)
		out := must.Get(nanotron.Layout.Place(m, layouts.Target{AllowLossy: true}))
		if !slices.ContainsFunc(out.Warnings, func(w string) bool { return strings.Contains(w, test.want) }) {
			t.Errorf("warnings %q lack %q", out.Warnings, test.want)
		}
	}
}

func TestLayersOfOtherBlocksAreRefusedByName(t *testing.T) {
	for want, edit := range map[string]func(*model.Layer){
		`layer 1 has ["attention"]`:                        func(l *model.Layer) { l.MoE = model.MoE{} },
		`layer 1 has ["moe"]`:                              func(l *model.Layer) { l.Attention = model.Attention{} },
		`layer 1 has ["attention" "dense mlp" "attention"`: func(l *model.Layer) { l.Double, l.Dense = true, 8 },
		"no latent attention block, which layer 1 needs":   func(l *model.Layer) { l.Attention.Latent.KVRank = 8 },
	} {
		m := open(t, fixtures.Path(t, qwenTwin), "").Model
		edit(&m.Spec.Layers[1])
		_, err := nanotron.Layout.Place(m, layouts.Target{AllowLossy: true})
		must.Fail(t, err, want)
	}
}
