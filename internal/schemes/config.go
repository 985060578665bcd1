package schemes

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// methods reads the quantization_config of each quant_method.
var methods = map[string]func(settings *pyjson.Object) (Set, error){
	"fp8":                fromFP8,
	"mxfp4":              func(*pyjson.Object) (Set, error) { return Set{MXFP4{}}, nil },
	"compressed-tensors": fromCompressedTensors,
	"modelopt":           fromModelOpt,
}

// FromConfig returns the schemes that a quantization_config describes, and refuses one that describes none.
func FromConfig(settings *pyjson.Object) (Set, error) {
	method := Method(settings)
	if read := methods[method]; read != nil {
		return read(settings)
	}
	return nil, fmt.Errorf("quant_method is %q; %s checkpoints cannot be read, only those of %s: use the model's unquantised weights",
		method, cmp.Or(strings.ToUpper(method), "such"), strings.Join(slices.Sorted(maps.Keys(methods)), ", "))
}

// Method returns the quant_method of a quantization_config.
func Method(settings *pyjson.Object) string {
	if method := text(settings, "quant_method"); method != "" || !settings.Has("quant_algo") {
		return strings.ToLower(method)
	}
	return "modelopt" // which does not always name itself
}

func text(settings *pyjson.Object, key string) string {
	value, _ := settings.Value(key).(string)
	return value
}

// require refuses a setting that is given and is none of the values supported.
func require(settings *pyjson.Object, key string, want ...string) error {
	if value := settings.Value(key); value != nil && !slices.Contains(want, text(settings, key)) {
		return fmt.Errorf("%s is %s, which is not supported; want %q", key, pyjson.Show(value), strings.Join(want, " or "))
	}
	return nil
}

// blockOf reads the rows and columns that share a scale.
func blockOf(settings *pyjson.Object, key string) (block [2]int, err error) {
	if sizes, _ := settings.Value(key).([]any); len(sizes) == len(block) {
		block = [2]int{sizeOf(sizes[0]), sizeOf(sizes[1])}
	}
	if block[0] == 0 || block[1] == 0 {
		err = fmt.Errorf("%s is %s; want two sizes", key, pyjson.Show(settings.Value(key)))
	}
	return block, err
}

// sizeOf returns 0 for what is no size. Some tools write 128 as 128.0.
func sizeOf(value any) int {
	value = pyjson.ToGo(value)
	size, _ := value.(int)
	if f, ok := value.(float64); ok && f == math.Trunc(f) && math.Abs(f) < math.MaxInt32 {
		size = int(f)
	}
	if size < 1 || size > math.MaxInt32 {
		return 0
	}
	return size
}

// object returns the JSON object of some keys, each followed by its value.
func object(pairs ...any) *pyjson.Object {
	o := pyjson.New()
	for pair := range slices.Chunk(pairs, 2) {
		o.Set(pair[0].(string), pair[1])
	}
	return o
}

// Ignore adds to the modules that a quantization_config lists as not quantised.
func Ignore(settings *pyjson.Object, modules []string) {
	keys := []string{"modules_to_not_convert", "ignored_layers"}
	if nested := settings.Child("quantization"); nested != nil {
		settings, keys = nested, []string{"exclude_modules"}
	} else if method := Method(settings); method != "fp8" && method != "mxfp4" {
		keys = []string{"ignore"}
	}
	for i := 0; settings != nil && i < len(keys) && len(modules) > 0; i++ {
		listed, _ := settings.Value(keys[i]).([]any)
		settings.Set(keys[i], slices.Concat(listed, pyjson.From(modules).([]any)))
	}
}

// IsCalibration reports whether a tensor is a scale of activations or of the KV cache. Such scales are
// measured on data, and are no part of any weight.
func IsCalibration(name string) bool {
	return slices.Contains([]string{
		"input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale",
	}, name[strings.LastIndexByte(name, '.')+1:])
}

// Recipe is a scheme, with the quantization_config that servers need for it.
type Recipe struct {
	Scheme Scheme
	// Config takes the modules that stay unquantised.
	Config func(plainModules []string) *pyjson.Object
	// WeightOnly says that the usual form of the scheme has calibrated activation scales, and this has none.
	WeightOnly bool
}

var recipes = map[string]Recipe{
	"fp8":         UsualFP8(nil).Recipe(),
	"fp8-ue8m0":   FP8{Block: UsualFP8(nil).Block, PowerOfTwo: true}.Recipe(),
	"fp8-channel": fp8ChannelRecipe,
	"int4":        int4Recipe,
	"nvfp4":       nvfp4Recipe,
	"mxfp4":       mxfp4Recipe,
	"mxfp8":       mxfp8Recipe,
}

// RecipeOf returns what --quantize names.
func RecipeOf(name string) (Recipe, error) {
	recipe, ok := recipes[name]
	if !ok {
		return recipe, fmt.Errorf("--quantize %s: valid: %s", name, strings.Join(slices.Sorted(maps.Keys(recipes)), " "))
	}
	return recipe, nil
}

// StackedMXFP4 is the recipe of gpt-oss, whose stacked experts compressed-tensors has no names for.
var StackedMXFP4 = Recipe{Scheme: MXFP4{}, Config: func(plainModules []string) *pyjson.Object {
	return object("modules_to_not_convert", plainModules, "quant_method", "mxfp4")
}}
