package megatron_test

import (
	"fmt"
	"math"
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
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

const (
	oneRank   = "megatron/qwen3_moe-torch-tp1"
	fourRanks = "megatron/qwen3_moe-torch-tp2-ep2-etp2"
	dist      = "megatron/qwen3_moe-torch_dist-tp1"
	tracker   = "latest_checkpointed_iteration.txt"
	iteration = "iter_0000007"
)

var tensorsOnly = verify.Options{Checks: []verify.Check{verify.CheckTensors}}

func write(dir, name, text string) {
	must.Do(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
}

func remove(dir string, names ...string) {
	for _, name := range names {
		must.Do(os.RemoveAll(filepath.Join(dir, name)))
	}
}

// editState edits the state dict in each of the files.
func editState(files []string, edit func(state *pickle.Dict)) {
	for _, file := range files {
		editTorch(file, func(root *pickle.Dict) { edit(stateDicts(root)["model"]) })
	}
}

func TestPathsThatPeopleGive(t *testing.T) {
	want := open(t, twin(t, "qwen3_moe"), "")
	for _, name := range []string{oneRank, dist} {
		dir := fixtures.Copy(t, name)
		wantSame(t, want, open(t, filepath.Join(dir, iteration)+"/", ""), tensorsOnly)
		write(dir, tracker, "\ufeff 7 \r\n")
		wantSame(t, want, open(t, dir, ""), tensorsOnly)
		must.Do(os.Rename(filepath.Join(dir, iteration), filepath.Join(dir, "release")))
		write(dir, tracker, "release\n")
		wantSame(t, want, open(t, dir, ""), tensorsOnly)
	}
}

func TestDamagedCheckpointsAreRefused(t *testing.T) {
	args := func(values map[string]any) func(string) { return func(dir string) { setArgs(dir, values) } }
	state := func(edit func(*pickle.Dict)) func(string) {
		return func(dir string) { editState(rankFiles(dir), edit) }
	}
	for _, c := range []struct {
		fixture string
		damage  func(dir string)
		says    string
	}{
		{oneRank, func(dir string) { write(dir, tracker, "../x") }, `holds "../x"; want an iteration number`},
		{oneRank, func(dir string) { write(dir, tracker, "9") }, "selects iter_0000009, which holds no weights; directories that do: [iter_0000007]"},
		{oneRank, func(dir string) { remove(dir, tracker) }, "name one of these directories instead: iter_0000007"},
		{fourRanks, func(dir string) { remove(dir, iteration+"/mp_rank_01_001") }, "mp_rank_01_001 is missing"},
		{fourRanks, func(dir string) { remove(dir, iteration+"/mp_rank_00_000") }, "mp_rank_00_000 is missing"},
		{"megatron/qwen3_moe-torch-tp4-ep2-etp1-grouped", func(dir string) { remove(dir, iteration+"/mp_rank_02_000") }, "up to 0.17 never saved"},
		{fourRanks, func(dir string) { must.Do(os.Mkdir(filepath.Join(dir, iteration, "mp_rank_02_000"), 0o755)) }, "mp_rank_02_000 is no rank of TP2"},
		{fourRanks, func(dir string) { must.Do(os.Truncate(rankFiles(dir)[2], 5000)) }, "mp_rank_01_000/model_optim_rng.pt"},
		{fourRanks, func(dir string) { editTorch(rankFiles(dir)[1], func(root *pickle.Dict) { root.Set("iteration", 8) }) }, "is of iteration 8"},
		{oneRank, func(dir string) {
			editTorch(rankFiles(dir)[0], func(root *pickle.Dict) { root.Set("checkpoint_version", 1.0) })
		}, "checkpoint_version is 1"},
		{oneRank, func(dir string) { editTorch(rankFiles(dir)[0], func(root *pickle.Dict) { root.Delete("args") }) }, "--config"},
		{oneRank, args(map[string]any{"expert_tensor_parallel_size": 2}), "weights were lost at save time"},
		{oneRank, args(map[string]any{"num_experts": 16}), "router.weight: shape [8 32], want [16 32]"},
		{oneRank, args(map[string]any{"num_layers": 5}), "5 layers, but the pipeline stages hold [4]"},
		{oneRank, args(map[string]any{"num_layers": 1 << 40}), "want a whole number from 1 to"},
		{oneRank, args(map[string]any{"num_experts": nil}), "mlp.linear_fc1.weight is missing"},
		{oneRank, args(map[string]any{"moe_mlp_glu_interleave_size": 8}), "moe_mlp_glu_interleave_size is 8"},
		{oneRank, args(map[string]any{"mla_down_proj_fusion": true}), "mla_down_proj_fusion joins a rank's tensors"},
		{oneRank, args(map[string]any{"normalization": "LayerNorm"}), "want RMSNorm"},
		{oneRank, args(map[string]any{"position_embedding_type": "learned_absolute"}), "want rope or yarn"},
		{oneRank, args(map[string]any{"activation_func_clamp_value": 7.0}), "must come together"},
		{oneRank, args(map[string]any{"moe_router_load_balancing_type": "sinkhorn"}), "sinkhorn"},
		{oneRank, state(func(s *pickle.Dict) {
			s.Set("mtp.layers.0.hnorm.weight", tensor.NewBlock(tensor.BF16, tensor.Shape{32}))
		}), "mtp.layers.0.enorm.weight is missing"},
		{oneRank, state(func(s *pickle.Dict) { s.Delete("output_layer.weight") }), "output_layer.weight is missing"},
		{oneRank, state(func(s *pickle.Dict) {
			class := pickle.Global{Module: "transformer_engine.pytorch.tensor.float8_tensor", Name: "Float8Tensor"}
			s.Set("output_layer.weight", &pickle.Object{Class: &pickle.Object{Class: pickle.Global{Module: "__builtin__", Name: "getattr"}, Args: pickle.Tuple{class, "_make_in_reduce_ex"}}})
		}), "as fp8_param_gather leaves it; save with --ckpt-format torch_dist"},
		{"mindspeed/qwen3_moe-tp2-pp2-ep2", args(map[string]any{"moe_tp_extend_ep": true}), "scrambles"},
		{"mindspeed/qwen3_moe-tp1", args(map[string]any{"schedules_method": "dualpipev"}), "another order of layers"},
		{oneRank, state(func(s *pickle.Dict) { s.Delete("decoder.layers.2.mlp.experts.local_experts.7.linear_fc1.weight") }), "local_experts.7.linear_fc1.weight is missing"},
		{oneRank, state(func(s *pickle.Dict) { s.Set("adapter.weight", tensor.NewBlock(tensor.BF16, tensor.Shape{2})) }), "adapter.weight has no place"},
		{oneRank, state(func(s *pickle.Dict) { s.Set("output_layer.weight", tensor.NewBlock(tensor.U8, tensor.Shape{256, 32})) }), "output_layer.weight is U8"},
		{dist, func(dir string) { remove(dir, iteration+"/metadata.json") }, "fsdp_dtensor"},
		{dist, func(dir string) { remove(dir, iteration+"/.metadata") }, "a copy made with *"},
		{dist, func(dir string) { write(dir, iteration+"/metadata.json", `{"sharded_backend": "zarr"}`) }, `sharded_backend is "zarr"`},
		{dist, func(dir string) { must.Do(os.Truncate(filepath.Join(dir, iteration, "__0_0.distcp"), 9000)) }, "__0_0.distcp"},
		{dist, func(dir string) { remove(dir, iteration+"/__0_0.distcp") }, "__0_0.distcp is missing; copy it from the node"},
		{fourRanks, func(dir string) { must.Do(os.Remove(rankFiles(dir)[1])) }, "model_optim_rng.pt is missing; copy it from the node"},
		{dist, dropChunk, "experts.linear_fc2.weight: the stored parts leave a gap"},
	} {
		t.Run(c.says, func(t *testing.T) {
			dir := fixtures.Copy(t, c.fixture)
			c.damage(dir)
			_, err := moeckpt.Open(t.Context(), dir, moeckpt.OpenOptions{})
			must.Fail(t, err, c.says)
		})
	}
}

func dropChunk(dir string) {
	index := must.Get(pickle.Decode(must.Get(os.ReadFile(indexOf(dir)))))
	chunks, _ := pickle.Get[*pickle.List](index, "state_dict_metadata", "decoder.layers.mlp.experts.experts.linear_fc2.weight", "chunks")
	chunks.Items = slices.Delete(chunks.Items, 5, 6)
	must.Do(os.WriteFile(indexOf(dir), must.Get(pickle.Encode(index)), 0o644))
}

// Whatever one arg holds, opening gives an error, or a model that can be placed or refused.
func TestNoArgCausesAPanic(t *testing.T) {
	for _, from := range []struct{ family, to string }{{"deepseek_v3", "mindspeed"}, {"gpt_oss", "megatron"}} {
		small := variant(t, from.family, map[string]any{"num_hidden_layers": 2, "layer_types": nil})
		path := foreign(convert(t, small, options{To: from.to}))
		file := rankFiles(path)[0]
		sound := must.Get(os.ReadFile(file))
		odd := []any{-1, 3, 1 << 22, math.Inf(1), "x", pickle.Tuple{1}}
		for i, entry := range argsIn(readTorch(file)).Entries {
			for _, value := range []any{nil, odd[i%len(odd)]} {
				must.Do(os.WriteFile(file, sound, 0o644))
				setArgs(path, map[string]any{entry.Key.(string): value})
				dir := layouts.OpenDir(path)
				if c, err := megatron.Torch.Open(t.Context(), dir, layouts.Hints{}); err != nil {
					must.Fail(t, err, path)
				} else if _, err := megatron.Torch.Place(c.Model, layouts.Target{Source: c, Reshard: true}); err != nil {
					t.Logf("%v=%v: %v", entry.Key, value, err)
				}
				dir.Close()
			}
		}
	}
}

func TestSavedTokenizerIsExported(t *testing.T) {
	dir := fixtures.Copy(t, dist)
	must.Do(os.MkdirAll(filepath.Join(dir, iteration, "tokenizer"), 0o755))
	write(dir, iteration+"/tokenizer/tokenizer.json", `{"model": 1}`)
	wantText(t, string(must.Get(os.ReadFile(filepath.Join(convert(t, dir, options{To: "hf"}), "tokenizer.json")))), `{"model": 1}`)
}

func TestBuffersAreDroppedByRule(t *testing.T) {
	dir := fixtures.Copy(t, oneRank)
	const name = "decoder.layers.0.self_attention.rotary_emb.inv_freq"
	editState(rankFiles(dir), func(state *pickle.Dict) { state.Set(name, tensor.NewBlock(tensor.F32, tensor.Shape{4})) })
	c := open(t, dir, "")
	wantSame(t, open(t, twin(t, "qwen3_moe"), ""), c, tensorsOnly)
	wantText(t, fmt.Sprint(c.Omitted), "buffer that is computed again mp_rank_00/"+name+" 16")
}

func TestTiedCopies(t *testing.T) {
	source := open(t, variant(t, "qwen3_moe", map[string]any{"tie_word_embeddings": true}), "")
	for _, pp := range []int{1, 2, 4} {
		out := foreign(convert(t, source.Path, options{To: "megatron", Grid: grid{PP: pp}}))
		wantSame(t, source, open(t, out, ""), verify.Options{})
		editState(rankFiles(out)[pp-1:], func(state *pickle.Dict) {
			if head, copied := pickle.Get[tensor.Block](state, "output_layer.weight"); copied != (pp > 1) {
				t.Errorf("PP%d: the last stage has a copy: %v", pp, copied)
			} else if copied {
				head.Data[0] ^= 1
			}
		})
		if _, err := tryConvert(t, out, options{To: "hf"}); pp > 1 {
			must.Fail(t, err, "replicas disagree", "output_layer.weight")
		}
	}
}

// With MTP layers, Megatron keeps the final norm with the last layer. DeepSeek-V3's usual pipeline ends in "|m|L".
func TestMTPLayersInAStageOfTheirOwn(t *testing.T) {
	const norm = "decoder.final_layernorm.weight"
	source := open(t, twin(t, "deepseek_v3-mtp"), "")
	expect := verify.Options{Expect: filepath.Join(source.Path, "expected.safetensors")}
	out := convert(t, source.Path, options{To: "megatron", Grid: grid{PPLayers: []int{1, 1, 0}}})
	wantText(t, flagsOf(out), "'Et|t|mL'")
	if weights := torchWeights(out); weights["mp_rank_00_001/model/"+norm].Data == nil {
		t.Fatal("the final norm is not with the last layer")
	}
	wantSame(t, source, open(t, out, ""), expect)

	files := rankFiles(out)
	move := func(from, to int, prefixes ...string) {
		var moved []pickle.Entry
		editState(files[from:from+1], func(state *pickle.Dict) {
			for _, entry := range slices.Clone(state.Entries) {
				if slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(entry.Key.(string), prefix) }) {
					moved = append(moved, entry)
					state.Delete(entry.Key.(string))
				}
			}
		})
		editState(files[to:to+1], func(state *pickle.Dict) { state.Entries = append(state.Entries, moved...) })
	}
	move(2, 1, "mtp.", "embedding.")
	wantSame(t, source, open(t, out, ""), expect)
	resharded := convert(t, out, options{})
	wantText(t, flagsOf(resharded), "'Et|tm|L'")
	wantWeights(t, torchWeights(resharded), torchWeights(out))

	move(1, 2, norm) // where releases before 0.16 keep it
	wantSame(t, source, open(t, out, ""), expect)
	_, err := tryConvert(t, out, options{Dialect: legacy})
	must.Fail(t, err, "disagree on where the final norm lies")
}

func TestUnknownVocabulary(t *testing.T) {
	dir := fixtures.Copy(t, oneRank)
	setArgs(dir, map[string]any{"vocab_size": nil})
	for _, path := range []string{dir, convert(t, dir, options{Grid: grid{TP: 4}})} {
		c := open(t, path, "")
		if spec := c.Model.Spec; spec.Vocab != 256 || !spec.VocabPadded {
			t.Errorf("vocabulary %d, padded %v; want 256, true", spec.Vocab, spec.VocabPadded)
		}
		wantText(t, fmt.Sprint(c.Warnings), "all 256 rows are kept")
		wantSame(t, open(t, twin(t, "qwen3_moe"), ""), open(t, path, twin(t, "qwen3_moe")), tensorsOnly)
	}
}

func TestWhatTheCheckpointRecordsWinsButForItsTrainingLength(t *testing.T) {
	out := convert(t, twin(t, "qwen3_moe-tied-yarn"), options{To: "megatron"})
	setArgs(out, map[string]any{"rotary_base": 500, "moe_router_topk": 2, "max_position_embeddings": 12, "rotary_scaling_factor": 8.0})
	c := open(t, out, "")
	layer := c.Model.Spec.Layers[1]
	if rope := layer.Attention.Rope; rope.Theta != 500 || rope.Scaling.Factor != 8 || layer.MoE.Router.TopK != 2 || c.Model.Spec.MaxPositions != 64 {
		t.Errorf("%+v with %d positions", layer, c.Model.Spec.MaxPositions)
	}
	wantText(t, fmt.Sprint(c.Warnings), "rope_theta is 500", "num_experts_per_tok is 2", "factor is 8")
}

func TestYaRNAsEachReleaseRanIt(t *testing.T) {
	for knowsRopeType, positions := range map[bool]int{true: 4096, false: 64} {
		dir := fixtures.Copy(t, "megatron/deepseek_v3-torch-tp2-pp2-ep2-etp1-uneven-grouped")
		editTorch(rankFiles(dir)[0], func(root *pickle.Dict) {
			args := argsIn(root)
			args.Set("rotary_scaling_factor", 40.0)
			args.Set("mscale_all_dim", 1.0)
			if args.Delete("rope_type"); knowsRopeType {
				args.Set("rope_type", nil)
			}
		})
		want := model.RopeScaling{Kind: "yarn", Factor: 40, OriginalPositions: positions, BetaFast: 32, BetaSlow: 1, Mscale: 1, MscaleAllDim: 1, Truncate: true}
		if got := open(t, dir, "").Model.Spec.Layers[0].Attention.Rope.Scaling; got != want {
			t.Errorf("%+v; want %+v", got, want)
		}
	}
}

func TestConfigOfAnotherModel(t *testing.T) {
	path := fixtures.Path(t, "megatron/deepseek_v3-torch_dist-ep2-grouped-optim")
	// This config has another depth and an MTP layer, neither of which contradicts a tensor.
	wantSame(t, open(t, twin(t, "deepseek_v3"), ""), open(t, path, twin(t, "deepseek_v3-mtp")), tensorsOnly)
	_, err := moeckpt.Open(t.Context(), path, moeckpt.OpenOptions{Config: variant(t, "deepseek_v3", map[string]any{"hidden_size": 16})})
	must.Fail(t, err, "hidden_size is 32, but 16 in the config")
}

func TestOwnDepthAndPatternNeedNoReference(t *testing.T) {
	source := open(t, variant(t, "qwen3_moe", map[string]any{"num_hidden_layers": 5, "mlp_only_layers": []int{0, 3}}), "")
	for _, to := range []string{"megatron", "megatron-dist"} {
		out := foreign(convert(t, source.Path, options{To: to, Grid: grid{PP: 2}}))
		wantSame(t, source, open(t, convert(t, out, options{To: "hf"}), ""), tensorsOnly)
	}
}

func TestNoArgsButAConfig(t *testing.T) {
	want := open(t, twin(t, "glm4_moe"), "")
	out := foreign(convert(t, want.Path, options{To: "megatron-dist"}))
	remove(out, "release/common.pt")
	wantSame(t, want, open(t, out, want.Path), tensorsOnly)
}

// The keys are those of Megatron-Bridge's GPTModelProvider.
const runConfig = `_target_: megatron.bridge.training.config.ConfigContainer
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  activation_func: {_call_: false, _target_: torch.nn.functional.silu}
  add_bias_linear: false
  expert_model_parallel_size: 4
  ffn_hidden_size: 40
  gated_linear_unit: true
  hidden_size: 32
  kv_channels: 8
  layernorm_epsilon: 1.0e-06
  moe_ffn_hidden_size: 24
  moe_layer_freq: 1
  moe_router_topk: 3
  normalization: RMSNorm
  num_attention_heads: 8
  num_layers: 2
  num_moe_experts: 8
  num_query_groups: 2
  params_dtype: {_call_: false, _target_: torch.bfloat16}
  position_embedding_type: yarn
  qk_layernorm: true
  rotary_base: 1000000.0
  seq_length: 12
  share_embeddings_and_output_weights: true
  softmax_scale: null
  vocab_size: 203
  yarn_mscale: null
  yarn_original_max_position_embeddings: 16
  yarn_rotary_scaling_factor: 4.0
train: {train_iters: 100}
`

func TestBridgeCheckpoint(t *testing.T) {
	want := open(t, twin(t, "qwen3_moe-tied-yarn"), "")
	out := foreign(convert(t, want.Path, options{To: "megatron-dist"}))
	editTorch(filepath.Join(out, "release/common.pt"), func(root *pickle.Dict) { root.Delete("args") })
	write(out, "release/run_config.yaml", runConfig)

	got := open(t, out, "")
	if !slices.Equal(got.Model.Unknown, []string{"max_position_embeddings"}) || got.Grid.EP != 4 {
		t.Errorf("unknown %v on %v", got.Model.Unknown, got.Grid)
	}
	got.Model.Spec.MaxPositions = want.Model.Spec.MaxPositions
	wantSame(t, want, got, verify.Options{})

	write(out, "release/run_config.yaml", strings.Replace(runConfig, "silu", "relu", 1))
	_, err := moeckpt.Open(t.Context(), out, moeckpt.OpenOptions{})
	must.Fail(t, err, "run_config.yaml", "activation_func")
}

func TestNormOverAllHeadsWithOneHeadToARankAsksForTheConfig(t *testing.T) {
	src := fixtures.Path(t, "families/hf/minimax_m2")
	out := foreign(convert(t, src, options{To: "megatron", Grid: grid{TP: 4, ETP: 1}}))
	_, err := tryConvert(t, out, options{To: "hf"})
	must.Fail(t, err, "spans all heads", "--config")
	wantSame(t, open(t, src, ""), open(t, out, src), verify.Options{})
}
