package megatron

import (
	"cmp"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
)

var megatronLM = &profile{
	framework: &blocks.Framework{
		Name: "Megatron", SharedGateKey: "moe_shared_expert_gate",
		MTPFinalNorm: "mtp.layers.%d.final_layernorm.weight", FinalNormWithMTP: disk.FinalNormName,
	},
	torchName: nameTorch, distName: nameDist,
	recognise: func(_ layouts.Dir, a *args.Args) (*args.Args, error) { return a, nil },
	dialect:   blocks.Dialect{TE: true, Form: blocks.TEGrouped, VocabMultiple: defaultVocabMultiple},
	newerMTP:  true,
	refusal:   megatronRefusal,
	describe:  describeMegatron,
}

func megatronRefusal(arch *blocks.Architecture, _ blocks.Dialect) string {
	const advice = "; use --to " + nameMindSpeed
	return cmp.Or(
		cond.Text(arch.MoE.ZeroExperts > 0, "it has zero experts"+advice),
		cond.Text(arch.Layers[0].Double, "its blocks have two sublayers"+advice),
		cond.Text(arch.MoE.Router.SelectionBias && blocks.Scoring(&arch.MoE.Router) == "softmax" && !arch.IsErnie(), "its softmax router has a selection bias"+advice),
	)
}

// describeMegatron says what differs between releases.
func describeMegatron(p *plan) {
	d, a := p.dialect, &p.arch.Attention
	p.settings.Flag("--sequence-parallel", a.IsSparse() && p.grid.TP > 1)
	p.comment(
		cond.Text(a.IsSparse(), "Sparse attention needs release 0.20 or later, and --sequence-parallel on more than one tensor rank."),
		cond.Text(a.IsCompressed(), "--dsa-kernel-backend cudnn is faster than none, where cuDNN's frontend is installed."),
		cond.Text(a.IsSparse() || a.IsCompressed(), "The indexers learn only from their own loss, which --dsa-indexer-loss-coeff sets."),
		"For release 0.13 leave out --padded-vocab-size: it pads the tokenizer's size, which must then give the same number.",
		cond.Text(a.IsLatent(), "That release has no --rope-type either, and takes YaRN's original length from --max-position-embeddings."),
		cond.Text(p.settings.Values["rotary_seq_len_interpolation_factor"] != nil, "Before release 0.19 pretrain_gpt.py ignores --rotary-seq-len-interpolation-factor."),
		cond.Text(len(p.arch.MTP) > 0 && !d.Dist,
			"The MTP layer is named "+d.MTPModule+"; releases from 0.17 on want "+blocks.MTPModelLayer+", and earlier ones "+blocks.MTPTransformerLayer+"."),
	)
	p.warn(
		cond.Text(a.IsCompressed(), "no release of Megatron up to 0.20 has compressed attention; it needs the dev branch (tried at commit d48bd6be0a)"),
		cond.Text(!d.Dist && p.arch.MoE.Experts > 0 && d.Form == blocks.LegacyGrouped,
			"Megatron dropped "+blocks.LegacyGrouped+" experts by release 0.17; newer ones need --experts "+blocks.TEGrouped),
		cond.Text(!d.TE && a.IsLatent(), "Megatron cannot build latent attention in the local spec; it needs --impl te"),
		cond.Text(a.IsLatent() && a.Latent.QRank == 0, "with no query rank Megatron 0.20 adds a norm, linear_q_proj.layer_norm_weight, "+
			"that the model lacks; use a release that does not, such as 0.13"),
	)
}
