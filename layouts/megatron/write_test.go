package megatron_test

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

var (
	local  = dialect{Impl: "local"}
	legacy = dialect{Experts: "legacy-grouped"}
)

func TestWhatIsWrittenComputesTheTwinsOutputs(t *testing.T) {
	type row struct {
		family, to string
		grid       grid
		dialect    dialect
		// says holds parts of the flags file, whose comments repeat the warnings.
		says string
	}
	rows := []row{
		{"mixtral", "megatron", grid{TP: 8, ETP: 2, EP: 2}, legacy, "by release 0.17;--moe-use-legacy-grouped-gemm"},
		{"mixtral", "megatron", grid{PP: 3}, local, "--decoder-first-pipeline-num-layers 1;--decoder-last-pipeline-num-layers 1"},
		{"qwen2_moe", "megatron", grid{PPLayers: []int{1, 2, 0, 1}}, dialect{VocabMultiple: 1}, "layout 'Et|tt||tL';--padded-vocab-size 203"},
		{"qwen3_moe", "megatron", grid{TP: 2, PP: 2, VPP: 2}, local, "--num-virtual-stages-per-pipeline-rank 2"},
		{"qwen3_moe-tied-yarn", "megatron", grid{TP: 4, PP: 2}, dialect{}, "--position-embedding-type yarn;--yarn-original-max-position-embeddings 16"},
		{"qwen3_moe-tied-yarn", "megatron-dist", grid{}, dialect{}, "Any grid loads it"},
		{"qwen3_moe-tied-yarn", "mindspeed", grid{TP: 2, PP: 2}, dialect{Experts: "te-grouped"}, "--rope-scaling-type yarn;last rank is short"},
		{"deepseek_v3", "megatron", grid{TP: 2}, local, "cannot build latent attention;by its best 1"},
		{"deepseek_v3", "mindspeed", grid{TP: 2, PP: 3}, dialect{Impl: "te"}, "--num-layer-list 1,2,1"},
		{"deepseek_v3-mtp", "megatron", grid{TP: 2, PP: 2, EP: 2}, dialect{}, "--mtp-num-layers 1;named mtp_model_layer"},
		{"deepseek_v3-mtp", "megatron-dist", grid{}, dialect{}, "--moe-layer-freq '[0,1]'"},
		{"deepseek_v3-mtp", "mindspeed", grid{TP: 2, PP: 2}, legacy, "--mtp-num-layers 1"},
		{"deepseek_v3-yarn-noqrank", "megatron", grid{TP: 4}, dialect{}, "--rope-type yarn;original_max_position_embeddings=16"},
		{"glm4_moe", "megatron", grid{TP: 8, ETP: 1}, local, "--rotary-percent 0.5"},
		{"glm4_moe", "mindspeed", grid{PP: 2, VPP: 2}, dialect{}, "--num-layers-per-virtual-pipeline-stage 1"},
		{"gpt_oss", "megatron", grid{TP: 2, EP: 4, ETP: 1}, local, "--window-size 7,0;--no-yarn-correction-range-round-to-int"},
		{"llama4_text-chunked", "megatron", grid{TP: 2}, legacy, "no chunked attention;layers without RoPE;no flag gives Llama 3"},
		{"llama4_text", "megatron-dist", grid{EP: 2}, dialect{}, "--no-rope-freq '[0,0,0,1]';--expert-model-parallel-size 2"},
		{"llama4-multimodal", "megatron", grid{EP: 2}, dialect{}, "renormalises sigmoid scores;top-1 only"},
		{"olmoe", "megatron", grid{TP: 2}, dialect{}, "Megatron-Bridge can run;--moe-router-pre-softmax"},
		{"olmoe", "megatron-dist", grid{}, local, "--transformer-impl local"},
		{"llamoe", "megatron", grid{TP: 2, PP: 2, EP: 2}, legacy, "exact GELU"},
		{"llamoe", "megatron-dist", grid{}, dialect{}, "exact GELU"},
		{"llama", "megatron", grid{TP: 4, PP: 2}, dialect{}, "--swiglu;--use-rope-scaling"},
		{"qwen2", "megatron", grid{TP: 2, PP: 2, ETP: 1}, legacy, "--add-qkv-bias"},
		{"qwen3", "megatron-dist", grid{TP: 2}, local, "--qk-layernorm"},
		{"longcat_flash", "mindspeed", grid{TP: 2, EP: 4}, dialect{TPExtendEP: new(true), VocabMultiple: 1}, "--num-zero-experts 4;softmax_topk"},
	}
	for _, r := range rows {
		t.Run(fmt.Sprint(r.family, " ", r.to, " ", r.grid), func(t *testing.T) {
			t.Parallel()
			want := open(t, twin(t, r.family), "")
			out := convert(t, want.Path, options{To: r.to, Grid: r.grid, Dialect: r.dialect})
			wantText(t, flagsOf(out), strings.Split(r.says, ";")...)
			wantSame(t, open(t, out, ""), want, verify.Options{Expect: filepath.Join(want.Path, "expected.safetensors")})
			if alone := open(t, foreign(out), "").Model; len(alone.Unknown) == 0 && !alone.Spec.Equal(want.Model.Spec) {
				t.Errorf("the args alone say another architecture: %v", alone.Spec.Differences(want.Model.Spec))
			}
		})
	}
}

// renamed registers a layout beside the one that it imitates.
type renamed struct {
	layouts.Layout
	name string
}

func (r renamed) Name() string          { return r.name }
func (renamed) Detect(layouts.Dir) bool { return false }

func init() {
	for name, layout := range megatron.Faulty {
		layouts.Register(renamed{layout, name})
	}
}

func TestFaultsThatCancelPassDiffAndFailTheForwardPass(t *testing.T) {
	source := open(t, variant(t, "mixtral", map[string]any{"intermediate_size": 32, "num_hidden_layers": 1}), "")
	for fault := range megatron.Faulty {
		t.Run(fault, func(t *testing.T) {
			g := grid{TP: 2, EP: 2}
			if strings.HasPrefix(fault, "square") {
				g.ETP = 1
			}
			wantSame(t, source, open(t, convert(t, source.Path, options{To: "megatron", Grid: g}), ""), verify.Options{})

			wrong := must.Get(moeckpt.Open(t.Context(), convert(t, source.Path, options{To: fault, Grid: g}), moeckpt.OpenOptions{From: fault}))
			defer wrong.Close()
			if report := compare(t, source, wrong, verify.Options{Checks: []verify.Check{verify.CheckTensors}}); !report.OK() {
				t.Errorf("the round trip shows the fault: %+v", report.Findings[0])
			}
			if compare(t, source, wrong, verify.Options{Checks: []verify.Check{verify.CheckMoE}}).OK() {
				t.Error("the moe check passes")
			}
		})
	}
}

// The expected rows are worked out here from the format's description, not by a placement.
func TestEachRankHoldsItsOwnRowsOfItsOwnExperts(t *testing.T) {
	const experts, width, rowBytes = 16, 24, 32 * 2
	source := open(t, variant(t, "mixtral", map[string]any{"num_local_experts": experts, "num_hidden_layers": 1}), "")
	for _, g := range []grid{{EP: 8, ETP: 1}, {EP: 1, ETP: 1}, {EP: 2, ETP: 1}, {EP: 4, ETP: 1}, {EP: 1, ETP: 2}, {EP: 2, ETP: 2}, {EP: 4, ETP: 2}, {EP: 1, ETP: 4}, {EP: 2, ETP: 4}, {EP: 4, ETP: 4}} {
		g.TP = 4
		out := convert(t, source.Path, options{To: "megatron", Grid: g})
		weights := torchWeights(out)
		for r := range max(g.TP, g.EP*g.ETP) {
			directory := fmt.Sprintf("mp_rank_%02d", r%g.TP)
			if g.EP > 1 {
				directory += fmt.Sprintf("_%03d", r/g.ETP%g.EP)
			}
			for j := range experts / g.EP {
				var want []byte
				for _, role := range []model.Role{model.Gate, model.Up} {
					all := load(source.Model.Values[model.Param{Role: role, Expert: r/g.ETP%g.EP*experts/g.EP + j}.String()]).Data
					want = append(want, all[r%g.ETP*width/g.ETP*rowBytes:][:width/g.ETP*rowBytes]...)
				}
				if name := fmt.Sprint(directory, "/model/decoder.layers.0.mlp.experts.linear_fc1.weight", j); string(weights[name].Data) != string(want) {
					t.Fatalf("%v: %s holds other rows", g, name)
				}
			}
		}
		wantSame(t, source, open(t, out, ""), verify.Options{Checks: []verify.Check{verify.CheckTensors}})
	}
}

func TestEveryRankThatLoadsHasAFile(t *testing.T) {
	source := variant(t, "mixtral", map[string]any{"num_local_experts": 6, "num_hidden_layers": 1})
	out := convert(t, source, options{To: "megatron", Grid: grid{TP: 2, EP: 3, ETP: 1}})
	if files := rankFiles(out); len(files) != 6 {
		t.Errorf("six ranks have the files %v", files)
	}
	// Megatron itself saves the first three only.
	for _, name := range []string{"mp_rank_01_000", "mp_rank_00_001", "mp_rank_01_002"} {
		must.Do(os.RemoveAll(filepath.Join(out, "release", name)))
	}
	wantSame(t, open(t, source, ""), open(t, out, ""), verify.Options{})
}

func TestDistHasTheObjectThatOnlyOldReleasesAskFor(t *testing.T) {
	_, objects := distWeights(convert(t, twin(t, "mixtral"), options{To: "megatron-dist"}))
	wantText(t, fmt.Sprint(objects), "decoder.layers.self_attention.core_attention._extra_state/shard_3_4")
}

func TestFusedSourceGivesTheSameBytes(t *testing.T) {
	for _, form := range []string{"sequential", "te-grouped", "legacy-grouped"} {
		o := options{To: "megatron", Grid: grid{TP: 2}, Dialect: dialect{Experts: form}}
		wantWeights(t, torchWeights(convert(t, twin(t, "qwen3_moe-fused"), o)), torchWeights(convert(t, twin(t, "qwen3_moe"), o)))
	}
}

func TestUnevenStages(t *testing.T) {
	for _, c := range []struct {
		layers int
		grid   grid
		stages []int
		flags  string
	}{
		{61, grid{PP: 8}, []int{7, 8, 8, 8, 8, 8, 8, 6}, "--decoder-first-pipeline-num-layers 7\n--decoder-last-pipeline-num-layers 6\n"},
		{94, grid{PP: 4, VPP: 2}, []int{24, 24, 24, 22}, "-per-pipeline-rank 2\n--decoder-first-pipeline-num-layers 24\n"},
		{7, grid{PP: 2, VPP: 2}, []int{4, 3}, "--pipeline-model-parallel-layout 'Ett|tt|tt|tL'\n"},
		{5, grid{PP: 4}, []int{1, 2, 1, 1}, "--pipeline-model-parallel-layout 'Et|tt|t|tL'\n"},
		{14, grid{PPLayers: []int{3, 4, 4, 3}}, []int{3, 4, 4, 3}, "--pipeline-model-parallel-size 4\n"},
	} {
		source := variant(t, "mixtral", map[string]any{"num_hidden_layers": c.layers, "num_local_experts": 2})
		for _, to := range []string{"megatron", "megatron-dist"} {
			out := convert(t, source, options{To: to, Grid: c.grid})
			wantText(t, flagsOf(out), c.flags)
			if got := open(t, out, "").Grid.PPLayers; !reflect.DeepEqual(got, c.stages) {
				t.Errorf("%d layers to %s %v: stages of %v; want %v", c.layers, to, c.grid, got, c.stages)
			}
		}
	}
}

func TestRefusals(t *testing.T) {
	for _, c := range []struct {
		family  string
		changes map[string]any
		options
		says string
	}{
		{"qwen3_moe", nil, options{To: "megatron", Grid: grid{TP: 3}}, "--tp 3 does not divide 8 attention heads; valid: 1 2 4 8"},
		{"qwen2_moe", map[string]any{"shared_expert_intermediate_size": 6}, options{To: "megatron", Grid: grid{TP: 4}}, "6 channels of the shared experts; valid: 1 2"},
		{"qwen3_moe", nil, options{To: "megatron-dist", Grid: grid{EP: 3}}, "--ep 3 does not divide 8 experts; valid: 1 2 4 8"},
		{"qwen3_moe", nil, options{To: "megatron", Grid: grid{ETP: 2}}, "would share a file, unless it is written as megatron-dist; valid: 1\n"},
		{"qwen3_moe", map[string]any{"moe_intermediate_size": 6}, options{To: "megatron", Grid: grid{TP: 4}}, "--etp 4 (by default the same as --tp) does not divide 6 channels of an expert; valid: 1 2\n"},
		{"qwen3_moe", map[string]any{"moe_intermediate_size": 6, "num_local_experts": 6}, options{To: "mindspeed", Grid: grid{TP: 4, EP: 3}}, "use an --ep that divides --tp"},
		{"qwen3_moe", nil, options{To: "megatron", Grid: grid{PP: 5}}, "--pp 5 does not fit 4 layers; valid: 1 to 4"},
		{"qwen3_moe", nil, options{To: "megatron", Grid: grid{VPP: 2}}, "needs --pp 2"},
		{"qwen3_moe", nil, options{To: "megatron", Grid: grid{PP: 2, VPP: 3}}, "valid: 1 to 2"},
		{"qwen3_moe", nil, options{To: "megatron", Grid: grid{PPLayers: []int{1, 2}}}, "add up to 4 layers, such as 2,2"},
		{"qwen3_moe", nil, options{To: "megatron", Dialect: dialect{Impl: "LOCAL", Experts: "te-grouped"}}, "needs --impl te"},
		{"qwen3_moe", nil, options{To: "megatron", Dialect: dialect{Experts: "fused"}}, "valid: sequential te-grouped legacy-grouped"},
		{"qwen3_moe", nil, options{To: "megatron", Dialect: dialect{TPExtendEP: new(true)}}, "--tp-extend-ep does not apply to megatron"},
		{"qwen3_moe", map[string]any{"attention_bias": true}, options{To: "megatron"}, "biases on some linear layers only"},
		{"gpt_oss", nil, options{To: "megatron", Grid: grid{TP: 2}}, "have biases, which Megatron cannot; valid: 1\n"},
		{"gpt_oss", nil, options{To: "megatron", Dialect: legacy}, "cannot hold the experts' biases"},
		{"gpt_oss", nil, options{To: "mindspeed"}, "use --to megatron"},
		{"llama", nil, options{To: "megatron", Grid: grid{EP: 2}}, "--ep 2 needs experts"},
		{"llama", nil, options{To: "mindspeed"}, "it has no experts; use --to megatron"},
		{"llama", map[string]any{"attention_bias": true}, options{To: "megatron"}, "biases on some linear layers only"},
		{"qwen3", map[string]any{"intermediate_size": 6}, options{To: "megatron", Grid: grid{TP: 4}}, "6 channels of the dense MLP; valid: 1 2\n"},
		{"longcat_flash", nil, options{To: "megatron"}, "mindspeed"},
		{"longcat_flash", nil, options{To: "mindspeed", Grid: grid{EP: 8}}, "--ep 8 does not divide 4 zero experts; valid: 1 2 4"},
		{"qwen3_moe", nil, options{To: "mindspeed", Grid: grid{TP: 8}}, "4 key-value heads; valid: 1 2 4"},
		{"qwen3_moe", nil, options{To: "mindspeed", Grid: grid{TP: 4, ETP: 2}}, "valid: 1 4"},
		{"qwen3_moe", nil, options{To: "mindspeed", Grid: grid{ETP: 2}}, "or none; valid: 1\n"},
		{"qwen3_moe", nil, options{To: "mindspeed", Grid: grid{TP: 2}, Dialect: dialect{TPExtendEP: new(true), Experts: "sequential"}}, "needs --experts legacy-grouped"},
		{"glm4_moe", nil, options{To: "mindspeed", Edits: moeckpt.Edits{AddZeroExperts: 2}}, "shared experts"},
	} {
		t.Run(c.says, func(t *testing.T) {
			source := twin(t, c.family)
			if c.changes != nil {
				source = variant(t, c.family, c.changes)
			}
			_, err := tryConvert(t, source, c.options)
			if err == nil {
				t.Fatal("no error")
			}
			wantText(t, err.Error()+"\n", c.says)
		})
	}
}

func TestReshardKeepsWhatIsNotNamed(t *testing.T) {
	for _, c := range []struct {
		fixture string
		options
		grid, dialect string
	}{
		{"megatron/qwen3_moe-torch-tp2-ep2-etp2", options{Grid: grid{TP: 4}}, "TP4 PP1 VPP1 EP2 ETP2", "local sequential"},
		{"megatron/qwen3_moe-torch-tp2-ep2-etp2", options{Grid: grid{TP: 1}, Dialect: dialect{Experts: "te-grouped"}}, "TP1 PP1 VPP1 EP2 ETP1", "te te-grouped"},
		{"megatron/qwen3_moe-torch-pp2-vpp2-te", options{Grid: grid{EP: 2}}, "TP1 PP2 VPP2 EP2 ETP1", "te sequential"},
		{"megatron/qwen3_moe-torch-pp2-vpp2-te", options{Grid: grid{PP: 4}}, "TP1 PP4 VPP1 EP1 ETP1", "te sequential"},
		{"megatron/deepseek_v3-torch-tp2-pp2-ep2-etp1-uneven-grouped", options{Dialect: local}, "TP2 PP2 VPP1 EP2 ETP1 layers [1 3]", "local sequential"},
		{"megatron/deepseek_v3-torch-tp2-pp2-ep2-etp1-uneven-grouped", options{Grid: grid{PP: 4}}, "TP2 PP4 VPP1 EP2 ETP1", "te te-grouped"},
		{"megatron/gpt_oss-torch_dist-tp2-ep2-etp1-grouped", options{Grid: grid{EP: 4}}, "TP2 PP1 VPP1 EP4 ETP1", "te te-grouped"},
		{"mindspeed/qwen3_moe-tp2-ep2-extend-grouped", options{Grid: grid{TP: 4}}, "TP4 PP1 VPP1 EP2 ETP4", "local legacy-grouped"},
		{"mindspeed/longcat_flash-tp2-pp2-ep2", options{Grid: grid{PP: 1}}, "TP2 PP1 VPP1 EP2 ETP2", "local sequential"},
	} {
		t.Run(c.fixture+" "+c.grid, func(t *testing.T) {
			source := open(t, fixtures.Path(t, c.fixture), "")
			got := open(t, convert(t, source.Path, c.options), "")
			if dialect := got.Dialect.Impl + " " + got.Dialect.Experts; got.Grid.String() != c.grid || dialect != c.dialect {
				t.Errorf("%v, %s; want %s, %s", got.Grid, dialect, c.grid, c.dialect)
			}
			if !reflect.DeepEqual(got.Model.Unknown, source.Model.Unknown) {
				t.Errorf("unknown: %v; before: %v", got.Model.Unknown, source.Model.Unknown)
			}
			wantSame(t, source, got, verify.Options{Checks: []verify.Check{verify.CheckTensors, verify.CheckMoE}})
		})
	}
}

func TestReshardKeepsOtherArgsButNoObjects(t *testing.T) {
	source := fixtures.Copy(t, "megatron/deepseek_v3-torch-tp2-pp2-ep2-etp1-uneven-grouped")
	cycle := &pickle.List{}
	cycle.Items = []any{cycle, cycle}
	setArgs(source, map[string]any{
		"lr": 3e-4, "cycle": cycle, "save": "x\n--injected",
		"hook": &pickle.Object{Class: pickle.Global{Module: "os", Name: "system"}, Args: pickle.Tuple{"true"}},
	})
	out := convert(t, source, options{Grid: grid{PP: 4}})
	args := argsIn(readTorch(rankFiles(out)[0]))
	for key, want := range map[string]any{
		"lr": 3e-4, "seed": 1234, "save": "x\n--injected", "pipeline_model_parallel_size": 4, "transformer_pipeline_model_parallel_size": 4,
		"decoder_first_pipeline_num_layers": nil, "hook": nil, "cycle": nil, "attention_backend": nil,
	} {
		if got, _ := args.Get(key); got != want {
			t.Errorf("%s is %v; want %v", key, got, want)
		}
	}
	if strings.Contains(flagsOf(out), "injected") {
		t.Error("the source's text reached the flags")
	}
}

func TestDenseModelsGetNoFlagsOfExperts(t *testing.T) {
	for _, name := range fixtures.Glob(t, "dense/megatron/*") {
		f := parseFixture(t, name)
		for _, source := range []string{f.path, twin(t, f.family)} {
			for _, to := range []string{"megatron", "megatron-dist"} {
				flags := flagsOf(convert(t, source, options{To: to, Grid: grid{TP: 2, PP: 2}, Dialect: legacy}))
				if strings.Contains(flags, "moe") || strings.Contains(flags, "expert") {
					t.Errorf("%s to %s:\n%s", source, to, flags)
				}
			}
		}
	}
}

func TestLayerOfOneBlockIsRefusedByName(t *testing.T) {
	for says, change := range map[string]func(*model.Layer){
		"layer 1 has only its attention block": func(l *model.Layer) { l.Dense = 0 },
		"layer 1 has only its dense mlp block": func(l *model.Layer) { l.Attention = model.Attention{} },
	} {
		m := *open(t, twin(t, "qwen3"), "").Model
		m.Spec = m.Spec.Clone()
		change(&m.Spec.Layers[1])
		must.OK(t, m.Spec.Normalise())
		for _, layout := range []layouts.Layout{megatron.Torch, megatron.Dist, megatron.MindSpeed} {
			_, err := layout.Place(&m, layouts.Target{})
			must.Fail(t, err, says)
		}
	}
}

func BenchmarkPlaceKimiK2(b *testing.B) {
	m := must.Get(model.Random(must.Get(model.Preset("kimi-k2")), 0, 1))
	for _, layout := range []layouts.Layout{megatron.Torch, megatron.Dist} {
		b.Run(layout.Name(), func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				must.Get(layout.Place(m, layouts.Target{Grid: grid{TP: 8, PP: 8, EP: 64, ETP: 1}}))
			}
		})
	}
}
