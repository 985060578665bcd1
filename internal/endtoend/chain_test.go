package endtoend

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/verify"
)

var chains = flag.Int("chains", 32, "how many random chains to run")

var tensorsOnly = []verify.Check{verify.CheckTensors}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// randomConfig favours the sizes at which a wrong axis does not show in a shape.
func randomConfig(r *rand.Rand, family string) map[string]any {
	heads, headDim := pick(r, 4, 8, 12), pick(r, 4, 8)
	hidden := heads * headDim
	width, experts, layers := pick(r, hidden, hidden/2, 4*(1+r.IntN(9))), pick(r, 4, 8, 12), 1+r.IntN(6)
	keys := map[string]any{
		"model_type": family, "hidden_size": hidden, "vocab_size": 50 + r.IntN(300), "num_hidden_layers": layers,
		"num_attention_heads": heads, "num_key_value_heads": pick(r, heads, 4, 2), "max_position_embeddings": 64,
		"num_experts_per_tok": 2, "tie_word_embeddings": r.IntN(3) == 0, "torch_dtype": "bfloat16", "a_key_of_our_own": []any{1.5, "x"},
	}
	perFamily := map[string]map[string]any{
		"mixtral":     {"intermediate_size": width, "num_local_experts": experts},
		"olmoe":       {"intermediate_size": width, "num_experts": experts},
		"gpt_oss":     {"intermediate_size": width, "num_local_experts": experts, "head_dim": 8, "sliding_window": 5},
		"llamoe":      {"intermediate_size": 128, "num_local_experts": experts, "tie_word_embeddings": false},
		"llama4_text": {"intermediate_size": width, "intermediate_size_mlp": 24, "num_local_experts": experts, "head_dim": 8, "num_hidden_layers": 4},
		"qwen3_moe":   {"moe_intermediate_size": width, "num_experts": experts, "head_dim": 8, "norm_topk_prob": r.IntN(2) == 0},
		"qwen2_moe": {
			"moe_intermediate_size": width, "num_experts": experts, "intermediate_size": 24, "shared_expert_intermediate_size": pick(r, hidden, 40),
			"num_hidden_layers": layers + 1, "mlp_only_layers": pick(r, []int{}, []int{r.IntN(layers + 1)}),
		},
		"deepseek_v3": {
			"moe_intermediate_size": width, "n_routed_experts": experts, "intermediate_size": 24, "num_hidden_layers": layers + 1, "first_k_dense_replace": r.IntN(2),
			"num_key_value_heads": heads, "q_lora_rank": pick[any](r, nil, hidden), "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": pick(r, 4, 6),
			"n_group": 2, "topk_group": 1, "num_nextn_predict_layers": r.IntN(2),
		},
	}
	maps.Copy(keys, perFamily[family])
	return keys
}

// randomStep may name a grid or a layout that the model does not fit.
func randomStep(r *rand.Rand) moeckpt.ConvertOptions {
	grid := layouts.Grid{TP: pick(r, 1, 2, 4), PP: pick(r, 1, 1, 2, 3), EP: pick(r, 1, 2, 3, 4)}
	o := to(pick(r, "megatron", "megatron", "megatron-dist", "mindspeed", "nanotron", "nanotron", "hf-fused", "hf"), grid)
	switch o.To {
	case "hf", "hf-fused":
		o.Grid, o.Dialect.MaxShardSize = layouts.Grid{}, pick[int64](r, 0, 20_000)
	case "nanotron":
		o.Grid.EP, o.Dialect.NanotronVersion = pick(r, 1, 2), pick(r, "", "1.2")
	case "megatron":
		o.Dialect = layouts.Dialect{Impl: pick(r, "", "local"), Experts: pick(r, "", "sequential", "legacy-grouped"), VocabMultiple: pick(r, 0, 1, 8)}
		fallthrough
	default:
		o.Grid.ETP, o.Grid.VPP = pick(r, 0, 1, 2), pick(r, 1, 1, 2)
	}
	return o
}

// Random shapes go through random layouts and grids, pass verification at each, and come back bit for bit.
func TestRandomChains(t *testing.T) {
	families := []string{"mixtral", "qwen3_moe", "qwen2_moe", "olmoe", "gpt_oss", "llama4_text", "deepseek_v3", "llamoe"}
	for seed := range uint64(*chains) {
		family := families[int(seed)%len(families)]
		t.Run(fmt.Sprint(family, "-", seed), func(t *testing.T) {
			t.Parallel()
			r, dir := rand.New(rand.NewPCG(seed, 0)), t.TempDir()
			writeConfig(t, dir, randomConfig(r, family))
			start := filepath.Join(dir, "start")
			_, err := moeckpt.Synth(t.Context(), start, moeckpt.SynthOptions{Like: filepath.Join(dir, "config.json"), Seed: seed, RunOptions: moeckpt.RunOptions{NoSync: true}})
			must.OK(t, err)

			at, widened := start, false
			for steps := 0; steps < 4; {
				o := randomStep(r)
				o.DryRun = true
				// A refusal must come from the layout, before the planner finds something amiss.
				if _, _, err := tryConvert(t, at, o); err != nil {
					if strings.Contains(err.Error(), "has no place for all") || strings.Contains(err.Error(), at) {
						t.Fatalf("%+v: %v", o, err)
					}
					continue
				}
				o.DryRun = false
				t.Log(o.To, o.Grid, o.Dialect)
				at, widened = convert(t, at, o), widened || o.To == "nanotron"
				wantVerified(t, start, at, moeckpt.VerifyOptions{})
				steps++
			}
			end := convert(t, at, to("hf", layouts.Grid{}))
			wantVerified(t, start, end, moeckpt.VerifyOptions{Checks: tensorsOnly})
			wantSameWeights(t, start, end, func(name string) bool { return widened && strings.HasSuffix(name, "mlp.gate.weight") })
			if diff := cmp.Diff(config(t, start), config(t, end)); diff != "" {
				t.Errorf("the config changed: %s", diff)
			}
		})
	}
}
