package quantised_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// The fixtures' matrices each fit one tile. These take several, and their rows end inside a block.
func TestMatricesOfSeveralTiles(t *testing.T) {
	const hidden, width = 672, 416
	config, src := filepath.Join(t.TempDir(), "config.json"), filepath.Join(t.TempDir(), "model")
	must.OK(t, os.WriteFile(config, fmt.Appendf(nil, `{"model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": %d, "vocab_size": 8, "head_dim": 32,
		"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": %d}`, hidden, width), 0o600))
	must.Get(moeckpt.Synth(t.Context(), src, moeckpt.SynthOptions{Like: config, RunOptions: moeckpt.RunOptions{NoSync: true}}))
	transposed := convert(t, src, options{To: "megatron", Grid: layouts.Grid{TP: 2, ETP: 2}, Dialect: layouts.Dialect{Experts: "legacy-grouped"}})

	for _, format := range []string{"fp8", "fp8-channel", "int4", "nvfp4"} {
		o := options{Edits: edits{Quantize: format}, Dialect: layouts.Dialect{MaxShardSize: 1}} // codes and scales in files of their own
		whole := convert(t, src, o)
		if report := judge(t, src, whole, "tensors"); !report.OK() {
			t.Errorf("%s: %+v", format, report.Findings)
		}
		o.To, o.NoSync = "hf", true
		shared := filepath.Join(t.TempDir(), "out")
		for _, o.Part = range []string{"0/3", "1/3", "2/3"} {
			must.Get(moeckpt.Convert(t.Context(), transposed, shared, o))
		}
		wantSame(t, format+" in parts, from Megatron", load(shared), load(whole))
	}

	o := merging(made(t, object{"target_parameters": []string{"experts.gate_up_proj"}},
		map[string][2]tensor.Shape{"model.layers.0.mlp.experts": {{2 * 2, hidden}, {2 * width, 2 * 2}}}))
	merged := load(convert(t, src, o))
	wantSame(t, "merged from Megatron", load(convert(t, transposed, o)), merged)
	factors, name := load(o.Adapters[0]), "model.layers.0.mlp.experts.1.up_proj.weight"
	const module = "base_model.model.model.layers.0.mlp.experts"
	a, b, want := floats(factors[module+".lora_A.weight"]), floats(factors[module+".lora_B.weight"]), load(src)[name]
	values := floats(want)
	for i := range values {
		row, col := width+i/hidden, i%hidden
		values[i] += 3 * (b[row*4+1]*a[2*hidden+col] + b[row*4+3]*a[3*hidden+col])
	}
	setFloats(t, want, values)
	wantSame(t, "merged", tensors{name: merged[name]}, tensors{name: want})
}
