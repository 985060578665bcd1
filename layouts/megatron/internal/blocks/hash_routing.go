package blocks

import (
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

func init() { args.Map(hashLayersKey) }

const hashLayersKey = "moe_n_hash_layers"

// hashTable has a row for each row of the embedding. Megatron-Bridge leaves the padding out.
func (p *placer) hashTable(name string) {
	if !p.has(model.HashTable) {
		return
	}
	rows := p.VocabRows
	if p.found(name) && len(p.Stored[p.prefix+name].Shape()) > 0 {
		rows = max(p.Stored[p.prefix+name].Shape()[0], p.Spec.Vocab)
	}
	p.add(name, shard.Pad(p.param(model.HashTable), 0, rows))
}

// HashLayers counts the layers that route by token.
func (arch *Architecture) HashLayers() int {
	return grid.Sum(arch.marks(func(l *model.Layer) bool { return l.MoE.Router.Hashed }))
}

func hashStartsNoStage(l *model.Layer) string {
	return cond.Text(l.MoE.Router.Hashed, "routes by token, which only the first stage sees")
}

func moeAlike(arch *Architecture, layer *model.Layer) bool {
	own := layer.MoE
	own.Router.Hashed = arch.MoE.Router.Hashed
	return own == arch.MoE
}
