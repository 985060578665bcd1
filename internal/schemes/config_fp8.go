package schemes

import (
	"cmp"

	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// UsualFP8 returns FP8 in blocks of 128 x 128, with the scale format of a quantization_config, which may be nil.
func UsualFP8(settings *pyjson.Object) FP8 {
	return FP8{Block: [2]int{128, 128}, PowerOfTwo: settings.Value("scale_fmt") == "ue8m0"}
}

// fromFP8 reads quant_method fp8, under which DeepSeek-V4 also has its FP4 experts.
func fromFP8(settings *pyjson.Object) (set Set, err error) {
	const key = "weight_block_size"
	blocks := UsualFP8(settings)
	if settings.Value(key) != nil {
		blocks.Block, err = blockOf(settings, key)
	}
	set = Set{blocks, FP8{Block: blocks.Block, PowerOfTwo: blocks.PowerOfTwo, Maker: DeepSeekV4}, MXFP4{DeepSeekV4}}
	// With no block size, some libraries mean one scale for each tensor, and others the usual blocks.
	if tensors := append(perTensor(Original), perTensor(CompressedTensors)...); !settings.Has(key) {
		set = append(set, tensors...)
	} else if settings.Value(key) == nil {
		set = append(tensors, set...)
	}
	return set, cmp.Or(err, require(settings, "fmt", "e4m3"), require(settings, "activation_scheme", "dynamic", "static"))
}

// Recipe returns the scheme with its config under quant_method fp8.
func (f FP8) Recipe() Recipe {
	return Recipe{Scheme: f, Config: func(plainModules []string) *pyjson.Object {
		settings := object("activation_scheme", "dynamic", "fmt", "e4m3", "quant_method", "fp8", "weight_block_size", f.Block[:])
		if f.PowerOfTwo {
			settings.Set("scale_fmt", "ue8m0")
		}
		settings.Set("modules_to_not_convert", plainModules)
		settings.Set("ignored_layers", plainModules) // older releases of vLLM read only this
		return settings
	}}
}
