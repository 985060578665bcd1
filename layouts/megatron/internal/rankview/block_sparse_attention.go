package rankview

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

func init() { views[model.SparseAttentionBlock] = sparseAttention }

func sparseAttention(l *layer, b model.Block) {
	l.attention(b, latentAttention)
	for r, a := range l.out.Sublayers[0].Attention {
		indexer := l.group[r].child("self_attention.core_attention.indexer")
		l.give(b, verify.Share{
			model.AttentionNorm: a.Norm, model.Output: a.Output, model.Sinks: a.Sinks,
			model.QueryDown: a.QueryDown, model.QueryLatentNorm: a.QueryLatentNorm, model.Query: a.Query,
			model.KVDown: a.KVDown, model.KVLatentNorm: a.KVLatentNorm, model.KVUp: a.KVUp,

			model.IndexerQuery: indexer.get("linear_wq_b.weight"), model.IndexerHeadWeights: indexer.get("linear_weights_proj.weight"),
			model.IndexerKey:     indexer.get("linear_wk.weight"),
			model.IndexerKeyNorm: indexer.get("k_norm.weight"), model.IndexerKeyNormBias: indexer.get("k_norm.bias"),
		})
	}
}
