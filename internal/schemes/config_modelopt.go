package schemes

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/pyjson"
)

var modelOptAlgorithms = map[string]Set{
	"NVFP4": {NVFP4{ModelOpt}}, "W4A16_NVFP4": {NVFP4{ModelOpt}}, "MXFP8": {MXFP8{ModelOpt}}, "FP8": perTensor(ModelOpt),
}

func fromModelOpt(settings *pyjson.Object) (set Set, err error) {
	const key = "quant_algo"
	settings = cmp.Or(settings.Child("quantization"), settings) // as in hf_quant_config.json
	named := []*pyjson.Object{settings}
	if layers := settings.Child("quantized_layers"); text(settings, key) == "MIXED_PRECISION" && len(layers.Keys()) > 0 {
		named = nil
		for _, module := range layers.Keys() {
			named = append(named, layers.Child(module))
		}
	}
	for _, own := range named {
		found := modelOptAlgorithms[text(own, key)]
		if found == nil {
			return nil, fmt.Errorf("%s is %s, which is not supported; NVFP4, FP8 and MXFP8 are", key, pyjson.Show(own.Value(key)))
		}
		if !slices.Contains(set, found[0]) {
			set = append(set, found...)
		}
	}
	return set, nil
}
