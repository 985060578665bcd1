package blocks

import (
	"errors"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
)

func init() {
	register(model.SparseAttentionBlock, &kind{
		keys: `dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk dsa_indexer_topk_freq dsa_indexer_skip_topk_offset
			dsa_indexer_rope_interleaved dsa_indexer_k_norm_epsilon dsa_indexer_scoring_relu`,
		variants: []string{sparseVariant}, needsTE: true,
		read: readSparse, complete: completeLatent,
		readMTP:  func(_ *Reader, layer *model.Layer, _ int) { layer.Attention.Indexer.Shared = false },
		describe: describeSparse, alike: sparseAlike, check: checkSparse, gaps: latentGaps, splits: latentSplits,
		startsNoStage: func(l *model.Layer) string {
			return cond.Text(l.Attention.Indexer.Shared, "shares the indexer of the layer before it")
		},
		place: placeLatent, rounded: []model.Role{model.IndexerKeyNorm, model.IndexerKeyNormBias},
	})
}

const (
	sparseVariant = "dsa"
	// indexerNormEps is what transformers gives the norm of the indexer's keys. No config has a key for it.
	indexerNormEps = 1e-6
)

// indexer places that of sparse attention. Every rank has all of it.
func (p *placer) indexer(attention string) {
	module := attention + "core_attention.indexer."
	p.replicate(module+"linear_wq_b.weight", model.IndexerQuery)
	p.replicate(module+"linear_wk.weight", model.IndexerKey)
	p.replicate(module+"k_norm.weight", model.IndexerKeyNorm)
	p.replicate(module+"k_norm.bias", model.IndexerKeyNormBias)
	p.replicate(module+"linear_weights_proj.weight", model.IndexerHeadWeights)
}

func (a *Reader) indexer() model.Indexer {
	if a.Has("dsa_indexer_scoring_relu") && !a.On("dsa_indexer_scoring_relu") {
		a.Reject("dsa_indexer_scoring_relu", "True; moeckpt cannot convert another kind of indexer")
	}
	return model.Indexer{
		Heads: a.Need("dsa_indexer_n_heads", args.MaxHeads), HeadDim: a.Need("dsa_indexer_head_dim", args.MaxSize), TopK: a.Need("dsa_indexer_topk", args.MaxSize),
	}
}

func readSparse(a *Reader, spec *model.Spec) {
	if !a.hasVariantOf(model.SparseAttentionBlock) {
		return
	}
	if !a.On("multi_latent_attention") {
		a.Reject("multi_latent_attention", "True, as sparse attention needs")
	}
	readLatent(a, spec)
	indexer := a.indexer()
	indexer.NormEps, indexer.Interleaved = indexerNormEps, a.On("dsa_indexer_rope_interleaved")
	if eps := a.Number("dsa_indexer_k_norm_epsilon", spec.NormEps); eps != indexerNormEps {
		a.Warnf("the run gave the indexer's key norm an epsilon of %v, and the model has %v", eps, indexerNormEps)
	}
	period := model.IndexerPeriod{Every: a.Size("dsa_indexer_topk_freq", 1, args.MaxSize), Offset: a.Size("dsa_indexer_skip_topk_offset", 1, args.MaxSize)}
	for i := range spec.Layers {
		indexer.Shared = period.Shares(i)
		spec.Layers[i].Attention.Indexer = indexer
	}
}

func describeIndexer(s *args.Settings, x model.Indexer) {
	s.Add("dsa_indexer_n_heads", x.Heads)
	s.Add("dsa_indexer_head_dim", x.HeadDim)
	s.Add("dsa_indexer_topk", x.TopK)
}

func describeSparse(arch *Architecture, s *args.Settings) {
	x, period := arch.Attention.Indexer, arch.IndexerPeriod()
	describeLatent(arch, s)
	s.Add(variantKey, sparseVariant)
	describeIndexer(s, x)
	s.Add("dsa_indexer_k_norm_epsilon", x.NormEps)
	s.Add("dsa_indexer_rope_interleaved", x.Interleaved)
	s.AddUnless("dsa_indexer_topk_freq", period.Every, 1)
	s.AddUnless("dsa_indexer_skip_topk_offset", period.Offset, 0)
	// The Hadamard rotation cancels in the scores. DeepSeek trains with it, and GLM, whose indexer is interleaved, without.
	s.Flag("--no-dsa-indexer-rotate-activation", x.Interleaved)
	s.Flag("--no-rope-fusion", !slices.Contains(s.Flags, "--no-rope-fusion"))
}

func sparseAlike(arch *Architecture, layer *model.Layer) bool {
	own := *layer
	own.Attention.Indexer.Shared = false
	return attentionAlike(arch, &own)
}

func (arch *Architecture) sharesIndexers() bool { return arch.IndexerPeriod().Every > 1 }

func checkSparse(arch *Architecture) error {
	period := arch.IndexerPeriod()
	for i := range arch.Layers {
		if arch.Layers[i].Attention.Indexer.Shared != period.Shares(i) {
			return fmt.Errorf("the layers that share an indexer must come at a fixed period, and layer %d breaks it", i)
		}
	}
	for n := range arch.MTP { // which Megatron counts from the start again
		if period.Shares(n) {
			return fmt.Errorf("MTP layer %d has an indexer, and Megatron would build it without", n)
		}
	}
	if arch.sharesIndexers() && arch.MoE.Experts == 0 {
		return errors.New("it shares indexers but has no experts, and only --moe-layer-freq makes Megatron keep unlike layers apart")
	}
	return checkLatent(arch)
}
