package blocks

import (
	"fmt"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/model"
)

// Megatron allows a selection bias only with sigmoid scores. So Megatron-Bridge runs ERNIE 4.5, whose router is
// a softmax with such a bias, with those. It also fixes the RoPE base.

const ernieBase = 500_000

// IsErnie reports whether the model is built as ERNIE 4.5, in a framework that lacks its router.
func (arch *Architecture) IsErnie() bool {
	r := &arch.MoE.Router
	return Scoring(r) == "softmax" && r.SelectionBias && r.Renormalise && r.TopK > 1 && r.Groups == 0 && !arch.Framework.HasSoftmaxTopK &&
		arch.first[model.AttentionBlock] != nil && arch.Attention.Rope.Interleaved
}

// completeErnie undoes both changes, if the config is ERNIE's.
func (a *Reader) completeErnie(layer *model.Layer, config *Architecture) {
	if !config.IsErnie() {
		return
	}
	if r := &layer.MoE.Router; r.SelectionBias {
		r.Sigmoid = false
	}
	if rope, base := &layer.Attention.Rope, config.Attention.Rope.Theta; a.Origin == args.OfModel && rope.Theta == ernieBase && base != ernieBase {
		a.Warnf("Megatron-Bridge ran this model with a RoPE base of %d, as it does every ERNIE; keeping the config's rope_theta of %v", ernieBase, base)
		rope.Theta = base
	}
}

func (arch *Architecture) ernieGap() gap {
	text := arch.Framework.Name + " has no softmax router with a selection bias, so it scores with a sigmoid, as Megatron-Bridge does, and routes differently"
	if arch.Attention.Rope.Theta != ernieBase {
		text += fmt.Sprintf("; Bridge also sets the RoPE base to %d", ernieBase)
	}
	return gap{"Router.Sigmoid", arch.IsErnie(), text}
}
