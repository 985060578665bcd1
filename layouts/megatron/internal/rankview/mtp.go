package rankview

import (
	"fmt"
	"strings"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

// mtpHolders returns the model chunks that hold MTP layer i, and the layer's prefix in them.
func (c *Checkpoint) mtpHolders(i int) (ranks []module, prefix string) {
	prefix = fmt.Sprintf("mtp.layers.%d.", i-len(c.Spec.Layers))
	for v := range c.Stages[0][0].Chunks {
		for stage := range c.Stages {
			if ranks := c.models(stage, v); ranks[0].state.HasPrefix(prefix) {
				return ranks, prefix
			}
		}
	}
	return nil, prefix
}

// mtpBlocks returns the transformer layer inside MTP layer i, under either of its names.
func (c *Checkpoint) mtpBlocks(i int) []module {
	ranks, prefix := c.mtpHolders(i)
	for r := range ranks {
		if ranks[r].prefix = prefix + "mtp_model_layer."; !ranks[r].state.HasPrefix(ranks[r].prefix) {
			ranks[r].prefix = prefix + "transformer_layer."
		}
	}
	return ranks
}

// ownLayers returns the modules that hold block n of a layer. A hybrid model's MTP layer is a stack, with a layer for each block.
func ownLayers(ranks []module, n int) []module {
	if !strings.HasSuffix(ranks[0].prefix, "mtp_model_layer.") || !ranks[0].state.HasPrefix(ranks[0].prefix+"layers.") {
		return ranks
	}
	layers := make([]module, len(ranks))
	for r, m := range ranks {
		layers[r] = m.child(fmt.Sprint("layers.", n))
	}
	return layers
}

// MTP implements verify.MTPRanks.
func (c *Checkpoint) MTP(i int) (out verify.MTP, err error) {
	ranks, prefix := c.mtpHolders(i)
	if ranks == nil {
		return out, fmt.Errorf("no pipeline stage holds layer %d", i)
	}
	for _, m := range ranks[:c.TP] {
		out.Embedding = append(out.Embedding, m.get("embedding.word_embeddings.weight"))
		share := verify.Share{
			model.MTPEmbeddingNorm:       m.get(prefix + "enorm.weight"),
			model.MTPHiddenNorm:          m.get(prefix + "hnorm.weight"),
			model.MTPProjection:          m.get(prefix + "eh_proj.weight"),
			model.MTPFinalNorm:           m.get(prefix+"final_layernorm.weight", fmt.Sprintf("mtp.final_layernorms.%d.weight", i-len(c.Spec.Layers))),
			model.MTPEmbeddingProjection: m.get(prefix + "e_proj.weight"),
			model.MTPHiddenProjection:    m.get(prefix + "h_proj.weight"),
		}
		m.prefix = prefix
		addCollapse(share, model.MTPCollapse(), m)
		out.Ranks = append(out.Ranks, share)
	}
	return out, nil
}
