package megatron

import (
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
)

// bridge is Megatron-Bridge, which saves Megatron-LM's torch_dist with its settings in a YAML file.
var bridge = &profile{
	framework: megatronLM.framework, distName: nameBridge,
	recognise: bridgeArgs, runArgs: bridgeRunArgs, usesAllArgs: true,
	noRelease: true, denseMTP: true,
	dialect:  blocks.Dialect{TE: true, Form: blocks.TEGrouped, VocabMultiple: 1}, // Its imports are not padded.
	refusal:  megatronRefusal,
	describe: describeMegatron, prepare: prepareBridge, finish: finishBridge,
}

func init() {
	args.Map(`activation_func gated_linear_unit share_embeddings_and_output_weights num_moe_experts rope_scaling
		seq_len_interpolation_factor yarn_rotary_scaling_factor yarn_mscale yarn_mscale_all_dim`)
}

// towerKeys are the settings that a multimodal provider has for its tower, or copies from the config and never uses.
const towerKeys = `add_encoder add_decoder audio_config text_config hf_text_config generation_config dist_train pretrained_model_name
	deepstack_visual_indexes patch_size spatial_merge_size temporal_patch_size use_hf_vision_model language_max_sequence_length
	head_dim decoder_sparse_step mlp_only_layers ignore_index return_dict`

// bridgeNames maps the keys of Megatron's args to the model provider's names for them, where they differ.
var bridgeNames = map[string]string{
	"num_experts":                         "num_moe_experts",
	"use_rope_scaling":                    "rope_scaling",
	"rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
	"decoder_first_pipeline_num_layers":   "num_layers_in_first_pipeline_stage",
	"decoder_last_pipeline_num_layers":    "num_layers_in_last_pipeline_stage",
}

func bridgeArgs(dir layouts.Dir, saved *args.Args) (*args.Args, error) {
	run, err := readRunConfig(dir)
	if run == nil {
		return nil, err
	}
	a := run.args()
	// The provider has only the run's length. Bridge saves no args, but we do. With a tower the export
	// must go on asking for the config, since one that is made from the Spec would be of a text model.
	if !a.Has(keyPositions) && run.provider["vision_config"] == nil {
		a.Values[keyPositions] = saved.Values[keyPositions]
	}
	return a, nil
}

// FindConfig implements layouts.ConfigFinder: Bridge notes the model that it imported.
func (l *layout) FindConfig(root layouts.Dir) string {
	dir, _, err := findIteration(root)
	if err != nil {
		return ""
	}
	run, _ := readRunConfig(dir) // Open reports a bad one.
	if run == nil {
		return ""
	}
	id, _ := run.provider["hf_model_id"].(string)
	if revision, _ := run.provider["hf_model_revision"].(string); id != "" && revision != "" {
		return id + "@" + revision
	}
	return id
}

// noteBridge keeps what a reshard hands on. opener names the layout that was asked to open the checkpoint.
func noteBridge(c *layouts.Checkpoint, dir layouts.Dir, run *runConfig, opener string) {
	source := nativeOf(c)
	if source.run, c.SavedBy = run, "Megatron-Bridge"; opener != nameBridge {
		c.Layout = nameDist
	}
	if run.provider["should_pad_vocab"] == false && len(c.Model.Padding) == 0 { // Its multiple was not applied.
		source.dialect.VocabMultiple = 1
	}
	if step, err := readStep(dir, trainStateFile); err == nil && step >= 0 && (c.Iteration == 0 || c.Iteration == step) {
		c.Iteration = step
		source.trainState, _ = dir.Open(trainStateFile) // It has just been read.
	}
}

// args turns the model section into args.
func (r *runConfig) args() *args.Args {
	a, provider := args.New(r.file, nil), r.provider
	a.Origin = args.OfModel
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
	if provider["vision_config"] != nil {
		for key := range strings.FieldsSeq(towerKeys) {
			delete(a.Values, key)
		}
		// In text, the three axes of multimodal RoPE have the same positions.
		if delete(a.Values, "mrope_section"); a.Values["position_embedding_type"] == "mrope" {
			a.Values["position_embedding_type"] = "rope"
		}
	}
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
	return a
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
	case !gated && base == "gelu", gated && base == "fast_gelu" && a.Has(blocks.GemmaKey):
		a.Values["swiglu"] = false
	default:
		a.Failf("model.activation_func is %s with gated_linear_unit %v; want a gated silu or quick_gelu, or a plain gelu", args.Show(name), gated)
	}
}
