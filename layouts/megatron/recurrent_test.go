package megatron_test

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

func linearTwin(t *testing.T, name string) string { return fixtures.Path(t, "linear/hf/"+name) }

// editWeight changes the values of one tensor on each tensor rank of a checkpoint that has no other ranks.
func editWeight(dir, name string, edit func(rank int, values []float32) []float32) {
	for rank, file := range rankFiles(dir) {
		editTorch(file, func(root *pickle.Dict) {
			state := stateDicts(root)["model"]
			value, _ := state.Get(name)
			block := value.(tensor.Block)
			must.Do(kernels.Copy(block, kernels.FloatBlock(edit(rank, kernels.Floats(block)), block.Shape)))
		})
	}
}

// reordered cuts values into as many equal runs as order has, and lists those.
func reordered(order ...int) func(int, []float32) []float32 {
	return func(_ int, values []float32) (moved []float32) {
		n := len(values) / len(order)
		for _, i := range order {
			moved = append(moved, values[i*n:][:n]...)
		}
		return moved
	}
}

func TestForwardChecksLocateFaultsInRecurrentModels(t *testing.T) {
	plusOne := func(_ int, values []float32) []float32 {
		for i := range values {
			values[i]++
		}
		return values
	}
	for _, c := range []struct {
		twin, tensor string
		// edit is nil for an even cut of the whole tensor.
		edit                func(int, []float32) []float32
		layer               int
		block, stage, cause string
	}{
		{"qwen3_next", "self_attention.in_proj.weight", nil, 1, "delta net", "input projection", "sections mixed"},
		{"qwen3_5_moe", "self_attention.conv1d.weight", nil, 2, "delta net", "convolution", "sections mixed"},
		{"qwen3_5_moe", "self_attention.out_norm.weight", plusOne, 0, "delta net", "norm", "delta output norm"},
		{"qwen3_5", "self_attention.A_log", reordered(1, 0), 1, "delta net", "recurrence", "delta a log"},
		{"qwen3_5", "self_attention.linear_qkv.weight", reordered(0, 2, 1, 3, 4, 5), 3, "attention", "attention", "query are out of order"},
		{"qwen3_next", "self_attention.q_layernorm.weight", plusOne, 3, "attention", "attention", "query norm"},
		{"nemotron_h", "mixer.in_proj.weight", nil, 2, "mamba", "input projection", "sections mixed"},
		{"nemotron_h", "mixer.conv1d_weight", nil, 0, "mamba", "convolution", "sections mixed"},
		{"nemotron_h", "mixer.conv1d_bias", nil, 0, "mamba", "convolution", "sections mixed"},
		{"nemotron_h", "mixer.D", reordered(1, 0), 2, "mamba", "recurrence", "mamba d"},
		{"nemotron_h", "mixer.norm.weight", reordered(1, 0), 2, "mamba", "norm", "mamba output norm"},
		{"nemotron_h", "mlp.fc1_latent_proj.weight", reordered(1, 0), 1, "moe", "first GEMM", "latent down"},
		{"nemotron_h", "mlp.fc2_latent_proj.weight", reordered(1, 0), 4, "moe", "combine", "latent up"},
		{"nemotron_h-nolatent", "mlp.linear_fc1.weight", reordered(1, 0), 1, "dense mlp", "first GEMM", "out of order"},
	} {
		t.Run(c.twin+"/"+c.tensor, func(t *testing.T) {
			t.Parallel()
			src, name := linearTwin(t, c.twin), fmt.Sprintf("decoder.layers.%d.%s", c.layer, c.tensor)
			if c.edit == nil {
				whole := kernels.Floats(torchWeights(convert(t, src, options{To: "megatron"}))["mp_rank_00/model/"+name])
				c.edit = func(rank int, own []float32) []float32 { return whole[rank*len(own):][:len(own)] }
			}
			out := foreign(convert(t, src, options{To: "megatron", Grid: layouts.Grid{TP: 2}}))
			editWeight(out, name, c.edit)
			report := compare(t, open(t, src, ""), open(t, out, src), verify.Options{Checks: []verify.Check{verify.CheckLogits}})
			if report.OK() {
				t.Fatal("the fault was not found")
			}
			f := report.Findings[0]
			if f.Layer == nil || *f.Layer != c.layer || f.Block != c.block || f.Stage != c.stage || !strings.Contains(f.Cause, c.cause) || f.Tensor != name {
				t.Errorf("%+v; want layer %d, %s, %s, %q and %s", f, c.layer, c.block, c.stage, c.cause, name)
			}
		})
	}
}

// editHF returns a copy of a model in which each tensor whose name ends so has a type and begins with some values.
func editHF(t *testing.T, src, suffix string, dtype tensor.DType, first ...float32) string {
	infos, blocks := readSafetensors(filepath.Join(src, "model.safetensors"))
	for i, info := range infos {
		if strings.HasSuffix(info.Name, suffix) {
			values := kernels.Floats(blocks[i])
			copy(values, first)
			infos[i].DType, blocks[i] = dtype, tensor.NewBlock(dtype, info.Shape)
			must.OK(t, kernels.Copy(blocks[i], kernels.FloatBlock(values, info.Shape)))
		}
	}
	dir := t.TempDir()
	must.OK(t, os.WriteFile(filepath.Join(dir, "config.json"), must.Get(os.ReadFile(filepath.Join(src, "config.json"))), 0o644))
	must.OK(t, os.WriteFile(filepath.Join(dir, "model.safetensors"), render(must.Get(safetensors.Image(infos, nil)), blocks), 0o644))
	return dir
}

func readSafetensors(path string) (infos []tensor.Info, blocks []tensor.Block) {
	dir := layouts.OpenDir(filepath.Dir(path))
	defer dir.Close()
	for _, view := range must.Get(safetensors.Read(must.Get(dir.Open(filepath.Base(path))))).Tensors {
		infos, blocks = append(infos, view.Info), append(blocks, load(shard.StoredView(view)))
	}
	return infos, blocks
}

func TestSmallVectorsComeBackBitForBit(t *testing.T) {
	const norm, stored = "linear_attn.norm.weight", "mp_rank_00/model/decoder.layers.0.self_attention."
	negativeZero := float32(math.Copysign(0, -1))
	for name, c := range map[string]struct {
		suffix, tensor string
		dtype, want    tensor.DType
		values         []float32
		warning        string
	}{
		"a float32 norm that fits":      {norm, "out_norm.weight", tensor.F32, tensor.BF16, []float32{0.75, 1.0009765625}, ""},
		"a bfloat16 norm below a half":  {norm, "out_norm.weight", tensor.BF16, tensor.F32, []float32{0.1}, "bfloat16 cannot hold 3 values (in the delta output norm)"},
		"a norm that float32 rounds":    {norm, "out_norm.weight", tensor.F32, tensor.F32, []float32{0.1, 1e-12, negativeZero}, "cannot hold 3 values"},
		"an A_log with all of its bits": {"A_log", "A_log", tensor.F32, tensor.F32, []float32{0.1, 0.2}, "cannot hold 6 values (in the delta a log)"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			src := editHF(t, linearTwin(t, "qwen3_5_text"), c.suffix, c.dtype, c.values...)
			out := convert(t, src, options{To: "megatron"})
			if got := torchWeights(out)[stored+c.tensor].DType; got != c.want {
				t.Errorf("%s is %v; want %v", c.tensor, got, c.want)
			}
			if flags := flagsOf(out); strings.Contains(flags, "cannot hold") != (c.warning != "") || !strings.Contains(flags, c.warning) {
				t.Errorf("want the warning %q in:\n%s", c.warning, flags)
			}
			resharded := convert(t, out, options{To: "megatron-dist", Grid: layouts.Grid{TP: 2}})
			back := open(t, convert(t, resharded, options{To: "hf"}), "")
			for name, v := range open(t, src, "").Model.Values {
				if want, got := load(v), load(back.Model.Values[name]); want.DType != got.DType || !slices.Equal(want.Data, got.Data) {
					t.Errorf("%s came back as %v %v; want %v %v", name, got.DType, kernels.Floats(got), want.DType, kernels.Floats(want))
				}
			}
		})
	}
}

// Training moves the norm, and leaves moeckpt.json as it was.
func TestATrainedNormIsExportedExactly(t *testing.T) {
	src := editHF(t, linearTwin(t, "qwen3_5_text"), "linear_attn.norm.weight", tensor.BF16, 1e-12)
	out := convert(t, src, options{To: "megatron"})
	editWeight(out, "decoder.layers.0.self_attention.out_norm.weight", func(int, []float32) []float32 { return []float32{0x1p-12, -0.5, 3} })
	got := load(open(t, out, "").Model.Values["layer 0 delta output norm"])
	if want := []float32{1 + 0x1p-12, 0.5, 4}; got.DType != tensor.F32 || !slices.Equal(kernels.Floats(got), want) {
		t.Errorf("%v %v; want F32 %v", got.DType, kernels.Floats(got), want)
	}
}

func TestHybridPipelinesAreSpelledInThePattern(t *testing.T) {
	src := linearTwin(t, "nemotron_h")
	for pattern, grid := range map[string]layouts.Grid{
		"MEM*E/*E":    {TP: 2, EP: 3, ETP: 1},
		"M|EM*E/*E":   {PPLayers: []int{1, 4}},
		"M|EM|*|E/*E": {PP: 2, VPP: 2},
		"MEM*E|/*E":   {PPLayers: []int{5, 0}},
	} {
		out := foreign(convert(t, src, options{To: "megatron", Grid: grid}))
		if flags := flagsOf(out); !strings.Contains(flags, "='"+pattern+"'\n") || strings.Contains(flags, "layers-per") || strings.Contains(flags, "-num-layers 4") {
			t.Errorf("want the pattern %s alone in:\n%s", pattern, flags)
		}
		wantSame(t, open(t, src, ""), open(t, out, ""), verify.Options{})
	}
}

func TestRecurrentModelsAreRefusedWhereTheyCannotRun(t *testing.T) {
	for _, c := range []struct {
		twin string
		o    options
		want string
	}{
		{"qwen3_next", options{To: "megatron", Dialect: layouts.Dialect{Impl: "local"}}, "the local layer spec has no delta net"},
		{"qwen3_5", options{To: "megatron", Grid: layouts.Grid{TP: 8}}, "4 key heads of the delta net; valid: 1 2 4"},
		{"qwen3_next", options{To: "mindspeed"}, "use --to megatron"},
		{"nemotron_h", options{To: "megatron", Grid: layouts.Grid{TP: 3}}, "4 groups of Mamba heads"},
		{"nemotron_h", options{To: "mindspeed"}, "use --to megatron"},
	} {
		_, err := tryConvert(t, linearTwin(t, c.twin), c.o)
		must.Fail(t, err, c.want)
	}
	for twin, changes := range map[string]map[string]any{
		"qwen3_5_text": {"experimental_attention_variant": "gdn2"},
		"nemotron_h":   {"hybrid_layer_pattern": "MEG*E/*E"},
	} {
		out := foreign(convert(t, linearTwin(t, twin), options{To: "megatron"}))
		setArgs(out, changes)
		_, err := tryConvert(t, out, options{To: "hf"})
		for _, value := range changes {
			must.Fail(t, err, value.(string))
		}
	}
}

func TestZeroCentredNormsAreNotExportedAsPlainOnes(t *testing.T) {
	src := twin(t, "qwen3_moe")
	out := foreign(convert(t, src, options{To: "megatron"}))
	setArgs(out, map[string]any{"layernorm_zero_centered_gamma": true})
	for _, config := range []string{"", src} {
		o := options{To: "hf"}
		o.Config = config
		_, err := tryConvert(t, out, o)
		must.Fail(t, err, "ZeroCentredNorms")
	}
}
