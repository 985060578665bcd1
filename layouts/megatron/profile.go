package megatron

import (
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
)

// A profile is all that is particular to one program that saves Megatron's containers. Each has a file
// profile_NAME.go, and no other code asks which program it is dealing with.
type profile struct {
	// framework says how it builds its modules. Profiles that share one can load each other's args.
	framework *blocks.Framework
	// torchName and distName name its layouts. One is empty if it does not use that container.
	torchName, distName string
	zeroExperts         bool

	// recognise returns the checkpoint's settings if the program saved it, and otherwise nil. It is
	// given the iteration's directory and the args found there.
	recognise func(dir layouts.Dir, a *args.Args) (*args.Args, error)
	// configSpec, if set, returns the architecture of args that hold a config's keys and not Megatron's, and otherwise nil.
	configSpec func(a *args.Args) (*model.Spec, error)
	// runArgs, if set, adds to what recognise returned the settings and counters of the run, or a fault.
	runArgs func(dir layouts.Dir, a *args.Args) *args.Args
	// usesAllArgs says that it hands every setting to the model, which pretrain_gpt.py does not.
	usesAllArgs bool

	// iteration and origin are those of what we write.
	iteration int
	origin    args.Origin
	// noRelease says that it numbers iteration 0 like any other.
	noRelease bool
	// dialect holds the defaults, and flags the options that it has besides those of all.
	dialect blocks.Dialect
	flags   []string
	// legacyIsLocal says that legacy-grouped experts are the local spec's grouped GEMM, with no flag of their own.
	legacyIsLocal bool
	// newerMTP says that its releases follow Megatron-LM's changes to MTP. See layout.mtpVaries.
	newerMTP bool
	// denseMTP says that it can build dense MTP layers after a layer with experts, whatever the attention.
	denseMTP bool
	// layerList says that it has --num-layer-list for uneven stages, and only even virtual ones.
	layerList bool
	// refusal says why it cannot hold a model in a dialect, or returns "".
	refusal func(arch *blocks.Architecture, d blocks.Dialect) string
	// etpFault, if set, says why it cannot split experts over etp ranks of a grid, or returns "".
	etpFault func(g grid.Grid, etp int) string
	// describe adds its own settings, comments and warnings to a plan.
	describe func(p *plan)
	// prepare, if set, amends a plan once the grid is chosen, and finish the output, whose weights are in directory.
	prepare func(p *plan, target layouts.Target) error
	finish  func(p *plan, target layouts.Target, directory string, out *layouts.Output) error
}

// profiles are asked in this order.
var profiles = []*profile{bridge, mindSpeed, megatronLM}
