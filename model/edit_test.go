package model_test

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

func carry(m *model.Model, names ...string) *model.Model {
	for _, name := range names {
		m.Values[name], m.Carried = m.Values[model.Param{Role: model.Embedding}.String()], append(m.Carried, name)
	}
	return m
}

func TestCastKeepsSelectionBiases(t *testing.T) {
	original := carry(randomModel(t, "deepseek_v3", ""), "tower.weight")
	bias := model.Param{Role: model.SelectionBias, Layer: 1}.String()
	for dtype, name := range map[tensor.DType]string{tensor.BF16: "bfloat16", tensor.F16: "float16", tensor.F32: "float32", tensor.F8E4M3: "bfloat16"} {
		cast := must.Get(original.Cast(dtype))
		if !bytes.Equal(stored(cast.Values[bias]), stored(original.Values[bias])) {
			t.Errorf("%v changed the selection bias", dtype)
		}
		if stated, _ := cast.Config.Get("dtype"); stated != name {
			t.Errorf("%v: the config says %v", dtype, stated)
		}
		if got := cast.Values["tower.weight"].DType(); got != dtype && dtype != tensor.F8E4M3 {
			t.Errorf("%v: a carried tensor is %v", dtype, got)
		}
	}
	_, err := original.Cast(tensor.I8)
	must.Fail(t, err, "valid: bf16")
}

func TestFP8WithRaggedBlocks(t *testing.T) {
	original := randomModel(t, "qwen3_moe", `"hidden_size": 136, "moe_intermediate_size": 260, "num_hidden_layers": 1`)
	quantised := must.Get(original.Cast(tensor.F8E4M3))
	up := model.Param{Role: model.Up, Expert: 3}
	scales := model.Param{Role: model.Up, Expert: 3, State: model.Scales}
	if got := quantised.Values[scales.String()].Shape(); !got.Equal(tensor.Shape{3, 2}) {
		t.Errorf("scales of shape %v", got)
	}
	// Flattened, the codes and scales are carried tensors, and must decode alike.
	plain, flat := must.Get(quantised.Dequantised()), must.Get(must.Get(quantised.Flatten()).Dequantised())
	if !bytes.Equal(stored(flat.Values["model.layers.0.mlp.experts.3.up_proj.weight"]), stored(plain.Values[up.String()])) {
		t.Error("the flattened model decodes to other values")
	}
	if len(flat.Carried) != len(plain.Values) || !bytes.Equal(stored(plain.Values["layer 0 router"]), stored(original.Values["layer 0 router"])) {
		t.Error("scales are left, or the router was quantised")
	}
	want := floats(original.Values[up.String()])
	for i, got := range floats(plain.Values[up.String()]) {
		if math.Abs(float64(got/want[i])-1) > 1.0/16+1.0/256 { // half a step of E4M3, then of BF16
			t.Fatalf("element %d is %v, want %v", i, got, want[i])
		}
	}
	if _, says := plain.Config.Get("quantization_config"); says || must.Get(original.Dequantised()) != original {
		t.Error("quantization_config is left, or a plain model was copied")
	}
}

func TestDrop(t *testing.T) {
	m := carry(randomModel(t, "deepseek_v3-mtp", ""), "tower.a", "tower.b", "other")
	smaller, names, err := m.Drop("tower.*")
	if err != nil || !slices.Equal(names, []string{"tower.a", "tower.b"}) || !slices.Equal(smaller.Carried, []string{"other"}) || len(m.Carried) != 3 {
		t.Errorf("dropped %v: %v", names, err)
	}
	for _, glob := range []string{"mtp.*", "mtp*", "mtp", "model.layers.2.*", "*.layers.2.*"} {
		smaller, names, err := m.Drop(glob)
		if err != nil || !slices.Contains(names, "model.layers.2.shared_head.head.weight") {
			t.Fatalf("%s dropped %v: %v", glob, names, err)
		}
		wantSameModel(t, smaller, carry(randomModel(t, "deepseek_v3-mtp", `"num_nextn_predict_layers": 0`), m.Carried...))
		if announced, _ := smaller.Config.Get("num_nextn_predict_layers"); announced != 0 {
			t.Errorf("the config announces %v layers", announced)
		}
	}
	for glob, want := range map[string]string{
		"nothing": "matches no tensor", "*": "the model needs", "*.eh_proj.*": "use 'mtp.*'", "*.2.self_attn.*": "use 'mtp.*'",
		"lm_head.*": "the model needs", "[": "syntax",
	} {
		_, _, err := m.Drop(glob)
		must.Fail(t, err, want)
	}
}
