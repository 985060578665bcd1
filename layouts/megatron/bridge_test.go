package megatron_test

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

// bridgeTwins gives the twin of each checkpoint that Megatron-Bridge saved.
var bridgeTwins = map[string]string{
	"qwen3_moe-import":                  "hf/qwen3_moe",
	"qwen3_moe-tp2-pp2-ep2-etp1":        "hf/qwen3_moe",
	"qwen3_vl_moe-import":               "families/hf/qwen3_vl_moe",
	"qwen3_vl_moe-deep-tp2-ep2-etp1":    "bridge/hf/qwen3_vl_moe-deep",
	"qwen3_5_moe-import":                "linear/hf/qwen3_5_moe",
	"qwen3_5_moe-deep-tp2-pp2-ep2-etp1": "bridge/hf/qwen3_5_moe-deep",
	"glm4v_moe-tp2-ep2-etp1":            "families/hf/glm4v_moe",
	"kimi_k25-import":                   "families/hf/kimi_k25",
	"gemma4-import":                     "bridged/hf/gemma4",
	"mimo_v2_flash-import":              "bridged/hf/mimo_v2_flash",
}

func iterationOf(root string) string { return must.Get(filepath.Glob(root + "/iter_*"))[0] }

func runConfigOf(root string) (sections struct{ Model, Checkpoint map[string]any }) {
	must.Do(yaml.Unmarshal(must.Get(os.ReadFile(iterationOf(root)+"/run_config.yaml")), &sections))
	return sections
}

func TestBridgeFixturesConvertToTheirTwins(t *testing.T) {
	for name, twin := range bridgeTwins {
		t.Run(name, func(t *testing.T) {
			// The config alone: a model's directory could give the tower back.
			twin := fixtures.Path(t, twin)
			source := open(t, fixtures.Path(t, "bridge/"+name), twin+"/config.json")
			if warnings := strings.Join(source.Warnings, "\n"); strings.Contains(warnings, "does not know") {
				t.Error(warnings)
			}
			o := options{To: "hf"}
			o.Config = twin + "/config.json"
			wantSame(t, open(t, twin, ""), open(t, convert(t, source.Path, o), ""), tensorsOnly)
		})
	}
}

// What is written has the keys, shapes and objects that Bridge saved of the same model, and its settings.
func TestBridgeOutputIsLikeBridgesOwn(t *testing.T) {
	// These have one meaning under several spellings, or are choices of a training recipe.
	free := regexp.MustCompile(`^(.*_parallel.*|microbatch_.*|.*dtype|.*_vocab.*|moe_aux_loss_coeff|moe_router_pre_softmax|.*_token_id|vision_config|` +
		`text_config|interleaved_attn_pattern|rotary_percent|hidden_dropout|moe_router_topk_scaling_factor|` +
		`moe_router_num_groups|moe_router_group_topk|moe_token_dispatcher_type|` +
		`seq_length|ffn_hidden_size|attention_dropout|hetereogenous_dist_checkpoint|experimental_attention_variant)$`)
	for name, twin := range bridgeTwins {
		t.Run(name, func(t *testing.T) {
			theirs, ours := fixtures.Path(t, "bridge/"+name), convert(t, fixtures.Path(t, twin), options{To: "bridge"})
			want, wantObjects := distWeights(theirs)
			got, gotObjects := distWeights(ours)
			for _, key := range slices.Sorted(maps.Keys(want)) {
				isTower := !strings.HasPrefix(key, "language_model.") && want["language_model.embedding.word_embeddings.weight"].Data != nil
				if got[key].Data == nil || isTower && (!bytes.Equal(got[key].Data, want[key].Data) || !got[key].Shape.Equal(want[key].Shape)) {
					t.Errorf("%s is missing or differs", key)
				}
			}
			for _, object := range wantObjects {
				if strings.Contains(object, "_extra_state") && !slices.Contains(gotObjects, object) {
					t.Errorf("%s is missing", object)
				}
			}
			saved := runConfigOf(theirs).Model
			for key, value := range runConfigOf(ours).Model {
				if !free.MatchString(key) && !cmp.Equal(asNumber(value), asNumber(saved[key])) {
					t.Errorf("%s is %v; Bridge saved %v", key, value, saved[key])
				}
			}
		})
	}
}

// asNumber makes 1000 and 1000.0 equal, and so None, False and 0.
func asNumber(value any) any {
	if items, ok := value.([]any); ok {
		for i := range items {
			items[i] = asNumber(items[i])
		}
	}
	if n, ok := value.(int); ok {
		return float64(n)
	} else if value == nil || value == false {
		return 0.0
	}
	return value
}

// Bridge's export needs these keys at the least.
func TestRunConfigHasWhatTheExportNeeds(t *testing.T) {
	for _, family := range []string{"qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss"} {
		var least struct{ Model map[string]any }
		must.Do(yaml.Unmarshal(must.Get(os.ReadFile(fixtures.Path(t, "run_config/"+family+".yaml"))), &least))
		out := convert(t, twin(t, family), options{To: "bridge"})
		written := runConfigOf(out).Model
		for key, want := range least.Model {
			if got, ok := written[key]; !ok || !cmp.Equal(asNumber(got), asNumber(want)) {
				t.Errorf("%s: %s is %v, want %v", family, key, got, want)
			}
		}
		// PyYAML would read 1e-06 as a string.
		wantText(t, string(must.Get(os.ReadFile(iterationOf(out)+"/run_config.yaml"))), "layernorm_epsilon: 0.0000")
	}
}

func reshardBridge(t *testing.T, src string, o options) string {
	t.Helper()
	dst := filepath.Join(t.TempDir(), "out")
	o.NoSync, o.Verify, o.Device = true, true, "cpu"
	_, err := moeckpt.Reshard(t.Context(), src, dst, o)
	must.OK(t, err)
	return dst
}

func TestReshardKeepsABridgeCheckpointOne(t *testing.T) {
	const name = "qwen3_vl_moe-deep-tp2-ep2-etp1"
	src := fixtures.Path(t, "bridge/"+name)
	out := reshardBridge(t, src, options{Grid: grid{TP: 1, PP: 2, EP: 4}})
	want := runConfigOf(src)
	maps.Copy(want.Model, map[string]any{
		"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 2, "expert_model_parallel_size": 4, "microbatch_group_size_per_vp_stage": 2,
		"sequence_parallel": false,
	})
	if diff := cmp.Diff(want, runConfigOf(out)); diff != "" {
		t.Error(diff)
	}
	for _, file := range []string{"latest_checkpointed_iteration.txt", "latest_train_state.pt", "iter_0000020/train_state.pt"} {
		if !bytes.Equal(must.Get(os.ReadFile(out+"/"+file)), must.Get(os.ReadFile(src+"/"+file))) {
			t.Errorf("%s changed", file)
		}
	}
	twin := fixtures.Path(t, bridgeTwins[name])
	wantSame(t, open(t, twin, ""), open(t, foreign(out), twin+"/config.json"), tensorsOnly)

	renumbered := reshardBridge(t, src, options{Dialect: dialect{Iteration: 7}})
	must.Do(os.Remove(renumbered + "/latest_checkpointed_iteration.txt"))
	if c := open(t, renumbered, ""); c.Iteration != 7 || c.Layout != "megatron-dist" || c.SavedBy != "Megatron-Bridge" {
		t.Errorf("the train state leads to iteration %d of %s", c.Iteration, c.Layout)
	}
}

func TestBridgeCarriesTrainingState(t *testing.T) {
	o := options{To: "bridge", Verify: true, Device: "cpu"}
	o.WithOptimizer = true
	out := reshardBridge(t, convert(t, fixtures.Path(t, trained), o), options{Grid: grid{TP: 2}})
	if c := open(t, out, ""); c.Iteration != 100 || c.Optimizer == nil || runConfigOf(out).Checkpoint["save_optim"] != true {
		t.Errorf("iteration %d, optimizer %v", c.Iteration, c.Optimizer)
	}
}

func TestBridgeNeedsTheTower(t *testing.T) {
	o := options{To: "bridge"}
	o.Drop = []string{"model.visual.*"}
	_, err := tryConvert(t, fixtures.Path(t, "families/hf/qwen3_vl_moe"), o)
	must.Fail(t, err, "without its tower")
}

func TestBridgesModelIsFoundInTheCache(t *testing.T) {
	cache, src := t.TempDir(), fixtures.Copy(t, "bridge/qwen3_moe-import")
	t.Setenv("HF_HUB_CACHE", cache)
	_, err := tryConvert(t, src, options{To: "hf"})
	must.Fail(t, err, "--config", `made from "hf/qwen3_moe"`)

	must.Do(os.CopyFS(cache+"/models--hf--qwen3_moe/snapshots/beef", os.DirFS(twin(t, "qwen3_moe"))))
	wantSame(t, open(t, twin(t, "qwen3_moe"), ""), open(t, convert(t, src, options{To: "hf"}), ""), tensorsOnly)

	file := iterationOf(src) + "/run_config.yaml"
	must.Do(os.WriteFile(file, bytes.Replace(must.Get(os.ReadFile(file)), []byte("hf_model_revision: null"), []byte("hf_model_revision: cafe"), 1), 0o666))
	_, err = tryConvert(t, src, options{To: "hf"})
	must.Fail(t, err, `"hf/qwen3_moe@cafe"`)
}

func TestLayerKeys(t *testing.T) {
	const numbered = "decoder.layers.0.mlp.router.weight"
	out := convert(t, twin(t, "qwen3_moe"), options{To: "megatron-dist", Dialect: dialect{LayerKeys: "numbered"}})
	for style, dir := range map[string]string{
		"numbered": out,
		"kept":     reshardBridge(t, out, options{Grid: grid{EP: 2}}),
		"stacked":  reshardBridge(t, out, options{Dialect: dialect{LayerKeys: "stacked"}}),
	} {
		weights, _ := distWeights(dir)
		if want := style != "stacked"; (weights[numbered].Data != nil) != want || strings.Contains(flagsOf(dir), "[1,1,1,1]") != want {
			t.Errorf("%s: the keys or the flags are of the other style:\n%s", style, flagsOf(dir))
		}
	}
	_, err := tryConvert(t, twin(t, "deepseek_v3"), options{To: "megatron-dist", Dialect: dialect{LayerKeys: "stacked"}})
	must.Fail(t, err, "all alike")
	_, err = tryConvert(t, twin(t, "qwen3_moe"), options{To: "megatron", Dialect: dialect{LayerKeys: "numbered"}})
	must.Fail(t, err, "--layer-keys does not apply")
}

func TestAValueHeadIsNamed(t *testing.T) {
	critic := convert(t, twin(t, "qwen3_moe"), options{To: "megatron"})
	editTorch(rankFiles(critic)[0], func(root *pickle.Dict) {
		for _, state := range stateDicts(root) {
			state.Set("output_layer.weight", tensor.NewBlock(tensor.BF16, tensor.Shape{1, 32}))
		}
	})
	_, err := tryConvert(t, critic, options{To: "hf"})
	must.Fail(t, err, "value head")
}
