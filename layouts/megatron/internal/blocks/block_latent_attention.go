package blocks

import (
	"fmt"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

func init() {
	register(model.LatentAttentionBlock, &kind{
		keys: `multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
			enable_mla_scale_q_lora enable_mla_scale_kv_lora mla_down_proj_fusion`,
		read: readLatent, usual: true, complete: completeLatent,
		describe: describeLatent, alike: attentionAlike, check: checkLatent, gaps: latentGaps, splits: latentSplits,
		place: placeLatent,
	})
}

// latentNormEps is what transformers gives the latent norms, whatever the config says.
const latentNormEps = 1e-6

func placeLatent(p *placer, b model.Block) {
	a, module, joined := &p.settings().Attention, "self_attention"+p.suffix(b)+".", p.Framework.JoinsLatents
	p.norm(b.Norm, "input_layernorm"+p.suffix(b), module+"linear_qkv", p.TE && joined && p.suffix(b) == "")
	p.indexer(module)
	p.attentionOutput(module)
	if joined {
		p.add(module+"linear_qkv.weight", shard.Concat(0, p.param(model.QueryDown), p.param(model.KVDown)))
	} else {
		p.downProjection(module+"linear_q_down_proj.weight", model.QueryDown)
	}
	query, fuse := cond.Pick(a.Latent.QRank > 0, "linear_q_up_proj", "linear_q_proj"), p.TE && !joined && !a.IsSparse()
	p.add(module+query+".weight", p.Dense.rows(p.param(model.Query)))
	if !joined {
		p.downProjection(module+"linear_kv_down_proj.weight", model.KVDown)
	}
	p.add(module+"linear_kv_up_proj.weight", p.Dense.rows(p.param(model.KVUp)))
	p.norm(model.QueryLatentNorm, module+"q_layernorm", module+query, fuse)
	p.norm(model.KVLatentNorm, module+"kv_layernorm", module+"linear_kv_up_proj", fuse)
}

// downProjection is whole on every rank under TE, and split in the local spec and in release 0.13.
func (p *placer) downProjection(name string, role model.Role) {
	if !p.has(role) {
		return
	}
	e, split := p.param(role), !p.TE
	if p.found(name) {
		split = !p.Stored[p.prefix+name].Shape().Equal(e.Shape())
	}
	if split {
		e = p.Dense.rows(e)
	}
	p.add(name, e)
}

func latentSplits(arch *Architecture, d Dialect, _ int) []split {
	a := &arch.Attention
	splits := []split{{a.Heads, "attention heads"}}
	if d.TE || arch.Framework.JoinsLatents {
		return splits
	}
	return append(splits, split{a.Latent.QRank, "rows of linear_q_down_proj"}, split{a.Latent.KVRank + a.Rope.Dim, "rows of linear_kv_down_proj"})
}

func readLatent(a *Reader, spec *model.Spec) {
	if !a.On("multi_latent_attention") || a.hasVariantOf(model.CompressedAttentionBlock) {
		return
	}
	at := a.heads()
	at.Rope = a.rope(a.Need("qk_pos_emb_head_dim", args.MaxSize))
	at.HeadDim = a.Need("qk_head_dim", args.MaxSize) + at.Rope.Dim
	at.Latent = model.Latent{
		QRank: a.Size("q_lora_rank", 0, args.MaxSize), KVRank: a.Need("kv_lora_rank", args.MaxSize),
		ValueDim: a.Need("v_head_dim", args.MaxSize), NormEps: latentNormEps, Rescale: a.On("enable_mla_scale_q_lora"),
	}
	if a.On("enable_mla_scale_kv_lora") != at.Latent.Rescale {
		a.Reject("enable_mla_scale_kv_lora", "the same as enable_mla_scale_q_lora")
	}
	a.giveAttention(spec, at)
}

func completeLatent(r *Reader, layer *model.Layer, i int, config *Architecture) {
	if a, hint := &layer.Attention, similarAttention(config.Spec, i, &layer.Attention); hint.IsLatent() {
		a.Latent.NormEps, a.Rope.Interleaved = hint.Latent.NormEps, hint.Rope.Interleaved
		a.Latent.Rescale = a.Latent.Rescale || !r.Framework.RescalesLatents && hint.Latent.Rescale
	}
	completeAttention(r, layer, i, config)
}

func describeLatent(arch *Architecture, s *args.Settings) {
	arch.describeHeads(s, func(a *model.Attention) {
		s.Add("q_lora_rank", args.If(a.Latent.QRank > 0, a.Latent.QRank))
		s.Add("kv_lora_rank", a.Latent.KVRank)
		s.Add("qk_head_dim", a.HeadDim-a.Rope.Dim)
		s.Add("qk_pos_emb_head_dim", a.Rope.Dim)
		s.Add("v_head_dim", a.Latent.ValueDim)
	})
}

func checkLatent(arch *Architecture) error {
	if arch.Attention.QKVBias {
		return errSomeBiases
	}
	return checkAttention(arch)
}

func latentGaps(arch *Architecture) []gap {
	a, who := &arch.Attention, arch.Framework.Name
	return append([]gap{
		{"Rope.Interleaved", !a.Rope.Interleaved, who + "'s latent attention rotates adjacent channels together, and the model's rotates halves"},
		{"Latent.Rescale", a.Latent.Rescale && !arch.Framework.RescalesLatents, who + " does not rescale the latents of its attention, and the model does"},
		{"Latent.NormEps", a.Latent.NormEps != arch.NormEps,
			fmt.Sprintf("%s gives the latent norms an epsilon of %v, and the model %v", who, arch.NormEps, a.Latent.NormEps)},
	}, attentionGaps(arch)...)
}
