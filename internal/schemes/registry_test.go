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
	for _, want := range []schemes.Encoder{schemes.UsualFP8(nil), schemes.FP8{Block: [2]int{16, 32}, PowerOfTwo: true}} {
		if got := must.Get(fromConfig(string(want.Config(nil).Bytes()))); len(got) != 1 || got[0] != want {
			t.Errorf("%#v came back as %#v", want, got)
		}
	}
	for text, want := range map[string]string{
		`{"quant_method": "awq"}`:                                "AWQ checkpoints cannot be read, only FP8 and MXFP4",
		`{"quant_method": "FP8", "fmt": "e5m2"}`:                 `fmt is "e5m2"`,
		`{"quant_method": "fp8", "activation_scheme": {}}`:       "activation_scheme",
		`{"quant_method": "fp8", "weight_block_size": [128]}`:    "want two sizes",
		`{"quant_method": "fp8", "weight_block_size": [0, 8.0]}`: "want two sizes",
		`{"quant_method": "fp8", "weight_block_size": [8, 0.5]}`: "want two sizes",
	} {
		_, err := fromConfig(text)
		must.Fail(t, err, want)
	}
}

func TestEachTensorShowsItsScheme(t *testing.T) {
	fp8, mxfp4 := schemes.UsualFP8(nil), schemes.MXFP4{}
	for _, c := range []struct {
		stored map[string]tensor.DType
		want   schemes.Scheme
	}{
		{map[string]tensor.DType{"w": tensor.BF16}, nil},
		{map[string]tensor.DType{"w": tensor.F8E4M3, "w_scale_inv": tensor.F32}, fp8},
		{map[string]tensor.DType{"w_blocks": tensor.U8, "w_scales": tensor.U8, "w_scale_inv": tensor.F32}, mxfp4},
		{map[string]tensor.DType{"w_blocks": tensor.U8}, mxfp4},
	} {
		if got := (schemes.Set{fp8, mxfp4}).Of(func(p schemes.Part) tensor.DType { return c.stored[p.Name("w")] }); got != c.want {
			t.Errorf("%v: got %v, want %v", c.stored, got, c.want)
		}
	}
}
