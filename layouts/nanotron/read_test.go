package nanotron_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
)

const (
	layer0    = "model/model/decoder/0/pp_block/"
	rank0     = "model_weight_pp-rank-0-of-1_tp-rank-0-of-2.safetensors"
	rank1     = "model_weight_pp-rank-0-of-1_tp-rank-1-of-2.safetensors"
	output    = layer0 + "attn/o_proj/"
	norm      = layer0 + "input_layernorm/model_weight.safetensors"
	pairsKey  = "local_global_slices_pairs"
	noColumns = "None,None,None|None,None,None#None,None,None|"
)

// A change is made to a copy of a fixture.
type change func(t *testing.T, dir string)

func remove(names ...string) change {
	return func(t *testing.T, dir string) {
		for _, name := range names {
			must.OK(t, os.RemoveAll(filepath.Join(dir, name)))
		}
	}
}

func put(name, text string) change {
	return func(t *testing.T, dir string) { write(t, filepath.Join(dir, name), text) }
}

func duplicate(from, to string) change {
	return func(t *testing.T, dir string) { write(t, filepath.Join(dir, to), read(t, dir, from)) }
}

func edit(name, from, to string) change {
	return func(t *testing.T, dir string) { replace(t, dir, name, from, to) }
}

// record changes the metadata of one shard.
func record(key, value string) change {
	return func(t *testing.T, dir string) {
		editWeightFile(t, filepath.Join(dir, output+rank1), func(f *weightFile) { f.Metadata[key] = value })
	}
}

func all(changes ...change) change {
	return func(t *testing.T, dir string) {
		for _, change := range changes {
			change(t, dir)
		}
	}
}

func setting(from, to string) change {
	return all(remove("model_config.json"), edit("config.yaml", from, to))
}

func moveInto(step string) change {
	return func(t *testing.T, dir string) {
		must.OK(t, os.Rename(dir, dir+".step"))
		must.OK(t, os.Mkdir(dir, 0o755))
		must.OK(t, os.Rename(dir+".step", filepath.Join(dir, step)))
	}
}

func TestOrdinaryVariationsReadTheSame(t *testing.T) {
	for name, change := range map[string]change{
		"root":      all(moveInto("20"), put("latest.txt", " 20\r\n"), put("30/config.yaml", "")),
		"only JSON": remove("config.yaml", "checkpoint_metadata.json"),
		"only YAML": remove("model_config.json"),
		"edited": all(
			edit("config.yaml", "1.0e-06", "1e-6  # smaller"), edit("config.yaml", "attention_bias: true", "attention_bias: yes"),
			edit("config.yaml", "hidden_size: 32", "'hidden_size': &width 32"), edit("config.yaml", "hidden_act: silu", `hidden_act: "silu"`),
			edit("config.yaml", "layers:\n      - 0\n      - 1\n      - 2\n      - 3", "layers: [-1]"), edit("config.yaml", "    rope_theta: 10000.0\n", ""),
			edit("config.yaml", "checkpoints:\n", "\ufeff# my run\n---\ncheckpoints:\n"), edit("config.yaml", "\n", " \r\n"),
			edit("model_config.json", `{"bos`, "\ufeff{\r\n\t\"bos"), edit("model_config.json", `, "`, ",\r\n\t\""),
		),
		"clutter": all(put("model/.DS_Store", "x"), put(output+"._"+rank0, "x"), put("model/notes.txt", "x")),
		"no records": func(t *testing.T, dir string) {
			editWeightFile(t, filepath.Join(dir, layer0+"attn/qkv_proj/"+rank1), func(f *weightFile) { f.Metadata = map[string]string{"format": "pt"} })
		},
		"links": func(t *testing.T, dir string) {
			must.OK(t, os.Rename(filepath.Join(dir, layer0), dir+".layer"))
			must.OK(t, os.Symlink(dir+".layer", filepath.Join(dir, layer0)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := fixtures.Copy(t, qwen)
			change(t, dir)
			wantEquivalent(t, fixtures.Path(t, qwen), dir)
		})
	}
}

func TestBadInputIsRefused(t *testing.T) {
	for want, change := range map[string]change{
		rank1 + " is missing":                remove(output + rank1),
		rank0 + " is missing":                remove(output + rank0),
		"o_proj.weight is missing":           remove(output),
		"exp-rank-1-of-2.safetensors is mis": remove(layer0 + "block_sparse_moe/experts/mlp/w2/module/" + strings.Replace(rank0, ".", "_exp-rank-1-of-2.", 1)),
		"of-4.safetensors come from":         duplicate(output+rank1, output+strings.Replace(rank1, "of-2", "of-4", 1)),
		"come from different saves":          duplicate(output+rank1, output+"model_weight.safetensors"),
		"no weight file such a name":         duplicate(output+rank1, output+"model_weight (1).safetensors"),
		"extra.weight has no place":          duplicate(norm, layer0+"extra/model_weight.safetensors"),
		"shape [4 32], want [32]":            duplicate(layer0+"block_sparse_moe/gate/layer/model_weight.safetensors", norm),
		"input_layernorm/model_weight":       put(norm, "cut short"),
		"leave a gap":                        record(pairsKey, noColumns+"0,16,None"),
		"want LOCAL#GLOBAL":                  record(pairsKey, noColumns+"24,40,None"),
		"does not cover":                     record(pairsKey, "0,16,None|None,None,None#0,16,None|16,32,None"),
		"unsharded_shape is [32 64]":         record("unsharded_shape", "(32, 64)"),
		"model_config.json is missing":       remove("model_config.json", "config.yaml"),
		`disagree on ["num_experts_per_tok`:  edit("config.yaml", "num_experts_per_tok: 2", "num_experts_per_tok: 1"),
		"want a mapping":                     put("config.yaml", "<html>"),
		"the limit is 1048576":               put("config.yaml", strings.Repeat("#", 2<<20)),
		`"hidden_size: wide" has the wrong`:  setting("hidden_size: 32", "hidden_size: wide"),
		"num_hidden_layers is 1000000000":    setting("num_hidden_layers: 3", "num_hidden_layers: 1000000000"),
		"num_attention_heads is 0":           setting("num_attention_heads: 8", "num_attention_heads: 0"),
		"decoder.2.pp_block.attn.o_proj":     setting("num_hidden_layers: 3", "num_hidden_layers: 2"),
		`"norm_topk_prob" is not a setting`:  setting("use_cache:", "norm_topk_prob:"),
		"mixes settings":                     setting("use_cache: true", "rope_theta: 500.0"),
		"neither is_llamoe_config nor":       setting("is_llamoe_config", "is_llama_config"),
		"with aliases unfolded":              put("config.yaml", "a: &a "+strings.Repeat("x", 1<<16)+"\nb: ["+strings.Repeat("*a,", 50)+"]"),
		"32 levels":                          put("config.yaml", "a: "+strings.Repeat("[", 99)+strings.Repeat("]", 99)),
		"names step 7":                       put("latest.txt", "7"),
		"want the number of a step":          put("latest.txt", "../elsewhere"),
		"levels of directories": func(t *testing.T, dir string) {
			must.OK(t, os.Symlink(".", filepath.Join(dir, "model/loop")))
		},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			dir := fixtures.Copy(t, llamoe)
			change(t, dir)
			_, err := moeckpt.Open(t.Context(), dir, moeckpt.OpenOptions{})
			must.Fail(t, err, want)
		})
	}
}

// On its own grid nanotron goes by a file's rank, and on another by its record. The logical model
// follows the record and the forward pass the rank, so verify sees when the two disagree.
func TestSwappedShardsKeepTheTensorsButNotTheForward(t *testing.T) {
	dir := fixtures.Copy(t, llamoe)
	w1 := layer0 + "block_sparse_moe/experts/mlp/w1/module/model_weight_pp-rank-0-of-1_tp-rank-0-of-2_exp-rank-"
	a, b := w1+"0-of-2.safetensors", w1+"1-of-2.safetensors"
	all(duplicate(a, "spare"), duplicate(b, a), duplicate("spare", b))(t, dir)
	twin := fixtures.Path(t, llamoeTwin)
	if !must.Get(moeckpt.Diff(t.Context(), twin, dir, moeckpt.OpenOptions{})).OK() {
		t.Error("the records were not followed")
	}
	if must.Get(moeckpt.Verify(t.Context(), twin, dir, moeckpt.VerifyOptions{Device: "cpu"})).OK() {
		t.Error("the forward pass did not notice")
	}
}

func TestExpertsSavedUnshardedAreReadOnOneRank(t *testing.T) {
	dir := fixtures.Copy(t, "nanotron/llamoe-tp1-pp1-ep1")
	for _, file := range must.Get(filepath.Glob(filepath.Join(dir, "model/model/decoder/*/pp_block/block_sparse_moe/experts/mlp/*/module/*"))) {
		editWeightFile(t, file, func(f *weightFile) { clear(f.Metadata) })
		must.OK(t, os.Rename(file, filepath.Join(filepath.Dir(file), "model_weight.safetensors")))
	}
	wantEquivalent(t, fixtures.Path(t, llamoeTwin), dir)
}

func TestTrainingStateIsAccountedFor(t *testing.T) {
	dir := fixtures.Path(t, "nanotron/llamoe-tp2-pp1-ep2-adam")
	counts := map[string]int{}
	for _, o := range open(t, dir, "").Omitted {
		counts[o.Rule]++
		if o.Bytes != int64(len(read(t, dir, o.Name))) || o.Optimizer != strings.HasPrefix(o.Name, "optimizer/") {
			t.Errorf("%+v", o)
		}
	}
	if diff := cmp.Diff(map[string]int{"optimizer state": 5, "learning-rate scheduler state": 1, "random state": 2}, counts); diff != "" {
		t.Error(diff)
	}
}

func TestVocabulary(t *testing.T) {
	padded := fixtures.Path(t, qwen)
	rewritten := must.Get(convert(t, padded, on(1, 1, 1)))
	ours := must.Get(convert(t, fixtures.Path(t, qwenTwin), on(4, 1, 1)))
	twin, smaller := fixtures.Path(t, qwenTwin), fixtures.Copy(t, qwenTwin)
	replace(t, smaller, "config.json", `"vocab_size": 203`, `"vocab_size": 190`)
	for name, test := range map[string]struct {
		path, config string
		vocab        int
		padded       bool
	}{
		"lost":                  {padded, "", 204, true},
		"given":                 {padded, twin, 203, false},
		"more than padding":     {padded, smaller, 204, true},
		"still lost on a rank":  {rewritten, "", 204, true},
		"given after rewriting": {rewritten, twin, 203, false},
		"remembered":            {ours, "", 203, false},
	} {
		if spec := open(t, test.path, test.config).Model.Spec; spec.Vocab != test.vocab || spec.VocabPadded != test.padded {
			t.Errorf("%s: vocabulary %d, padded %v", name, spec.Vocab, spec.VocabPadded)
		}
	}
}

func TestSettingsThatChangeAttention(t *testing.T) {
	dir := fixtures.Copy(t, qwen)
	all(
		setting("no_rope_layer: null", "no_rope_layer: 2"),
		edit("config.yaml", "sliding_window_size: null", "sliding_window_size: 5"),
		edit("config.yaml", "rope_scaling: null", "rope_scaling: {type: yarn}"),
	)(t, dir)
	for _, path := range []string{dir, must.Get(convert(t, dir, on(1, 1, 1)))} {
		checkpoint := open(t, path, "")
		for i, layer := range checkpoint.Model.Spec.Layers {
			if a := layer.Attention; a.Window != 5*(1-i%2) || a.Rope.Dim != 4*(1-i%2) || a.Rope.Scaling.Kind != "" {
				t.Errorf("layer %d: %+v", i, a)
			}
		}
		if !strings.Contains(strings.Join(checkpoint.Warnings, ""), "nanotron ignores it") {
			t.Errorf("warnings: %q", checkpoint.Warnings)
		}
	}
}
