package schemes_test

import (
	"encoding/binary"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// int4 is a format that no other file knows: compressed-tensors' asymmetric INT4, with four parts.
type int4 struct{}

func init() { schemes.Register(int4{}) }

func (int4) String() string { return "INT4" }

func (s int4) FromConfig(settings *pyjson.Object) (schemes.Scheme, error) {
	if settings.Value("format") != "pack-quantized" {
		return nil, nil
	}
	return s, nil
}

func (int4) Parts() []schemes.Part {
	words, one := []tensor.DType{tensor.I32}, [2]int{1, 1}
	return []schemes.Part{
		{State: "codes", Suffix: "_packed", DTypes: words, Tile: [2]int{1, 8}, Cells: one},
		{State: "scales", Suffix: "_scale", DTypes: []tensor.DType{tensor.BF16}, Tile: [2]int{1, 32}, Cells: one},
		{State: "zeros", Suffix: "_zero_point", DTypes: words, Tile: [2]int{8, 32}, Cells: one},
		{State: "shape", Suffix: "_shape", DTypes: []tensor.DType{tensor.I64, tensor.I32}, Cells: [2]int{1, 2}, Fixed: tensor.Shape{2}},
	}
}

func (int4) Decode(dst tensor.Block, parts []tensor.Block, at [2]int) error {
	nibble := func(words tensor.Block, row, column, i int) float32 {
		word := binary.LittleEndian.Uint32(words.Data[4*(row*words.Strides[0]+column*words.Strides[1]):])
		return float32(word >> (4 * i) & 15)
	}
	scales := kernels.Floats(parts[1])
	var values []float32
	for row := range dst.Shape[0] {
		for column := range dst.Shape[1] {
			group, inEight := (at[1]%32+column)/32, at[0]%8+row
			code, zero := nibble(parts[0], row, column/8, column%8), nibble(parts[2], inEight/8, group, inEight%8)
			values = append(values, (code-zero)*scales[row*parts[1].Shape[1]+group])
		}
	}
	rounded := tensor.NewBlock(tensor.BF16, dst.Shape)
	if err := kernels.Copy(rounded, kernels.FloatBlock(values, dst.Shape)); err != nil {
		return err
	}
	return kernels.Copy(dst, rounded)
}

func TestANewSchemeIsOneFile(t *testing.T) {
	src := fixtures.Path(t, "quantised/qwen3_moe-ct-int4-asymmetric")
	twin := src + "-dequantised"
	for name, o := range map[string]moeckpt.ConvertOptions{
		"as stored":   {To: "hf"},
		"dequantised": {To: "hf-fused", Edits: moeckpt.Edits{DType: tensor.BF16}},
		"split":       {To: "megatron", Grid: layouts.Grid{TP: 2, EP: 2, ETP: 2}},
	} {
		dst := filepath.Join(t.TempDir(), "out")
		o.NoSync, o.Verify, o.Device = true, true, "cpu"
		must.Get(moeckpt.Convert(t.Context(), src, dst, o))
		if report := must.Get(moeckpt.Diff(t.Context(), dst, twin, moeckpt.OpenOptions{})); !report.OK() {
			t.Errorf("%s: %+v", name, report.Findings)
		}
		packed := false
		for _, stored := range must.Get(moeckpt.Inspect(t.Context(), dst, moeckpt.OpenOptions{})).Tensors {
			packed = packed || strings.HasSuffix(stored.Name, "weight_packed")
		}
		if packed != (name == "as stored") {
			t.Errorf("%s: still packed: %v", name, packed)
		}
	}
}
