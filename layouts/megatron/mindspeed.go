package megatron

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/model"
)

// softmaxTopK is MindSpeed's router: softmax over all experts, an optional selection bias, and
// renormalising only if norm_topk_prob is set.
const softmaxTopK = "softmax_topk"

func (a *args) isMindSpeed() bool { return a.knows("moe_tp_extend_ep") || a.knows("qkv_type") }

// fromMindSpeedConverter reports whether the args are not those of a run, but the scalars and lists
// of a Hugging Face config with a few additions.
func (a *args) fromMindSpeedConverter() bool {
	return a.knows("qkv_type") && !a.knows("moe_router_topk")
}

// converterSpec reads the converter's args as the config that they came from.
func (a *args) converterSpec() (*model.Spec, error) {
	// The converter drops nulls, of which only this one differs from the key's default.
	values := map[string]any{"q_lora_rank": nil}
	for key, value := range a.plain() {
		if plain, ok := toJSON(value, true); ok && !slices.Contains(overwrittenByConverter, key) {
			values[key] = plain
		}
	}
	text, err := json.Marshal(values)
	if err != nil {
		return nil, err
	}
	config, err := model.ParseConfig(text)
	if err != nil {
		return nil, fmt.Errorf("%s: args: %w", a.file, err)
	}
	spec, err := config.Spec()
	if err != nil {
		return nil, fmt.Errorf("%s: args: %w", a.file, err)
	}
	spec.Layers = spec.Layers[:min(len(spec.Layers), a.size("num_layers", maxLayers, maxLayers))]
	for i := range spec.Layers {
		// The config's default is no evidence of what the dropped rope_parameters said.
		if rope := &spec.Layers[i].Attention.Rope; rope.Dim > 0 {
			rope.Theta, rope.Scaling = a.number(keyTheta, a.number("rotary_base", 0)), model.RopeScaling{}
		}
	}
	a.addMTP(spec)
	return spec, a.err
}

// overwrittenByConverter are config keys to which MindSpeed gives another meaning.
var overwrittenByConverter = []string{"qk_head_dim", "router_bias"}

// toJSON converts a scalar, or a list of scalars if lists are allowed.
func toJSON(value any, lists bool) (any, bool) {
	switch v := value.(type) {
	case bool, int, string:
		return v, true
	case float64:
		return v, !math.IsNaN(v) && !math.IsInf(v, 0)
	}
	items, ok := pickle.AsSlice(value)
	return append([]any{}, items...), ok && lists && !slices.ContainsFunc(items, func(item any) bool {
		_, scalar := toJSON(item, false)
		return !scalar
	})
}

// fromPlain converts a scalar or a list, as JSON and YAML decoders give them. Maps are not kept.
func fromPlain(value any) (any, bool) {
	switch v := value.(type) {
	case bool, int, float64, string:
		return v, true
	case []any:
		list := &pickle.List{}
		for _, item := range v {
			converted, ok := fromPlain(item)
			if !ok {
				return nil, false
			}
			list.Items = append(list.Items, converted)
		}
		return list, true
	}
	return nil, false
}

// configArgs returns what the converter would keep of the model's config.
func configArgs(m *model.Model) map[string]any {
	kept := map[string]any{}
	if m.Config == nil {
		return kept
	}
	for key, value := range m.Config.All() {
		if converted, ok := fromPlain(value); ok && !slices.Contains(m.Unknown, key) {
			kept[key] = converted
		}
	}
	// The family ignores these, but in args they would mean something.
	(&args{values: kept}).switchedOn(refusedKeys, func(key, _, _ string) { delete(kept, key) })
	return kept
}

// describeMindSpeed adds MindSpeed's own flags, and the args that its converter writes.
func (p *plan) describeMindSpeed() {
	s, arch := &p.settings, p.arch
	a, m := &arch.attention, &arch.moe
	s.flag("--use-mcore-models", true)
	s.add("num_zero_experts", ifSet(m.ZeroExperts > 0, m.ZeroExperts))
	s.add("moe_tp_extend_ep", p.dialect.extendEP)
	s.add("enable_mla_scale_q_lora", a.Latent.Rescale)
	s.add("enable_mla_scale_kv_lora", a.Latent.Rescale)
	s.record("mtp_num_layers", len(arch.MTP))
	s.record("first_k_dense_replace", slices.Index(arch.sparse(), 1))
	s.record("n_shared_experts", ifSet(m.Shared > 0, max(m.Shared/m.Width, 1)))
	s.record("moe_intermediate_size", m.Width)
	s.record("num_key_value_heads", a.KVHeads) // without it the converter takes one for each head
	s.record("etp_valid_ckpts_list", ifSet(p.grid.etp == 1, validPairs(p.grid)))
	if slices.Contains(p.model.Unknown, keyScaling) {
		delete(s.values, mindSpeedScalingKey) // None would say that there is no scaling
	}

	defaults := map[string]any{
		"model_type_hf": converterModelType(arch), "load_model_type": "hf", "qkv_type": pick(a.IsLatent(), "pack_mla", "unpack"),
		"fc_type": "gate_up_down", "mlp_experts_flag": true, "mla_mm_split": false, "save_layer_by_layer": false,
		"intermediate_size": s.values["ffn_hidden_size"], "torch_dtype": torchDType(p.dtype()),
		"seq_length": 4096, "global_batch_size": 1024, "tokenizer_type": "Llama2Tokenizer",
		"add_position_embedding": true, "use_rotary_position_embeddings": true, "gradient_accumulation_fusion": false,
	}
	if arch.Layers[0].Double {
		defaults["transformerlayer_type"] = "longcat"
	}
	p.inherited = merged(defaults, p.inherited, configArgs(p.model))
	// The converter looks for a selection bias if this key is there at all.
	delete(p.inherited, "router_bias")
	if m.Router.SelectionBias {
		s.record("router_bias", true)
	}
}

func merged(layers ...map[string]any) map[string]any {
	values := map[string]any{}
	for _, layer := range layers {
		maps.Copy(values, layer)
	}
	return values
}

// validPairs lists the pairs of tensor and expert rank that have a file.
func validPairs(g grid) *pickle.List {
	pairs := &pickle.List{}
	for _, r := range g.ranks() {
		pairs.Items = append(pairs.Items, pickle.Tuple{r.tp, r.ep})
	}
	return pairs
}

// converterModelType returns the --model-type-hf under which MindSpeed's converter knows these tensors.
func converterModelType(arch *architecture) string {
	switch a := &arch.attention; {
	case arch.Layers[0].Double:
		return "longcat"
	case a.IsLatent():
		return "deepseek3"
	case arch.moe.SharedScale:
		return "qwen2-moe"
	case arch.moe.Router.Sigmoid:
		return pick(a.QKNorm == "", "glm45-air", "glm45")
	case a.QKNorm != "":
		return "qwen3-moe"
	}
	return "mixtral"
}
