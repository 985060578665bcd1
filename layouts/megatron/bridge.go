package megatron

import (
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
)

// maxBridgeFile is twenty times the size of a real run_config.yaml.
const maxBridgeFile = 1 << 20

// bridgeNames maps the keys of Megatron's args to the model provider's names for them, where they differ.
var bridgeNames = map[string]string{
	"num_experts":                         "num_moe_experts",
	"use_rope_scaling":                    "rope_scaling",
	"rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
	"decoder_first_pipeline_num_layers":   "num_layers_in_first_pipeline_stage",
	"decoder_last_pipeline_num_layers":    "num_layers_in_last_pipeline_stage",
}

// bridgeArgs turns the model section of Megatron-Bridge's run_config.yaml into args.
func bridgeArgs(dir layouts.Dir) (*args, error) {
	text, err := dir.ReadFile(bridgeFile)
	if err != nil {
		return nil, err
	}
	a := newArgs(dir.Path(bridgeFile), nil)
	a.bridge = true
	if len(text) > maxBridgeFile {
		return nil, fmt.Errorf("%s: %d bytes; the limit is %d", a.file, len(text), maxBridgeFile)
	}
	var config struct{ Model map[string]any }
	if err := yaml.Unmarshal(text, &config); err != nil {
		return nil, fmt.Errorf("%s: %w", a.file, err)
	}
	// A model config may keep the transformer's settings in a section of their own.
	nested, _ := config.Model["transformer"].(map[string]any)
	provider := merged(nested, config.Model)
	for key, value := range provider {
		if plain, ok := fromPlain(value); ok && key != "_target_" {
			a.values[key] = plain
		} else if section, _ := value.(map[string]any); len(section) > 0 && !knownKeys()[key] {
			a.values[key] = &pickle.Object{} // on, but not to be copied
		} else if value == nil && key == "moe_router_dtype" {
			a.values[key] = nil
		}
	}
	// Bridge interleaves gate and up in memory only, and saves them one after the other.
	delete(a.values, "moe_mlp_glu_interleave_size")
	delete(a.values, "moe_shared_expert_glu_interleave_size")
	for key, name := range bridgeNames {
		a.values[key] = a.values[name]
	}
	a.values["group_query_attention"] = true
	a.values["untie_embeddings_and_output_weights"] = !a.on("share_embeddings_and_output_weights")
	if !a.on("multi_latent_attention") {
		for _, key := range []string{"rotary_scaling_factor", "mscale", "mscale_all_dim"} {
			a.values[key] = a.values["yarn_"+key]
		}
	}
	a.bridgeActivation(provider["activation_func"])
	return a, nil
}

// bridgeActivation reads a function that is saved as its name, or as {_target_: module.name}.
func (a *args) bridgeActivation(function any) {
	if fields, ok := function.(map[string]any); ok {
		function = fields["_target_"]
	}
	name, _ := function.(string)
	switch gated, base := a.on("gated_linear_unit"), name[strings.LastIndex(name, ".")+1:]; {
	case gated && base == "silu":
		a.values["swiglu"] = true
	case gated && base == "quick_gelu":
		a.values["swiglu"], a.values["quick_geglu"] = false, true
	case !gated && base == "gelu":
		a.values["swiglu"] = false
	default:
		a.failf("model.activation_func is %s with gated_linear_unit %v; want a gated silu or quick_gelu, or a plain gelu", show(name), gated)
	}
}
