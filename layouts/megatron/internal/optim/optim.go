// Package optim owns the state of Megatron's Adam, in every form in which it is saved.
//
// Megatron's ChainedOptimizer joins one or two optimizers, here called links; the second has the routed
// experts. Each link has parameter groups, and three float32 states of each parameter: the master weight and
// two moments. A state is placed by its weight's own expression, so this package knows no kind of block.
//
//	chain.go       how the links are saved
//	parameters.go  what each rank trains, and in which link
//	frozen.go      the parameters that a run does not train
//	buffers.go     the flat buffers of the distributed optimizer
//	run.go         the step, the counters, the scheduler and the loss scale
//	groups.go      the parameter groups
//	read*.go       from each form to a model.Training
//	write*.go      from that to each form, and to the flags that resume the run
package optim

import (
	"github.com/moeckpt/moeckpt/model"
)

// The forms of the state.
const (
	// Named is torch_dist's fully_reshardable: global tensors, under the weights' keys.
	Named = "named"
	// Buckets is torch_dist's dp_reshardable: each rank's flat buffers, bucket by bucket.
	Buckets = "buckets"
	// Distributed is distrib_optim.pt, in torch: each rank's flat buffers, whole.
	Distributed = "distributed"
	// Plain is that of a run without the distributed optimizer: numbered tensors in torch, named ones in torch_dist.
	Plain = "plain"

	// These two are only read. Releases up to 0.14 save them in torch_dist.
	flattened = "flattened" // as Named, but each rank's block of a tensor is a vector
	gathered  = "gathered"  // the contents of each distrib_optim.pt, as an object
)

// shardingTypes has Megatron's names for the distributed optimizer's forms in torch_dist.
var shardingTypes = map[string]string{
	Named: "fully_reshardable", Buckets: "dp_reshardable", flattened: "fully_sharded_model_space", gathered: "dp_zero_gather_scatter",
}

const (
	flatFile    = "distrib_optim.pt"
	namedPrefix = "optimizer.state."
	// plainMaster is the masters' name in the Plain and flattened forms.
	plainMaster = "fp32_param"
	mastersKey  = "fp32_from_fp16_params"
)

// stateKey returns the distributed optimizer's name for a state.
func stateKey(state model.State) string {
	if state == model.Master {
		return "param"
	}
	return string(state)
}
