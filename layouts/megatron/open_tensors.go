package megatron

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// This file lets the stored tensors correct what args or a config claim about them.

// followTensors settles the MTP layers and the head. The chunks are in the order of the model.
func (r *reading) followTensors(stored disk.States) {
	spec, mtp := r.spec, 0
	for _, state := range stored {
		mtp += state.CountNumbered("mtp.layers.")
	}
	if mtp != len(spec.MTP) && mtp <= args.MaxLayers {
		r.Warnf("%s %d multi-token-prediction (MTP) layers, but the mtp.* tensors are those of %d, which win", r.claimant(), len(spec.MTP), mtp)
		r.SetMTP(spec, mtp)
	}

	// Megatron stores a tied head only in a pipeline stage that lacks the embedding.
	embedding, head := stored[0][disk.EmbeddingName], stored[len(stored)-1][disk.HeadName]
	switch {
	case spec.Tied && len(stored) == 1 && head != nil && !sameChecksums(embedding, head):
		r.Warnf("%s tied embeddings, but %s is stored, and is kept as the head", r.claimant(), disk.HeadName)
		spec.Tied = false
	case !spec.Tied && len(stored) == 1 && head == nil && r.fromConfig:
		r.Warnf("%s a head of its own, but no %s is stored, so the embedding is the head", r.claimant(), disk.HeadName)
		spec.Tied = true
	}
}

func (r *reading) claimant() string {
	return cond.Pick(r.fromConfig, "the config announces", "the checkpoint's settings announce")
}

func sameChecksums(a, b *shard.Stored) bool {
	return slices.EqualFunc(a.Chunks(), b.Chunks(), func(a, b shard.Chunk) bool {
		return a.View.Shape.Equal(b.View.Shape) && shard.Replica{Original: a.View, Copy: b.View}.ChecksumsAgree()
	})
}

// refuseSplitHeadNorms asks for a config where MiniMax's norm over all heads would be taken for copies of a norm of one.
func (r *reading) refuseSplitHeadNorms(saved *disk.Saved) {
	const name = "decoder.layers.0.self_attention.q_layernorm.weight"
	arch, ranks := r.arch(), saved.Stages[0]
	if a := arch.Attention; a.QKNorm != model.QKNormPerHead || a.Heads != saved.TP || !arch.MoE.Router.Sigmoid || arch.MoE.Shared > 0 {
		return
	}
	first := ranks[0].Chunks[0][name]
	if first != nil && slices.ContainsFunc(ranks, func(rank *disk.Rank) bool {
		own := rank.Chunks[0][name]
		return own != nil && !sameChecksums(first, own)
	}) {
		r.Failf("each tensor rank has one head and another %s: either the norm spans all heads, as in MiniMax-M2, or its copies disagree; "+
			"give the model's Hugging Face config with --config", name)
	}
}

// toStoredDepth cuts a config's architecture down to the layers that are stored.
func (r *reading) toStoredDepth(config *model.Spec, stored disk.States) *model.Spec {
	depth := 0
	for _, state := range stored {
		if stacked := state["decoder.layers.self_attention.linear_proj.weight"]; stacked != nil && len(stacked.Shape()) > 0 {
			depth += stacked.Shape()[0]
		} else {
			depth += state.CountLayers()
		}
	}
	if depth == 0 || depth >= len(config.Layers) {
		return config
	}
	r.Warnf("the config announces %d layers, but %d are stored; they are taken as its first", len(config.Layers), depth)
	config = config.Clone()
	config.Layers = config.Layers[:depth]
	return config
}

// refuseValueHead names a model whose head has one row.
func refuseValueHead(saved *disk.Saved) error {
	chunks := saved.Chunks()
	if head := chunks[len(chunks)-1][disk.HeadName]; head != nil && len(head.Shape()) == 2 && head.Shape()[0] == 1 {
		if rows, err := saved.VocabRows(); err == nil && rows > saved.TP {
			return fmt.Errorf("%s: %s has one row: it is the value head of a critic or reward model, which is no language model; name the actor's checkpoint",
				saved.Stages[len(saved.Stages)-1][0].File, disk.HeadName)
		}
	}
	return nil
}
