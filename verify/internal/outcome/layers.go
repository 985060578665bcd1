package outcome

import (
	"fmt"

	"github.com/moeckpt/moeckpt/internal/display"
)

// The names of what is measured, besides the kinds of block.
const (
	Router            = "router"
	SharedExpert      = "shared expert"
	RecordedMoE       = "recorded moe"
	RecordedLayer     = "recorded layer"
	Head              = "head"
	Drift             = "drift"
	RecordedLogits    = "recorded logits"
	RecordedMTPLogits = "recorded mtp logits"
)

// Layer holds the measurements of one layer, as verify.LayerResult does.
type Layer struct {
	Layer   int
	Blocks  []Block
	Experts []Measure
	Routing Routing
	Drift   *Measure
}

// Block is the error of one block's output, when both sides are given the same input.
type Block struct {
	Name      string
	Error     Measure
	Tolerance float64
	OK        bool
}

// Routing counts tokens, once in each MoE layer that they pass.
type Routing struct{ Tokens, Rerouted, NearTies int }

// String says how many tokens were rerouted.
func (r Routing) String() string {
	share := 100 * float64(r.Rerouted) / float64(max(r.Tokens, 1))
	return fmt.Sprintf("%d of %d tokens rerouted (%.3g%%), %s", r.Rerouted, r.Tokens, share, display.Count(r.NearTies, "near-tie"))
}

// Add counts other's tokens too.
func (r *Routing) Add(other Routing) {
	r.Tokens, r.Rerouted, r.NearTies = r.Tokens+other.Tokens, r.Rerouted+other.Rerouted, r.NearTies+other.NearTies
}

// Padding is the share of a subject's softmax that goes to padding rows.
type Padding struct {
	Name                      string
	Rows                      int
	Probability, WithMeanRows Measure
}
