package verify

import (
	"github.com/moeckpt/moeckpt/model"
)

// Ranks is a checkpoint as its framework's ranks would read it: each rank's stored tensors, with the
// meaning that the framework's own forward pass gives them. A layout writes it by hand, apart from
// its placement and never derived from it, so that a placement which is wrong in both directions
// cannot hide.
//
// Every matrix is [out, in]. A Weight that the architecture lacks stays the zero value. Sizes, such
// as a rank's number of heads, follow from the shapes, and settings from the Spec. The methods read
// no tensor data, and may be called more than once.
type Ranks interface {
	// Outer returns what lies outside the layers.
	Outer() (Outer, error)
	// Layer returns the layer with this global number, from whichever pipeline stage holds it.
	// Multi-token-prediction layers are asked only of MTPRanks.
	Layer(i int) (Layer, error)
}

// Outer holds the two ends of the model.
type Outer struct {
	// Embedding and Head list the tensor ranks' shards [rows, hidden] in the order of the vocabulary,
	// padding rows included. Shards may differ in length. In a tied model, Head is whatever the last
	// stage multiplies by: its own copy, or the Embedding again.
	Embedding, Head []Weight
	Norm            Weight
	// Collapse makes one residual stream of several, in a model with hyper-connections.
	Collapse Share
}

// Layer is one decoder layer.
type Layer struct {
	// Blocks has a Share for each tensor rank, for any of the model.Layer's Blocks. The ranks' outputs are
	// summed. Of an MoE block it has only the norm, and any hash table and hyper-connection.
	Blocks map[model.Block][]Share
	// Pairing is that of the attention in Blocks.
	Pairing Pairing
	// Sublayers is another way to give attention and dense MLPs, for those that Blocks lacks. It has one
	// element, or two in a double layer.
	Sublayers []Sublayer
	// MoE is the zero value in a dense layer.
	MoE MoE
}

// Share is one tensor rank's tensors of a block, its norm included. Replicated tensors are that rank's own copies.
type Share map[model.Role]Weight

// Sublayer is attention, the norm after it, and the dense MLP if there is one.
type Sublayer struct {
	// Attention and Dense have one element for each tensor rank. The ranks' outputs are summed.
	Attention []Attention
	Dense     []MLP
	// MLPNorm comes before the dense MLP or the MoE block.
	MLPNorm Weight
	// Pairing says how the framework rotates the rows of these queries and keys.
	Pairing Pairing
}

// Pairing says which channels of a head rotary embedding turns together.
type Pairing int

// The pairings.
const (
	PairAsSpec   Pairing = iota // as Rope.Interleaved says: the rows are in the published order
	PairAdjacent                // channel 2i with 2i+1
	PairHalves                  // channel i with i + Dim/2
)

// Attention is one tensor rank's share of an attention block. Replicated tensors are that rank's
// own copies.
type Attention struct {
	// Norm comes before the block.
	Norm Weight
	// Query has the rows of the rank's heads, head by head; Key and Value those of the heads that
	// they attend to. With more ranks than key heads, several ranks name the same key rows.
	// In gated attention, each head's gate follows its query.
	Query, Key, Value             Weight
	QueryBias, KeyBias, ValueBias Weight
	// QueryNorm and KeyNorm are one head wide, or, where the norm spans all heads, have one element
	// for each row of Query and Key.
	QueryNorm, KeyNorm Weight
	// Sinks has one element for each of the rank's query heads.
	Sinks Weight
	// Output is [hidden, the rank's heads]. OutputBias is added wherever it is given, so a bias that
	// the framework adds after the sum goes on one rank only.
	Output, OutputBias Weight

	// Latent attention has these in place of Key and Value. KVUp has the rank's heads and the others
	// are whole. Query reads the query latent if there is a QueryDown.
	QueryDown, QueryLatentNorm Weight
	KVDown, KVLatentNorm, KVUp Weight
}

// MLP is one tensor rank's share of an MLP: Gate and Up are [width, hidden] and Down is
// [hidden, width], for the rank's part of the width. An ungated expert has no Gate.
type MLP struct {
	Gate, Up, Down Weight
	// DownBias is added wherever it is given, like Attention.OutputBias.
	GateBias, UpBias, DownBias Weight
}

// MoE is a block of routed experts.
type MoE struct {
	// Router has a row for each expert, then for each zero expert.
	Router, RouterBias, SelectionBias Weight
	// Ranks has one element for each pair of expert rank and expert tensor rank, in any order.
	// What they compute for one expert is summed.
	Ranks []ExpertRank
	// Shared has one element for each tensor rank. It is empty if the framework skips the shared experts.
	Shared []MLP
	// SharedScale is [1, hidden].
	SharedScale Weight
	// LatentDown and LatentUp are whole. With them, the routed experts take the latent width in place of the hidden size.
	LatentDown, LatentUp Weight
	// Bin pads each expert's tokens to a multiple of this many rows, as block-sparse kernels do.
	// 0 is no padding.
	Bin int
}

// ExpertRank is what one rank holds of the routed experts.
type ExpertRank struct {
	// First is the global number of Experts[0]; the others follow on.
	First   int
	Experts []MLP
	// The rank also serves Zeros zero experts, of which the first has the router row FirstZero.
	// They return their input, so of the ranks that share experts only one may list them.
	FirstZero, Zeros int
}
