package schemes

import (
	"cmp"
	"fmt"
	"math"

	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

func init() { Register(UsualFP8(nil)) }

// FP8 is DeepSeek's format: E4M3 codes, and a scale for each block.
type FP8 struct {
	Block [2]int
	// PowerOfTwo makes each scale one, as scale_fmt ue8m0 promises. Decoding does not depend on it.
	PowerOfTwo bool
}

// UsualFP8 returns FP8 in blocks of 128 x 128, with the scale format of a quantization_config, which may be nil.
func UsualFP8(settings *pyjson.Object) FP8 {
	return FP8{[2]int{128, 128}, settings.Value("scale_fmt") == "ue8m0"}
}

func (FP8) String() string { return "FP8" }

// FromConfig implements Scheme.
func (FP8) FromConfig(settings *pyjson.Object) (Scheme, error) {
	if Method(settings) != "fp8" {
		return nil, nil
	}
	f := UsualFP8(settings)
	if block := settings.Value("weight_block_size"); block != nil {
		sizes, _ := pyjson.ToGo(block).([]any)
		if len(sizes) == len(f.Block) {
			f.Block = [2]int{blockSize(sizes[0]), blockSize(sizes[1])}
		}
		if len(sizes) != len(f.Block) || f.Block[0] == 0 || f.Block[1] == 0 {
			return nil, fmt.Errorf("weight_block_size is %s; want two sizes", pyjson.Show(block))
		}
	}
	return f, cmp.Or(require(settings, "fmt", "e4m3"), require(settings, "activation_scheme", "dynamic"))
}

// blockSize returns 0 for what is no size. Some tools write 128 as 128.0.
func blockSize(value any) int {
	size, _ := value.(int)
	if f, ok := value.(float64); ok && f == math.Trunc(f) && math.Abs(f) < math.MaxInt32 {
		size = int(f)
	}
	if size < 1 || size > math.MaxInt32 {
		return 0
	}
	return size
}

// Config implements Encoder.
func (f FP8) Config(plainModules []string) *pyjson.Object {
	settings := pyjson.New()
	settings.Set("activation_scheme", "dynamic")
	settings.Set("fmt", "e4m3")
	settings.Set("quant_method", "fp8")
	settings.Set("weight_block_size", f.Block[:])
	if f.PowerOfTwo {
		settings.Set("scale_fmt", "ue8m0")
	}
	settings.Set("modules_to_not_convert", plainModules)
	settings.Set("ignored_layers", plainModules) // older releases of vLLM read only this
	return settings
}

var (
	fp8Codes  = []tensor.DType{tensor.F8E4M3}
	fp8Scales = []tensor.DType{tensor.F32, tensor.BF16, tensor.F16, tensor.F8E8M0, tensor.F8E4M3, tensor.F8E5M2}
)

// Parts implements Scheme.
func (f FP8) Parts() []Part {
	return []Part{
		{State: "codes", DTypes: fp8Codes, Tile: [2]int{1, 1}, Cells: [2]int{1, 1}},
		{State: "scales", Suffix: "_scale_inv", DTypes: fp8Scales, Tile: f.Block, Cells: [2]int{1, 1}},
	}
}

// Decode implements Scheme.
func (f FP8) Decode(dst tensor.Block, parts []tensor.Block, at [2]int) error {
	return kernels.DecodeFP8(dst, parts[0], parts[1], f.Block, [2]int{at[0] % f.Block[0], at[1] % f.Block[1]})
}

// Encode implements Encoder.
func (f FP8) Encode(parts []tensor.Block, src tensor.Block) error {
	if f.PowerOfTwo {
		return kernels.EncodeFP8PowerOfTwo(parts[0], parts[1], src, f.Block)
	}
	return kernels.EncodeFP8(parts[0], parts[1], src, f.Block)
}
