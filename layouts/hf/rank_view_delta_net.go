package hf

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

// ungroup takes Qwen3-Next's two input projections apart. Their outputs are viewed as key heads, and each of those is split.
func ungroup(d model.DeltaNet, w verify.Share) {
	split := func(fused verify.Weight, sizes ...int) (parts []verify.Weight) {
		start := 0
		for _, size := range sizes {
			heads := make([]verify.Weight, d.KeyHeads)
			for h := range heads {
				heads[h] = fused.Chunk(0, h, d.KeyHeads).Narrow(0, start, size)
			}
			parts, start = append(parts, verify.Join(0, heads...)), start+size
		}
		return parts
	}
	perKey := d.ValueHeads / d.KeyHeads
	qkvz, ba := split(w[model.DeltaQKV], d.KeyDim, d.KeyDim, perKey*d.ValueDim, perKey*d.ValueDim), split(w[model.DeltaBeta], perKey, perKey)
	w[model.DeltaQKV], w[model.DeltaGate] = verify.Join(0, qkvz[:3]...), qkvz[3]
	w[model.DeltaBeta], w[model.DeltaAlpha] = ba[0], ba[1]
}
