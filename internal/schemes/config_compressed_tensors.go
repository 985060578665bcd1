package schemes

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// fromCompressedTensors gathers the schemes of all config_groups. Their targets are not needed, since
// each module's tensors show which it is in.
func fromCompressedTensors(settings *pyjson.Object) (set Set, err error) {
	if len(settings.Child("transform_config").Keys()) > 0 {
		return nil, errors.New("transform_config rotates the weights, which is not supported; use the model's unquantised weights")
	}
	groups := settings.Child("config_groups")
	for _, name := range groups.Keys() {
		weights := groups.Child(name).Child("weights")
		if weights == nil {
			continue // it quantises only activations
		}
		found, err := weightSchemes(weights)
		if err != nil {
			return nil, fmt.Errorf("config_groups: %s: %w", name, err)
		}
		set = append(set, slices.DeleteFunc(found, func(s Scheme) bool { return slices.Contains(set, s) })...)
	}
	if set == nil {
		return nil, errors.New("this compressed-tensors checkpoint cannot be read: no member of config_groups has settings for its weights")
	}
	return set, require(settings, "format", "pack-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
		"mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision")
}

func weightSchemes(weights *pyjson.Object) (Set, error) {
	group, strategy := sizeOf(weights.Value("group_size")), text(weights, "strategy")
	kind, symmetric := fmt.Sprint(cmp.Or(text(weights, "type"), "int"), sizeOf(weights.Value("num_bits"))), weights.Value("symmetric") != false
	if strategy == "" && group > 0 {
		strategy = "group"
	}
	switch {
	case kind == "int4" && (strategy == "channel" || strategy == "group" && group > 0 && group%8 == 0):
		if strategy == "channel" {
			group = 0
		}
		if !symmetric {
			return Set{Int4{Group: group, Asymmetric: true}}, nil
		}
		return Set{Int4{Group: group}, Int4{Group: group, Asymmetric: true}}, nil // stored zero points are never ignored
	case !symmetric:
	case kind == "float4" && group == nvfp4Group:
		return Set{NVFP4{CompressedTensors}}, nil
	case kind == "float4" && group == mxGroup:
		return Set{MXFP4{CompressedTensors}}, nil
	case kind == "float8" && strategy == "group" && group == mxGroup:
		return Set{MXFP8{CompressedTensors}}, nil
	case kind == "float8" && strategy == "tensor":
		return perTensor(CompressedTensors), nil
	case kind == "float8" && strategy == "channel":
		return Set{fp8ChannelRecipe.Scheme}, nil
	case kind == "float8" && strategy == "block":
		block, err := blockOf(weights, "block_structure")
		return Set{FP8{Block: block, Maker: CompressedTensors}}, err
	}
	return nil, fmt.Errorf("%s weights with strategy %q, group_size %d and symmetric %v are not supported; INT4, FP8, NVFP4, MXFP4 and MXFP8 are",
		kind, strategy, group, symmetric)
}

// The recipes of compressed-tensors. Activations are quantised only where a server finds their scales as it runs.
var (
	fp8ChannelRecipe = compressed(FP8{Block: [2]int{1, 0}, Maker: CompressedTensors}, "float-quantized",
		[]any{"num_bits", 8, "type", "float", "strategy", "channel"}, []any{"num_bits", 8, "type", "float", "strategy", "token"})
	int4Recipe = compressed(Int4{Group: 32}, "pack-quantized",
		[]any{"num_bits", 4, "type", "int", "strategy", "group", "group_size", 32}, nil)
	nvfp4Recipe = compressed(NVFP4{CompressedTensors}, "nvfp4-pack-quantized",
		[]any{"num_bits", 4, "type", "float", "strategy", "tensor_group", "group_size", nvfp4Group, "scale_dtype", "torch.float8_e4m3fn"}, nil)
	mxfp4Recipe = compressed(MXFP4{CompressedTensors}, "mxfp4-pack-quantized", microscaled(4), nil)
	mxfp8Recipe = compressed(MXFP8{CompressedTensors}, "mxfp8-quantized", microscaled(8), microscaled(8))
)

func microscaled(bits int) []any {
	return []any{"num_bits", bits, "type", "float", "strategy", "group", "group_size", mxGroup, "scale_dtype", "torch.uint8"}
}

func compressed(scheme Scheme, format string, weights, activations []any) Recipe {
	return Recipe{Scheme: scheme, WeightOnly: scheme == NVFP4{CompressedTensors}, Config: func(plainModules []string) *pyjson.Object {
		group := object("format", format, "input_activations", nil, "output_activations", nil, "targets", []string{"Linear"},
			"weights", object(slices.Concat(weights, []any{"symmetric", true, "dynamic", false})...))
		if activations != nil {
			group.Set("input_activations", object(slices.Concat(activations, []any{"symmetric", true, "dynamic", true})...))
		}
		return object("config_groups", object("group_0", group), "format", format, "ignore", plainModules, "kv_cache_scheme", nil,
			"quant_method", "compressed-tensors", "quantization_status", "compressed")
	}}
}
