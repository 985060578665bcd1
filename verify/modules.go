package verify

import (
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/modules"
)

// Module is a few tensors that compute something together, as the ranks of a checkpoint with no Spec
// store them. It is a *LinearPair, a *VocabEmbedding or an *Embedding2D. Each also names the modules
// of the unsharded model that it stands for, whose tensors are NAME.weight and NAME.bias.
type Module interface{ runnable() modules.Module }

// LinearPair is a column-parallel linear layer, an activation, and a row-parallel linear layer.
type LinearPair struct {
	// Columns names the first layer. Several are joined by rows, as gate and up are.
	Columns []string
	Row     string
	// Activation is one of Activations.
	Activation string
	// Ranks has one element for each tensor rank. The ranks' outputs are summed.
	Ranks []PairRank
}

// Activations lists the functions between the layers of a LinearPair. With the last, the first half
// of each rank's columns is the gate and the second half is up.
func Activations() []string { return []string{"silu", "gelu", "relu", "swiglu"} }

// PairRank is one rank's share of a LinearPair. Each bias is added wherever it is stored.
type PairRank struct {
	Column, ColumnBias Weight // [width, in] and [width]
	Row, RowBias       Weight // [out, width] and [out]
}

// VocabEmbedding looks words up in a table split by rows, and positions in one split by columns.
type VocabEmbedding struct {
	// Positions is empty if the model has none.
	Words, Positions string
	Ranks            []EmbeddingRank
}

// EmbeddingRank is one rank's share of a VocabEmbedding.
type EmbeddingRank struct {
	Words, Positions Weight // [vocabulary/ranks, hidden] and [positions, hidden/ranks]
}

// Embedding2D is a lookup and a layer norm on a grid of a x b replicas, of which the first axis
// splits the vocabulary and the second the hidden size. Replica (i, j) is number i*b + j.
type Embedding2D struct {
	Words, Norm string
	// Parts, each [a*b, rows, columns], are laid side by side to give a replica's columns.
	Parts []Weight
	// Offsets [a] has the first id of each vocabulary shard.
	Offsets Weight
	// NormWeight and NormBias are [b, hidden/b].
	NormWeight, NormBias Weight
}

func (p *LinearPair) runnable() modules.Module {
	return &modules.LinearPair{Columns: p.Columns, Row: p.Row, Activation: p.Activation, Ranks: lists.Map(p.Ranks, func(_ int, r PairRank) modules.PairRank {
		return modules.PairRank{Column: r.Column.window, ColumnBias: r.ColumnBias.window, Row: r.Row.window, RowBias: r.RowBias.window}
	})}
}

func (e *VocabEmbedding) runnable() modules.Module {
	return &modules.VocabEmbedding{Words: e.Words, Positions: e.Positions, Ranks: lists.Map(e.Ranks, func(_ int, r EmbeddingRank) modules.EmbeddingRank {
		return modules.EmbeddingRank{Words: r.Words.window, Positions: r.Positions.window}
	})}
}

func (e *Embedding2D) runnable() modules.Module {
	return &modules.Embedding2D{Words: e.Words, Norm: e.Norm, Parts: windows(e.Parts), Offsets: e.Offsets.window, NormWeight: e.NormWeight.window, NormBias: e.NormBias.window}
}
