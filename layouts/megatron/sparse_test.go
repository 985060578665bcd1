package megatron_test

import (
	"bytes"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
)

// sparseVariant returns a random model with the config of a twin that has indexers, changed as given.
func sparseVariant(t *testing.T, family string, changes map[string]any) string {
	t.Helper()
	var config map[string]any
	must.Do(json.Unmarshal(must.Get(os.ReadFile(filepath.Join(fixtures.Path(t, "sparse/hf/"+family), "config.json"))), &config))
	for _, list := range []string{"indexer_types", "layer_types", "mlp_layer_types"} {
		delete(config, list)
	}
	maps.Copy(config, changes)
	like, dst := filepath.Join(t.TempDir(), "config.json"), filepath.Join(t.TempDir(), "model")
	must.Do(os.WriteFile(like, must.Get(json.Marshal(config)), 0o644))
	must.Get(moeckpt.Synth(t.Context(), dst, moeckpt.SynthOptions{Like: like, RunOptions: moeckpt.RunOptions{NoSync: true}}))
	return dst
}

func TestStagesStartWithAnIndexer(t *testing.T) {
	// Layers 0, 1, 2, 6 and 10 have one.
	src := sparseVariant(t, "glm_moe_dsa", map[string]any{"num_hidden_layers": 12, "index_topk_freq": 4, "index_skip_topk_offset": 3})
	out := convert(t, src, options{To: "megatron", Grid: grid{TP: 2, PP: 3}})
	wantText(t, flagsOf(out), "--decoder-first-pipeline-num-layers 2\n--decoder-last-pipeline-num-layers 6\n", "\n--sequence-parallel\n",
		"--dsa-indexer-topk-freq 4\n--dsa-indexer-skip-topk-offset 3\n")
	wantSame(t, open(t, src, ""), open(t, foreign(out), ""), tensorsOnly)

	_, err := tryConvert(t, src, options{To: "megatron", Grid: grid{PPLayers: []int{5, 7}}})
	must.Fail(t, err, "layer 5, which shares the indexer", "the nearest that works is 6,6")
	_, err = tryConvert(t, src, options{To: "megatron", Grid: grid{PP: 6}})
	must.Fail(t, err, "5 stages at most")
}

func TestHashLayersLieWithTheEmbedding(t *testing.T) {
	src := sparseVariant(t, "deepseek_v4", map[string]any{"num_hidden_layers": 4, "num_hash_layers": 3, "compress_ratios": []int{128, 4, 0, 4, 128}})
	out := convert(t, src, options{To: "megatron", Grid: grid{PP: 2}})
	wantText(t, flagsOf(out), "--pipeline-model-parallel-layout 'Ettt|tmL'", "--csa-compress-ratios '[128,4,0,4,128]'", "the dev branch")
	wantSame(t, open(t, src, ""), open(t, foreign(out), ""), tensorsOnly)

	_, err := tryConvert(t, src, options{To: "megatron", Grid: grid{PPLayers: []int{2, 2}}})
	must.Fail(t, err, "layer 2, which routes by token", "3,1")
	_, err = tryConvert(t, src, options{To: "megatron", Grid: grid{TP: 2}})
	must.Fail(t, err, "one tensor rank; valid: 1")
}

// Megatron stacks the layers of torch_dist unless --moe-layer-freq is a list.
func TestLayersWithoutAnIndexerAreNumbered(t *testing.T) {
	src := sparseVariant(t, "glm_moe_dsa", map[string]any{"first_k_dense_replace": 0})
	out := convert(t, src, options{To: "megatron-dist"})
	wantText(t, flagsOf(out), "--moe-layer-freq '[1,1,1,1]'")
	if weights, _ := distWeights(out); weights["decoder.layers.2.self_attention.core_attention.indexer.linear_wk.weight"].Data == nil {
		t.Error("layer 2 has no indexer under its own number")
	}
}

func TestIndexersAtNoPeriodAreRefused(t *testing.T) {
	src := sparseVariant(t, "glm_moe_dsa", map[string]any{"index_topk_pattern": "FSFF"})
	_, err := tryConvert(t, src, options{To: "megatron"})
	must.Fail(t, err, "fixed period, and layer 3 breaks it")
}

func TestOtherKindsOfSparseAttentionAreRefused(t *testing.T) {
	for _, c := range []struct {
		family, key string
		value       any
	}{
		{"deepseek_v32", "dsa_indexer_scoring_relu", false},
		{"deepseek_v32", "enable_hyper_connections", true},
		{"deepseek_v4", "csa_dense_mode", true},
		{"deepseek_v4", "rotary_percent", 0.5},
		{"deepseek_v4", "csa_compress_ratios", &pickle.List{Items: []any{0, 4}}},
	} {
		out := foreign(convert(t, fixtures.Path(t, "sparse/hf/"+c.family), options{To: "megatron"}))
		editTorch(rankFiles(out)[0], func(root *pickle.Dict) { argsIn(root).Set(c.key, c.value) })
		_, err := moeckpt.Open(t.Context(), out, moeckpt.OpenOptions{})
		must.Fail(t, err, c.key)
	}
}

func TestAnIndexerThatTheConfigDoesNotNameIsCarried(t *testing.T) {
	dir := fixtures.Copy(t, "sparse/hf/deepseek_v32")
	path := filepath.Join(dir, "config.json")
	must.Do(os.WriteFile(path, bytes.Replace(must.Get(os.ReadFile(path)), []byte("deepseek_v32"), []byte("deepseek_v3"), 1), 0o644))
	if m := open(t, dir, "").Model; m.Spec == nil || len(m.Carried) != 15 {
		t.Errorf("carried %q, want the five tensors of each of three indexers", m.Carried)
	}
}
