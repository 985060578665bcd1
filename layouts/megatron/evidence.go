package megatron

import (
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// This file lets the stored tensors correct what args or a config claim about them.

// followTensors settles the MTP layers and the head. The chunks are in the order of the model.
func (r *reading) followTensors(stored stateDicts) {
	spec, mtp := r.spec, 0
	for _, state := range stored {
		mtp += state.countNumbered("mtp.layers.")
	}
	if mtp != len(spec.MTP) && mtp <= maxLayers {
		r.warnf("%s %d multi-token-prediction (MTP) layers, but the mtp.* tensors are those of %d, which win", r.claimant(), len(spec.MTP), mtp)
		spec.MTP = slices.Repeat(spec.Layers[len(spec.Layers)-1:], mtp)
	}

	// Megatron stores a tied head only in a pipeline stage that lacks the embedding.
	embedding, head := stored[0][embeddingName], stored[len(stored)-1][headName]
	switch {
	case spec.Tied && len(stored) == 1 && head != nil && !sameChecksums(embedding, head):
		r.warnf("%s tied embeddings, but %s is stored, and is kept as the head", r.claimant(), headName)
		spec.Tied = false
	case !spec.Tied && len(stored) == 1 && head == nil && r.fromConfig:
		r.warnf("%s a head of its own, but no %s is stored, so the embedding is the head", r.claimant(), headName)
		spec.Tied = true
	}
}

func (r *reading) claimant() string {
	return pick(r.fromConfig, "the config announces", "the checkpoint's settings announce")
}

func sameChecksums(a, b *shard.Stored) bool {
	return slices.EqualFunc(a.Chunks(), b.Chunks(), func(a, b shard.Chunk) bool {
		return a.View.Shape.Equal(b.View.Shape) && shard.Replica{Original: a.View, Copy: b.View}.ChecksumsAgree()
	})
}

// toStoredDepth cuts a config's architecture down to the layers that are stored.
func (r *reading) toStoredDepth(hint *model.Spec, stored stateDicts) *model.Spec {
	depth := 0
	for _, state := range stored {
		if stacked := state["decoder.layers.self_attention.linear_proj.weight"]; stacked != nil && len(stacked.Shape()) > 0 {
			depth += stacked.Shape()[0]
		} else {
			depth += state.countLayers()
		}
	}
	if depth == 0 || depth >= len(hint.Layers) {
		return hint
	}
	r.warnf("the config announces %d layers, but %d are stored; they are taken as its first", len(hint.Layers), depth)
	hint = hint.Clone()
	hint.Layers = hint.Layers[:depth]
	return hint
}
