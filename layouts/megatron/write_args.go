package megatron

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

const flagsFile = "megatron-flags.txt"

// describe fills in the settings. A torch_dist checkpoint loads on any grid and in either layer
// spec, so its flags name those only if the user did.
func (p *plan) describe(dialectNamed bool) {
	s, d, g := &p.settings, p.dialect, p.grid
	hasExperts := p.arch.MoE.Experts > 0
	p.known().Describe(s)
	p.describeLayerKeys(s)
	p.layout.describe(p)
	if width, ok := p.inherited["ffn_hidden_size"]; ok && p.arch.Dense == 0 {
		s.Record("ffn_hidden_size", width)
	}
	s.Record("vocab_size", args.If(!p.arch.VocabPadded, p.arch.Vocab))
	s.Flag("--vocab-size", p.arch.Vocab)
	s.Add("padded_vocab_size", p.vocabRows)
	s.Record("make_vocab_size_divisible_by", args.If(d.VocabMultiple > 0, d.VocabMultiple))
	s.Flag("--make-vocab-size-divisible-by", max(d.VocabMultiple, 1))

	add := cond.Pick(!d.Dist || g.TP*g.PP*g.EP*g.ETP > 1, s.Add, s.Record)
	add("tensor_model_parallel_size", g.TP)
	add("pipeline_model_parallel_size", g.PP)
	add = cond.Pick(hasExperts, add, s.Record)
	add("expert_model_parallel_size", g.EP)
	add("expert_tensor_parallel_size", g.ETP)
	if blocks.IsHybrid(p.arch.Spec) {
		g.DescribeByPattern(s)
	} else {
		g.Describe(s, len(p.arch.MTP), p.layout.layerList)
	}

	add = cond.Pick(!d.Dist || dialectNamed || !d.TE, s.Add, s.Record)
	add("transformer_impl", cond.Pick(d.TE, "transformer_engine", "local"))
	add("moe_grouped_gemm", hasExperts && d.Form != blocks.Sequential)
	add("moe_use_legacy_grouped_gemm", hasExperts && d.Form == blocks.LegacyGrouped && !p.layout.legacyIsLocal)
	s.Add("ckpt_format", cond.Pick(d.Dist, "torch_dist", "torch"))
	s.Flag("--exit-on-missing-checkpoint", true)
	p.describeDerived()
	p.describeTraining()
}

// known returns the architecture without the placeholders of unknown settings.
func (p *plan) known() *blocks.Architecture {
	spec, arch := *p.arch.Spec, *p.arch
	arch.Spec, arch.ChunkLayers = &spec, p.grid.ChunkLayers
	for _, key := range p.model.Unknown {
		switch key {
		case keyTheta:
			arch.Attention.Rope.Theta = 0
		case keyPositions:
			spec.MaxPositions = 0
		case keyEps:
			spec.NormEps = 0
		}
	}
	return &arch
}

// describeDerived records what Megatron works out from its flags, and renews the source's copies.
func (p *plan) describeDerived() {
	dtype := p.dtype()
	p.settings.Record("bf16", dtype == tensor.BF16)
	p.settings.Record("fp16", dtype == tensor.F16)
	p.settings.Record("params_dtype", pickle.Global{Module: "torch", Name: torchtype.Name(dtype)})
	for key, value := range map[string]any{
		"transformer_pipeline_model_parallel_size": p.grid.PP,
		"tensor_parallel_num_weight_shards":        p.grid.TP,
		"expert_tensor_parallel_num_weight_shards": p.grid.ETP,
		"use_dist_ckpt":                 p.dialect.Dist,
		"hetereogenous_dist_checkpoint": false,
		"moe_single_grouped_weight":     false,
		"moe_single_grouped_bias":       false,
		"mla_down_proj_fusion":          false,
		"mtp_standalone":                p.grid.AfterMTP > 0,
	} {
		if _, ok := p.inherited[key]; ok {
			p.settings.Record(key, value)
		}
	}
}

func (p *plan) dtype() tensor.DType { return dtypeOf(p.model) }

func dtypeOf(m *model.Model) tensor.DType {
	if embedding := m.Values[model.Param{Role: model.Embedding}.String()]; embedding != nil {
		return embedding.DType()
	}
	return tensor.BF16
}

// flagsText returns the file of flags. Nothing in it comes from the source but numbers and quoted names.
func (p *plan) flagsText() []byte {
	d, hasExperts, hybrid := p.dialect, p.arch.MoE.Experts > 0, blocks.IsHybrid(p.arch.Spec)
	comments := slices.Concat(cond.Texts(
		"The flags with which "+p.layout.framework.Name+" loads this checkpoint. Split them as a shell would:",
		"    grep -v '^#' "+flagsFile+" | xargs torchrun ... "+cond.Pick(hybrid, "pretrain_hybrid.py", "pretrain_gpt.py")+" --load THIS_DIRECTORY ...",
		"The weights are "+torchtype.Name(p.dtype())+". "+cond.Pick(p.optimizer == nil,
			"Precision, tokenizer, data and optimizer flags", "Tokenizer and data flags and --micro-batch-size")+" are yours to add.",
		cond.Text(d.Dist && p.optimizer == nil, "Any grid loads it."),
		cond.Text(d.Dist && hybrid, "For another pipeline, put a | between the stages in --hybrid-layer-pattern."),
		cond.Text(!d.Dist, "Keep the grid"+cond.Pick(hasExperts, ", --transformer-impl and --moe-grouped-gemm", " and --transformer-impl")+
			": where names do not match, the loader keeps random weights."),
		cond.Text(!d.Dist, "The loader may list missing _extra_state keys, which hold no weights. Any other missing key is a fault."),
	), p.comments, cond.Texts(
		cond.Text(p.grid.TP > 1 && hasExperts, "To train, add --sequence-parallel."),
		cond.Text(p.arch.VocabPadded, "The true vocabulary is not known: --vocab-size counts padding rows too."),
	), p.trainingComments())
	for _, warning := range p.warnings {
		comments = append(comments, "Note: "+warning+".")
	}
	var text strings.Builder
	for _, comment := range comments {
		fmt.Fprintln(&text, "#", strings.Map(func(r rune) rune { return cond.Pick(r < ' ', ' ', r) }, comment))
	}
	fmt.Fprintln(&text, strings.Join(p.settings.Flags, "\n"))
	return []byte(text.String())
}
