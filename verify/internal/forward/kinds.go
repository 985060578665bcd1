package forward

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// kind is all that the forward pass knows of one kind of block. Only prepare or pair is required.
type kind struct {
	// name is what reports call it, if not its model.BlockKind.
	name string
	// prepare queues one side's weights, in the order in which its computation will use them. A mixer applies
	// its own norm, on each rank. A feed-forward block is given normed input.
	prepare func(s *side, b block) computation
	// pair prepares both sides at once, for a kind that is judged by more than its output.
	pair func(p *pass, result *outcome.Layer, sides []block) computation
	// inputs lists what the block computes with, for diagnosis. The default is block.inputs.
	inputs func(b block) []located
	// obstacle says why the settings cannot be run.
	obstacle func(l *model.Layer) error
	// reach lists the distances between tokens beyond which the block behaves differently, such as a window.
	reach func(l *model.Layer) []int
	// activations counts the floats that the block holds at once. The default is two outputs of its widest matrix.
	activations func(o *Options, w Workload, layer int) int
}

var kinds = map[model.BlockKind]kind{}

// computation adds a block's output for x to dst. It runs once, since that uses up its weights.
type computation func(dst, x matrix)

// block is one side's block: its settings, and its tensors as the ranks hold them.
type block struct {
	rankview.Block
	spec  *model.Spec
	layer int
	// probes is set for the kinds that have them.
	probes *probes
}

func (b block) settings() *model.Layer { return b.spec.Layer(b.layer) }

// place returns where a finding about the block, or about its norm, belongs.
func (b block) place(name string) outcome.Finding {
	if b.Sublayer > 0 {
		name = fmt.Sprint(name, " ", b.Sublayer+1)
	}
	return outcome.Finding{Check: outcome.Logits, Layer: new(b.layer), Block: name}
}

func (b block) name() string { return cmp.Or(kinds[b.Kind].name, string(b.Kind)) }

// located is the inputs of a block or of a part of it, such as an expert.
type located struct {
	place outcome.Finding
	diagnose.Inputs
}

func (b block) allInputs() []located {
	if inputs := kinds[b.Kind].inputs; inputs != nil {
		return inputs(b)
	}
	return []located{b.inputs("")}
}

// inputs joins the ranks' shares of each role, by the shapes that the model gives them. Only one rank
// may hold the roles listed as addedOnce.
func (b block) inputs(stage string, addedOnce ...model.Role) located {
	type settings struct {
		block any
		eps   float64
	}
	in := diagnose.Inputs{Settings: settings{b.settings().Settings(b.Block.Block), b.spec.NormEps}, SettingsStage: stage, OtherStage: stage}
	for _, role := range model.Roles() {
		shares, whole := rankview.Copies(b.Ranks, role), b.spec.Shape(model.Param{Role: role, Layer: b.layer, Sublayer: b.Sublayer})
		switch {
		case role == b.Norm:
			in.AddShares(diagnose.StageNorm, role, whole, shares)
		case slices.Contains(addedOnce, role):
			in.AddOnce(stage, role, shares)
		default:
			in.AddShares(stage, role, whole, shares)
		}
	}
	return located{b.place(b.name()), in}
}

// Obstacle says why the whole model cannot be run, if it cannot.
func Obstacle(spec *model.Spec) error {
	for i := range spec.Layers {
		if err := layerObstacle(&spec.Layers[i]); err != nil {
			return err
		}
	}
	return nil
}

func layerObstacle(layer *model.Layer) error {
	if joins[layer.Join()] == nil {
		return fmt.Errorf("the forward pass has no %s join of blocks", layer.Join())
	}
	for _, b := range layer.Blocks() {
		k, known := kinds[b.Kind]
		if !known {
			return fmt.Errorf("the forward pass has no %s block", b.Kind)
		}
		if k.obstacle != nil && k.obstacle(layer) != nil {
			return k.obstacle(layer)
		}
	}
	return nil
}
