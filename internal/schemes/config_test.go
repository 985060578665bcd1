package schemes_test

import (
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/tensor"
)

func fromConfig(text string) (schemes.Set, error) {
	return schemes.FromConfig(must.Get(pyjson.Parse([]byte(text))))
}

func TestConfigBothWays(t *testing.T) {
	for _, name := range []string{"fp8", "fp8-ue8m0", "fp8-channel", "int4", "nvfp4", "mxfp4", "mxfp8"} {
		recipe := must.Get(schemes.RecipeOf(name))
		if got := must.Get(fromConfig(string(recipe.Config(nil).Bytes()))); got[0] != recipe.Scheme {
			t.Errorf("%s came back as %#v", name, got)
		}
	}
	const group = `{"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": `
	for text, want := range map[string]string{
		`{"quant_method": "awq"}`:                                                    "AWQ checkpoints cannot be read",
		`{"quant_method": "gptq"}`:                                                   "GPTQ checkpoints cannot be read",
		`{"quant_algo": "W4A8_AWQ"}`:                                                 `quant_algo is "W4A8_AWQ"`,
		group + `{"num_bits": 8, "strategy": "channel"}}}}`:                          "int8 weights",
		group + `{"num_bits": 4, "group_size": 12}}}}`:                               "group_size 12",
		group + `{"num_bits": 4, "group_size": 32}}}, "format": "marlin-24"}`:        "marlin-24",
		group + `{"num_bits": 4, "group_size": 32}}}, "transform_config": {"a": 1}}`: "rotates",
		`{"quant_method": "FP8", "fmt": "e5m2"}`:                                     `fmt is "e5m2"`,
		`{"quant_method": "fp8", "activation_scheme": {}}`:                           "activation_scheme",
		`{"quant_method": "fp8", "weight_block_size": [128]}`:                        "want two sizes",
		`{"quant_method": "fp8", "weight_block_size": [0, 8.0]}`:                     "want two sizes",
		`{"quant_method": "fp8", "weight_block_size": [8, 0.5]}`:                     "want two sizes",
	} {
		_, err := fromConfig(text)
		must.Fail(t, err, want)
	}
}

func TestEachTensorShowsItsScheme(t *testing.T) {
	type stored = map[string]tensor.Info
	of := func(dtype tensor.DType, shape ...int) tensor.Info { return tensor.Info{DType: dtype, Shape: shape} }
	blocks, mxfp4, codes := schemes.UsualFP8(nil), schemes.MXFP4{}, of(tensor.F8E4M3, 256, 256)
	rows, whole := schemes.FP8{Block: [2]int{1, 0}, Maker: schemes.CompressedTensors}, schemes.FP8{Axes: 2}
	small, large := schemes.Int4{Group: 32}, schemes.Int4{Group: 128}
	for _, c := range []struct {
		stored stored
		want   schemes.Scheme
	}{
		{stored{"w": of(tensor.BF16, 256, 256)}, nil},
		{stored{"w": codes, "w_scale_inv": of(tensor.F32, 2, 2)}, blocks},
		{stored{"w": codes, "w_scale_inv": of(tensor.F32, 1, 1)}, whole},
		{stored{"w": codes, "w_scale": of(tensor.BF16, 256, 1)}, rows},
		{stored{"w_packed": of(tensor.I32, 8, 32), "w_scale": of(tensor.BF16, 8, 2), "w_shape": of(tensor.I64, 2)}, large},
		{stored{"w_packed": of(tensor.I32, 8, 32), "w_scale": of(tensor.BF16, 8, 8), "w_shape": of(tensor.I64, 2)}, small},
		{stored{"w_blocks": of(tensor.U8, 8, 2, 16)}, mxfp4},
	} {
		if got := (schemes.Set{blocks, whole, rows, small, large, mxfp4}).Of(func(p schemes.Part) tensor.Info { return c.stored[p.Name("w")] }); got != c.want {
			t.Errorf("%v: got %#v, want %#v", c.stored, got, c.want)
		}
	}
}

func FuzzFromConfig(f *testing.F) {
	for _, name := range []string{"fp8", "int4", "nvfp4"} {
		f.Add(must.Get(schemes.RecipeOf(name)).Config(nil).Bytes())
	}
	f.Add([]byte(`{"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		settings, err := pyjson.Parse(data)
		if err != nil {
			return
		}
		set, err := schemes.FromConfig(settings)
		if err == nil && len(set) == 0 {
			t.Error("no scheme, and no error")
		}
		for _, part := range set.Parts() {
			part.Shape(tensor.Shape{64, 64})
		}
	})
}
