package megatron

import (
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
)

// bridge is Megatron-Bridge, which saves Megatron-LM's torch_dist with its settings in a YAML file. It is only read.
var bridge = &profile{framework: megatronLM.framework, distName: nameDist, recognise: bridgeArgs, runArgs: bridgeRunArgs, usesAllArgs: true, dialect: megatronLM.dialect}

func init() {
	args.Map(`activation_func gated_linear_unit share_embeddings_and_output_weights num_moe_experts rope_scaling
		seq_len_interpolation_factor yarn_rotary_scaling_factor yarn_mscale yarn_mscale_all_dim`)
}

const (
	bridgeFile = "run_config.yaml"
	// maxBridgeFile is twenty times the size of a real one.
	maxBridgeFile = 1 << 20
)

// bridgeNames maps the keys of Megatron's args to the model provider's names for them, where they differ.
var bridgeNames = map[string]string{
	"num_experts":                         "num_moe_experts",
	"use_rope_scaling":                    "rope_scaling",
	"rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
	"decoder_first_pipeline_num_layers":   "num_layers_in_first_pipeline_stage",
	"decoder_last_pipeline_num_layers":    "num_layers_in_last_pipeline_stage",
}

// bridgeArgs turns the model section of Megatron-Bridge's run_config.yaml into args.
func bridgeArgs(dir layouts.Dir, _ *args.Args) (*args.Args, error) {
	if !dir.Has(bridgeFile) {
		return nil, nil
	}
	text, err := dir.ReadFile(bridgeFile)
	if err != nil {
		return nil, err
	}
	a := args.New(dir.Path(bridgeFile), nil)
	a.Origin = args.OfModel
	if len(text) > maxBridgeFile {
		return nil, fmt.Errorf("%s: %d bytes; the limit is %d", a.File, len(text), maxBridgeFile)
	}
	var config struct{ Model map[string]any }
	if err := yaml.Unmarshal(text, &config); err != nil {
		return nil, fmt.Errorf("%s: %w", a.File, err)
	}
	// A model config may keep the transformer's settings in a section of their own.
	nested, _ := config.Model["transformer"].(map[string]any)
	provider := args.Merged(nested, config.Model)
	for key, value := range provider {
		if plain, ok := args.FromPlain(value); ok && key != "_target_" {
			a.Values[key] = plain
		} else if section, _ := value.(map[string]any); len(section) > 0 && !args.IsMapped(key) {
			a.Values[key] = &pickle.Object{} // on, but not to be copied
		} else if value == nil && key == "moe_router_dtype" {
			a.Values[key] = nil
		}
	}
	// Bridge interleaves gate and up in memory only, and saves them one after the other.
	delete(a.Values, "moe_mlp_glu_interleave_size")
	delete(a.Values, "moe_shared_expert_glu_interleave_size")
	for key, name := range bridgeNames {
		a.Values[key] = a.Values[name]
	}
	a.Values["group_query_attention"] = true
	a.Values["untie_embeddings_and_output_weights"] = !a.On("share_embeddings_and_output_weights")
	if !a.On("multi_latent_attention") {
		for _, key := range []string{"rotary_scaling_factor", "mscale", "mscale_all_dim"} {
			a.Values[key] = a.Values["yarn_"+key]
		}
	}
	bridgeActivation(a, provider["activation_func"])
	return a, nil
}

// bridgeActivation reads a function that is saved as its name, or as {_target_: module.name}.
func bridgeActivation(a *args.Args, function any) {
	if fields, ok := function.(map[string]any); ok {
		function = fields["_target_"]
	}
	name, _ := function.(string)
	switch gated, base := a.On("gated_linear_unit"), name[strings.LastIndex(name, ".")+1:]; {
	case gated && base == "silu":
		a.Values["swiglu"] = true
	case gated && base == "quick_gelu":
		a.Values["swiglu"], a.Values["quick_geglu"] = false, true
	case !gated && base == "gelu":
		a.Values["swiglu"] = false
	default:
		a.Failf("model.activation_func is %s with gated_linear_unit %v; want a gated silu or quick_gelu, or a plain gelu", args.Show(name), gated)
	}
}
