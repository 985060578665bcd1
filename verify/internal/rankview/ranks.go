// Package rankview holds a checkpoint as its framework's ranks read it: lazy windows on the stored tensors,
// arranged by block and rank. It shares no code with the placement algebra.
package rankview

import (
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
)

// Subject is a checkpoint under test, as verify.Subject describes it.
type Subject struct {
	Name          string
	Model, Edited *model.Model
	// Ranks is nil if the layout does not say how its ranks compute.
	Ranks Ranks
}

// Ranks is verify.Ranks with every kind of block in one form.
type Ranks interface {
	Outer() (Outer, error)
	// Layer has an element for each of the layer's Blocks.
	Layer(i int) ([]Block, error)
}

// Outer holds the ends of the model, with their shards joined and their padding rows included.
type Outer struct {
	Embedding, Head, Norm Weight
	Collapse              Share
}

// Share is one rank's tensors of a block or of an expert. A role that it lacks gives an absent Weight.
type Share map[model.Role]Weight

// Block is one block of a layer as its ranks hold it.
type Block struct {
	model.Block
	// Ranks has an element for each tensor rank. Their outputs are summed.
	Ranks []Share
	// Adjacent says that the framework rotates channel 2i with 2i+1, and not with i + Dim/2.
	Adjacent bool

	// An MoE block has its norm and router in Ranks[0], and the rest here. Shared has the roles of an expert.
	Experts []ExpertRank
	Shared  []Share
	Bin     int
}

// ExpertRank is what one rank holds of the routed experts, as in verify.ExpertRank.
type ExpertRank struct {
	First            int
	Experts          []Share
	FirstZero, Zeros int
}

// Expert returns each rank's share of one routed expert.
func (b Block) Expert(expert int) (shares []Share) {
	for _, rank := range b.Experts {
		if i := expert - rank.First; i >= 0 && i < len(rank.Experts) {
			shares = append(shares, rank.Experts[i])
		}
	}
	return shares
}

// Copies returns what each rank holds in a role.
func Copies(ranks []Share, role model.Role) []Weight {
	return lists.Map(ranks, func(_ int, rank Share) Weight { return rank[role] })
}

// Matrix returns the embedding or the head.
func (o Outer) Matrix(role model.Role) Weight {
	if role == model.Head {
		return o.Head
	}
	return o.Embedding
}
