package rankview

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

func init() {
	views[model.AttentionBlock] = func(l *layer, b model.Block) { l.attention(b, groupedAttention) }
}

// attention adds each rank's share of a self_attention module. heads reads its queries, keys and values.
func (l *layer) attention(b model.Block, heads func(spec *model.Attention, group []module, r int) verify.Attention) {
	suffix, out := l.suffix(b), &l.out.Sublayers[b.Sublayer]
	group := make([]module, len(l.group))
	for r, m := range l.group {
		group[r] = m.child("self_attention" + suffix)
	}
	for r, m := range l.group {
		a := heads(&l.spec.Attention, group, r)
		a.Norm = m.get("input_layernorm"+suffix+".weight", "self_attention"+suffix+".linear_qkv.layer_norm_weight")
		a.Output, a.Sinks = group[r].get("linear_proj.weight"), group[r].get("core_attention.softmax_offset")
		if r == 0 {
			a.OutputBias = group[r].get("linear_proj.bias")
		}
		out.Attention = append(out.Attention, a)
	}
}

func groupedAttention(spec *model.Attention, group []module, r int) verify.Attention {
	a := verify.Attention{QueryNorm: group[r].get("q_layernorm.weight"), KeyNorm: group[r].get("k_layernorm.weight")}
	a.Query, a.Key, a.Value = splitQKV(spec, group, r, "linear_qkv.weight")
	a.QueryBias, a.KeyBias, a.ValueBias = splitQKV(spec, group, r, "linear_qkv.bias")
	if spec.QKNorm == model.QKNormAllHeads {
		keyParts := min(len(group), spec.KVHeads)
		if shape := a.QueryNorm.Shape(); len(shape) == 1 && shape[0] == spec.Heads*spec.HeadDim { // else each rank stores its own heads'
			a.QueryNorm, a.KeyNorm = a.QueryNorm.Chunk(0, r, len(group)), a.KeyNorm.Chunk(0, r*keyParts/len(group), keyParts)
		}
	}
	return a
}

// splitQKV views a rank's output as query groups, each of queries, one key and one value. Ranks that
// share a group gather it first, and then take their part of its queries.
func splitQKV(spec *model.Attention, group []module, r int, name string) (query, key, value verify.Weight) {
	mixed, groups, sharing := group[r].get(name), spec.KVHeads/len(group), 1
	if len(group) > spec.KVHeads {
		groups, sharing = 1, len(group)/spec.KVHeads
		mixed = gathered(group, name).Chunk(0, r/sharing, spec.KVHeads)
	}
	var queries, keys, values []verify.Weight
	width := spec.Heads / spec.KVHeads * spec.HeadDim
	for g := range groups {
		rows := mixed.Chunk(0, g, groups)
		own := rows.Narrow(0, 0, width).Chunk(0, r%sharing, sharing)
		if spec.Gated { // the gates follow the group's queries
			rows = rows.Narrow(0, width, rows.Len(0)-width)
			own = besideGates(own, rows.Narrow(0, 0, width).Chunk(0, r%sharing, sharing), spec.HeadDim)
		}
		queries = append(queries, own)
		keys = append(keys, rows.Narrow(0, width, spec.HeadDim))
		values = append(values, rows.Narrow(0, width+spec.HeadDim, spec.ValueDim()))
	}
	return verify.Join(0, queries...), verify.Join(0, keys...), verify.Join(0, values...)
}

// besideGates puts each head's gate after its query, as verify takes them.
func besideGates(queries, gates verify.Weight, headDim int) verify.Weight {
	if queries.Err() != nil {
		return queries
	}
	var heads []verify.Weight
	for row := 0; row < queries.Len(0); row += headDim {
		heads = append(heads, queries.Narrow(0, row, headDim), gates.Narrow(0, row, headDim))
	}
	return verify.Join(0, heads...)
}
