package rankview

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

func init() { views[model.CompressedAttentionBlock] = compressedAttention }

// compressedAttention lies on one tensor rank.
func compressedAttention(l *layer, b model.Block) {
	m := l.group[0].child("self_attention")
	core := m.child("core_attention")
	indexer := core.child("indexer")
	share := verify.Share{
		model.AttentionNorm: l.group[0].get("input_layernorm.weight"), model.AttentionSinks: core.get("attn_sink"),
		model.QueryDown: m.get("linear_q_down_proj.weight"), model.QueryLatentNorm: m.get("q_layernorm.weight"), model.Query: m.get("linear_q_up_proj.weight"),
		model.KVDown: m.get("linear_kv_proj.weight"), model.KVLatentNorm: m.get("kv_layernorm.weight"),
		model.GroupOutput: m.get("linear_o_group_proj"), model.Output: m.get("linear_proj.weight"),
		model.IndexerQuery: indexer.get("linear_wq_b.weight"), model.IndexerHeadWeights: indexer.get("linear_weights_proj.weight"),
	}
	addCompressor(share, model.KeyCompressor(), core.child("compressor"))
	addCompressor(share, model.IndexerCompressor(), indexer.child("compressor"))
	addHyperConnection(share, b, l.group[0].child("self_attention_hyper_connection"))
	l.give(b, share)
}

func addCompressor(share verify.Share, roles model.Compressor, m module) {
	share[roles.Value], share[roles.Gate] = m.get("linear_wkv.weight"), m.get("linear_wgate.weight")
	share[roles.Bias], share[roles.Norm] = m.get("ape"), m.get("norm.weight")
}
