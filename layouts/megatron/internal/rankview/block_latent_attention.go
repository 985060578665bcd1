package rankview

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

func init() {
	views[model.LatentAttentionBlock] = func(l *layer, b model.Block) { l.attention(b, latentAttention) }
}

func latentAttention(spec *model.Attention, group []module, r int) verify.Attention {
	m := group[r]
	a := verify.Attention{
		Query: m.get("linear_q_up_proj.weight", "linear_q_proj.weight"), KVUp: m.get("linear_kv_up_proj.weight"),
		QueryLatentNorm: m.get("linear_q_up_proj.layer_norm_weight", "q_layernorm.weight"),
		KVLatentNorm:    m.get("linear_kv_up_proj.layer_norm_weight", "kv_layernorm.weight"),
	}
	queryRows, kvRows := spec.Latent.QRank, spec.Latent.KVRank+spec.Rope.Dim
	if both := m.get("linear_qkv.weight"); !both.Absent() {
		a.QueryDown, a.KVDown = both.Narrow(0, 0, queryRows), both.Narrow(0, queryRows, kvRows)
		return a
	}
	// Megatron gathers a latent that comes out too short.
	latent := func(name string, rows int) verify.Weight {
		if own := m.get(name); own.Len(0) == rows {
			return own
		}
		return gathered(group, name)
	}
	a.QueryDown, a.KVDown = latent("linear_q_down_proj.weight", queryRows), latent("linear_kv_down_proj.weight", kvRows)
	return a
}
