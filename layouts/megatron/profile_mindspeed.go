package megatron

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
)

// mindSpeed is MindSpeed-LLM, a fork for Ascend NPUs. We write what its converter writes, with the args of a run added.
var mindSpeed = &profile{
	framework: &blocks.Framework{
		Name: "MindSpeed", JoinsLatents: true, RescalesLatents: true, NeedsKVHeadPerRank: true, OnlyYarn: true,
		HasSoftmaxTopK: true, SkipsShared: true, SharedGateKey: "shared_expert_gate",
		MTPFinalNorm: "mtp.final_layernorms.%d.weight", FinalNormWithMTP: "final_layernorm.weight",
	},
	torchName: nameMindSpeed, zeroExperts: true,
	recognise: recogniseMindSpeed, configSpec: converterSpec,
	iteration: 1, origin: args.OfConfig,
	dialect: blocks.Dialect{Form: blocks.Sequential}, flags: []string{"tp-extend-ep"},
	legacyIsLocal: true, layerList: true,
	refusal: mindSpeedRefusal, etpFault: mindSpeedETPFault, describe: describeMindSpeed,
}

func recogniseMindSpeed(_ layouts.Dir, a *args.Args) (*args.Args, error) {
	if a.Knows("qkv_type") { // only the converter has it
		a.Origin = args.OfConfig
	} else if !a.Knows("moe_tp_extend_ep") {
		return nil, nil
	}
	return a, nil
}

func mindSpeedRefusal(arch *blocks.Architecture, d blocks.Dialect) string {
	const advice = "; use --to " + nameTorch
	a := &arch.Attention
	return cmp.Or(
		cond.Text(arch.MoE.Experts == 0, "it has no experts"+advice),
		cond.Text(arch.NeedsTE() != "", "it has a "+string(arch.NeedsTE())+advice),
		cond.Text(arch.MoE.Latent > 0 || arch.MoE.Activation.Kind == model.SquaredReLU, "its experts are latent or have a squared ReLU"+advice),
		cond.Text(a.Gated || arch.ZeroCentredNorms, "it has gated attention or zero-centred norms"+advice),
		cond.Text(arch.MoE.Bias || a.Sinks, "it has attention sinks or expert biases"+advice),
		cond.Text(a.IsLatent() && a.Latent.QRank == 0, "its latent attention has no query rank"+advice),
		cond.Text(d.TE && (d.Form == blocks.LegacyGrouped || len(arch.MTP) > 0),
			"MindSpeed has neither "+blocks.LegacyGrouped+" experts nor MTP layers under --impl te; use --impl local"),
	)
}

func mindSpeedETPFault(g grid.Grid, etp int) string {
	return cmp.Or(
		cond.Text(etp != 1 && etp != g.TP, "splits an expert over some tensor ranks, and MindSpeed over all or none"),
		cond.Text(etp == 1 && g.TP%g.EP != 0 && g.EP%g.TP != 0, fmt.Sprintf("in MindSpeed needs one of --tp %d and --ep %d to divide the other", g.TP, g.EP)),
	)
}

// converterSpec reads the converter's args, which are the scalars and lists of a Hugging Face config and a few more.
func converterSpec(a *args.Args) (*model.Spec, error) {
	if a.Origin != args.OfConfig || a.Knows("moe_router_topk") {
		return nil, nil
	}
	config, err := a.Config()
	if err != nil {
		return nil, fmt.Errorf("%s: args: %w", a.File, err)
	}
	spec, err := config.Spec()
	if err != nil {
		return nil, fmt.Errorf("%s: args: %w", a.File, err)
	}
	spec.Layers = spec.Layers[:min(len(spec.Layers), a.Size("num_layers", args.MaxLayers, args.MaxLayers))]
	for i := range spec.Layers {
		// The config's default is no evidence of what the dropped rope_parameters said.
		if rope := &spec.Layers[i].Attention.Rope; rope.Dim > 0 {
			rope.Theta, rope.Scaling = a.Number(keyTheta, a.Number("rotary_base", 0)), model.RopeScaling{}
		}
	}
	(&blocks.Reader{Args: a}).SetMTP(spec, a.Size("mtp_num_layers", 0, args.MaxLayers))
	return spec, a.Err
}

// configArgs returns what the converter would keep of the model's config.
func configArgs(m *model.Model) map[string]any {
	kept := map[string]any{}
	if m.Config == nil {
		return kept
	}
	for key, value := range m.Config.All() {
		if converted, ok := args.FromPlain(value); ok && !slices.Contains(m.Unknown, key) {
			kept[key] = converted
		}
	}
	// The family ignores these, but in args they would mean something.
	(&args.Args{Values: kept}).DeleteRefused()
	return kept
}

// describeMindSpeed adds MindSpeed's own flags, and the args that its converter writes.
func describeMindSpeed(p *plan) {
	p.comment("Add --finetune, since there is no optimizer state, and the --spec of the model's own MindSpeed script.")
	s, arch := &p.settings, p.arch
	a, m := &arch.Attention, &arch.MoE
	s.Flag("--use-mcore-models", true)
	s.Add("num_zero_experts", args.If(m.ZeroExperts > 0, m.ZeroExperts))
	s.Add("moe_tp_extend_ep", p.dialect.ExtendEP)
	s.Add("enable_mla_scale_q_lora", a.Latent.Rescale)
	s.Add("enable_mla_scale_kv_lora", a.Latent.Rescale)
	s.Record("mtp_num_layers", len(arch.MTP))
	s.Record("first_k_dense_replace", slices.Index(arch.Sparse(), 1))
	s.Record("n_shared_experts", args.If(m.Shared > 0, max(m.Shared/m.Width, 1)))
	s.Record("moe_intermediate_size", m.Width)
	s.Record("num_key_value_heads", a.KVHeads) // without it the converter takes one for each head
	s.Record("etp_valid_ckpts_list", args.If(p.grid.ETP == 1, validPairs(p.grid)))
	if slices.Contains(p.model.Unknown, keyScaling) {
		delete(s.Values, blocks.ScalingTypeKey) // None would say that there is no scaling
	}

	defaults := map[string]any{
		"model_type_hf": converterModelType(arch), "load_model_type": "hf", "qkv_type": cond.Pick(a.IsLatent(), "pack_mla", "unpack"),
		"fc_type": "gate_up_down", "mlp_experts_flag": true, "mla_mm_split": false, "save_layer_by_layer": false,
		"intermediate_size": s.Values["ffn_hidden_size"], "torch_dtype": torchtype.Name(p.dtype()),
		"seq_length": 4096, "global_batch_size": 1024, "tokenizer_type": "Llama2Tokenizer",
		"add_position_embedding": true, "use_rotary_position_embeddings": true, "gradient_accumulation_fusion": false,
	}
	if arch.Layers[0].Double {
		defaults["transformerlayer_type"] = "longcat"
	}
	p.inherited = args.Merged(defaults, p.inherited, configArgs(p.model))
	// The converter looks for a selection bias if this key is there at all.
	delete(p.inherited, "router_bias")
	if m.Router.SelectionBias {
		s.Record("router_bias", true)
	}
}

// validPairs lists the pairs of tensor and expert rank that have a file.
func validPairs(g grid.Grid) *pickle.List {
	pairs := &pickle.List{}
	for _, r := range g.Ranks() {
		pairs.Items = append(pairs.Items, pickle.Tuple{r.TP, r.EP})
	}
	return pairs
}

// converterModelType returns the --model-type-hf under which MindSpeed's converter knows these tensors.
func converterModelType(arch *blocks.Architecture) string {
	switch a := &arch.Attention; {
	case arch.Layers[0].Double:
		return "longcat"
	case a.IsLatent():
		return "deepseek3"
	case arch.MoE.SharedScale:
		return "qwen2-moe"
	case arch.MoE.Router.Sigmoid:
		return cond.Pick(a.QKNorm == "", "glm45-air", "glm45")
	case a.QKNorm != "":
		return "qwen3-moe"
	}
	return "mixtral"
}
