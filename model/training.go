package model

import "github.com/moeckpt/moeckpt/shard"

// The states that an optimizer keeps for a parameter. Each has the shape of the weight.
const (
	// Master is the float32 copy that the optimizer updates. The weight is its rounding.
	Master   State = "master"
	ExpAvg   State = "exp_avg"
	ExpAvgSq State = "exp_avg_sq"
)

// OptimizerStates returns Master and Adam's two moments.
func OptimizerStates() []State { return []State{Master, ExpAvg, ExpAvgSq} }

// Of returns the name of this state of a weight, such as "layer 3 expert 5 gate exp_avg".
func (s State) Of(weight string) string { return weight + " " + string(s) }

// Expr returns the expression that places this state as e places the weights.
func (s State) Expr(e shard.Expr) shard.Expr { return shard.Rename(e, s.Of) }

// Trained reports whether the optimizer updates the parameters in this role, and so keeps their states.
func (r Role) Trained() bool {
	return r.Class() != ClassSelection && r.Class() != ClassIndex && r != LayerScale
}

// Training is what a run needs, besides the weights, to go on where it stopped. It lies beside a
// Model and not in it, so that no cast or edit can touch it.
type Training struct {
	// Values holds the optimizer's states of each trained parameter, under State.Of its name. A run
	// that updates the weights themselves has no Master.
	Values shard.Values
	// Padding holds those of the rows in Model.Padding, under State.Of their PaddingName.
	Padding shard.Values
	// Counters spells out, for comparing and showing, all else that a resumed run depends on: "step",
	// "iteration", "consumed_train_samples", the schedule. Neither names nor values depend on the grid.
	Counters map[string]string
	// Native is the layout's own record of the counters, the parameter groups and the scheduler.
	Native any
}

// PaddingName returns the name of the rows that follow the vocabulary in the Embedding or the Head.
func PaddingName(role Role) string { return Param{Role: role}.String() + " padding" }

// AsTrained returns a weight as its optimizer sees it. That is the weight itself, unless its framework
// stores it less an offset or in another type, and the value says so by a method AsTrained.
func AsTrained(weight shard.Value) (stored shard.Value, offset float32) {
	if restated, ok := weight.(interface{ AsTrained() (shard.Value, float32) }); ok {
		return restated.AsTrained()
	}
	return weight, 0
}
